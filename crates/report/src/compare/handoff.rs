//! Two files of handoffs: each codec that both have, over its texts.

use std::collections::BTreeSet;

use kvferry_results::handoff::HandoffResult;
use kvferry_results::transfer::Spread;

use super::{Change, Pairing};
use crate::view::units::{bytes, seconds, significant};

type Figure = (&'static str, &'static str, fn(&HandoffResult) -> f64, fn(f64) -> String);

const FIGURES: [Figure; 3] = [
    ("bytes", "bytes sent", |it| it.bytes as f64, bytes),
    ("ttft_s", "time to first token", |it| it.ttft_s, seconds),
    ("mean_kl", "mean KL", |it| it.mean_kl, |kl| significant(kl, 3)),
];

pub(super) fn pair(both: [&[HandoffResult]; 2]) -> Pairing {
    let [old, new] = both.map(|runs| BTreeSet::from_iter(runs.iter().map(|run| &*run.codec)));
    let mut changes = Vec::new();
    for &codec in old.intersection(&new) {
        for (key, name, figure, show) in FIGURES {
            let means = both.map(|runs| {
                Spread::of(runs.iter().filter(|run| run.codec == codec).map(figure)).mean
            });
            changes.push(Change::new(
                [codec, key],
                "value",
                format!("{codec}, {name}"),
                means,
                show,
            ));
        }
    }
    changes.retain(|change| !change.change.is_nan());

    let mut caveats = Vec::new();
    let [before, after] =
        both.map(|runs| BTreeSet::from_iter(runs.iter().map(|it| (&it.model, &it.text, it.ctx))));
    if before != after {
        caveats
            .push("The models, texts or lengths differ, and every figure depends on them.".into());
    }
    if old != new {
        let alone = Vec::from_iter(old.symmetric_difference(&new).copied()).join(", ");
        caveats.push(format!("Left out, since only one file has them: {alone}."));
    }
    Pairing {
        kind: "handoff",
        title: "Handoffs compared",
        noun: "figure",
        caption: "Less is better in each. Figures are means over a codec's texts. A time is of one \
            run, whose noise is unknown.",
        either_way: false,
        changes,
        caveats,
        charts: Vec::new(),
    }
}
