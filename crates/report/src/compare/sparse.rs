//! Two studies of sparse attention: the KL of each policy and share that both have.

use std::collections::HashMap;

use kvferry_results::sparse::{SparseEntry, SparseResult};

use super::{Change, Pairing};
use crate::sparse::kl_plot;
use crate::view::units::{share, significant};
use crate::view::{Axis, Chart, Mark, Trace, Unit};

const MAX_PLOTS: usize = 12;

pub(super) fn pair(names: [&str; 2], [old, new]: [&SparseResult; 2]) -> Pairing {
    let key = |it: &SparseEntry| (it.name(), it.keep.to_bits());
    let before: HashMap<_, _> = old.results.iter().map(|it| (key(it), it.mean_kl)).collect();
    let change = |it: &SparseEntry| {
        let kls = [*before.get(&key(it))?, it.mean_kl];
        let name = format!("{} at {}", it.name(), share(it.keep));
        let place = [&*it.name(), &it.keep.to_string()];
        Some(Change::new(place, "mean_kl", name, kls, |kl| significant(kl, 3)))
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
        Some((name.clone(), kl_plot(Axis::log("share kept", Unit::Share), traces.collect(), new)))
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
