//! Two handoffs through one codec.

use kvferry_results::handoff::HandoffResult;

use super::{Change, Pairing, relative_change};
use crate::view::units::{bytes, seconds, significant};

pub(super) fn pair([baseline, file]: [&HandoffResult; 2]) -> Pairing {
    let change = |key: &str, figure: fn(&HandoffResult) -> f64, show: fn(f64) -> String| {
        let (baseline, value) = (figure(baseline), figure(file));
        Change {
            series: file.codec.clone(),
            key: key.into(),
            figure: "value",
            baseline,
            value,
            change: relative_change(baseline, value),
            regression: false,
            cells: [key.into(), show(baseline), show(value)],
        }
    };
    let mut changes = vec![
        change("bytes", |it| it.bytes as f64, bytes),
        change("ttft_s", |it| it.ttft_s, seconds),
        change("mean_kl", |it| it.mean_kl, |kl| significant(kl, 2)),
    ];
    changes.retain(|change| !change.change.is_nan());
    Pairing {
        kind: "handoff",
        title: "Handoffs compared",
        noun: "figure",
        caption: "Less is better in each.",
        either_way: false,
        changes,
        caveats: Vec::new(),
        charts: Vec::new(),
    }
}
