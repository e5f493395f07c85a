//! Two studies of sparse attention: the KL of each policy and share that both have.

use std::collections::HashMap;

use kvferry_results::sparse::{SparseEntry, SparseResult};

use super::{Change, Pairing, relative_change};
use crate::sparse::kl_plot;
use crate::view::units::{share, significant};
use crate::view::{Chart, Mark, Trace};

const MAX_PLOTS: usize = 12;

pub(super) fn pair(names: [&str; 2], [old, new]: [&SparseResult; 2]) -> Pairing {
    let key = |it: &SparseEntry| (it.name(), it.keep.to_bits());
    let before: HashMap<_, _> = old.results.iter().map(|it| (key(it), it.mean_kl)).collect();
    let change = |it: &SparseEntry| {
        let (baseline, value) = (*before.get(&key(it))?, it.mean_kl);
        Some(Change {
            series: it.name(),
            key: it.keep.to_string(),
            figure: "mean_kl",
            baseline,
            value,
            change: relative_change(baseline, value),
            regression: false,
            cells: [
                format!("{} at {}", it.name(), share(it.keep)),
                significant(baseline, 2),
                significant(value, 2),
            ],
        })
    };
    let (old_groups, new_groups) = (old.by_policy(), new.by_policy());
    let plots = new_groups.iter().filter_map(|(name, entries)| {
        let traces =
            [old_groups.get(name)?, entries].into_iter().enumerate().map(|(side, entries)| {
                Trace::new(
                    names[side],
                    Mark::Line,
                    side,
                    entries.iter().map(|it| [it.keep, it.mean_kl]),
                )
            });
        Some((name.clone(), kl_plot(traces.collect())))
    });
    let chart = Chart::switched("KL against the share kept", "", plots.take(MAX_PLOTS).collect());
    let caveats = [
        (old.model != new.model, "The models differ."),
        (old.token_ids_sha256_u32le != new.token_ids_sha256_u32le, "The tokens differ."),
        (old.dense_layers != new.dense_layers, "The layers that stayed dense differ."),
    ];
    Pairing {
        kind: "sparse",
        title: "Sparse attention compared",
        noun: "setting",
        caption: "Mean KL in nats.",
        either_way: false,
        changes: new.results.iter().filter_map(change).collect(),
        caveats: caveats.into_iter().filter(|it| it.0).map(|it| it.1.into()).collect(),
        charts: Vec::from_iter(
            Some(Chart { wide: true, ..chart }).filter(|it| !it.plots.is_empty()),
        ),
    }
}
