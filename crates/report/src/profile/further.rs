//! What a profile says about other lengths and about generated tokens, if it has them.

use kvferry_results::profile::{AttentionProfile, Exponent};

use super::metrics::{SHOWN, cell, mean};
use crate::view::units::{count, counted, fixed, share};
use crate::view::{Axis, Chart, Finding, Mark, Plot, Table, Trace, Unit};

const KEYS: [(&str, &str); 2] = [("n90", "90% of the mass"), ("n99", "99% of the mass")];

pub(super) fn scaling_finding(profile: &AttentionProfile) -> Option<Finding> {
    let exponents = &profile.scaling.as_ref()?.exponent;
    let power = |it: &Exponent| {
        let spread = it.ci95.map(|ci| {
            format!(" ({} to {}, with 95% confidence)", fixed(ci.low, 2), fixed(ci.high, 2))
        });
        fixed(it.mean, 2) + &spread.unwrap_or_default()
    };
    let (n90, n99) = (exponents.get("n90")?, exponents.get("n99")?);
    let text = format!(
        "The keys for 90% of the mass grow as the length to the power {}, and those for 99% to the \
         power {}. At 1 the share of keys would stay the same.{}",
        power(n90),
        power(n99),
        if n90.ci95.is_none() { " Several --passages give the spread." } else { "" },
    );
    Some(Finding::new("scaling", text))
}

pub(super) fn generated_finding(profile: &AttentionProfile) -> Option<Finding> {
    let generated = profile.generated.as_ref()?;
    let [own, prompt] =
        [&generated.overall, &generated.prompt_end].map(|it| share(mean(it, "f90")));
    let text = format!(
        "For 90% of the mass, the queries of {} need {own} of the keys, and the prompt's last ones {prompt}.",
        counted(generated.tokens, "generated token"),
    );
    Some(Finding::new("generated", text))
}

pub(super) fn chart(profile: &AttentionProfile) -> Option<Chart> {
    let lengths = &profile.scaling.as_ref()?.by_length;
    let keys = KEYS.into_iter().enumerate().map(|(colour, (metric, name))| {
        Trace::new(
            name,
            Mark::Line,
            colour,
            lengths.iter().map(|it| [it.ctx as f64, mean(&it.overall, metric)]),
        )
    });
    let all = Trace::new(
        "the whole context",
        Mark::Dashed,
        4,
        lengths.iter().map(|it| [it.ctx as f64; 2]),
    );
    let (x, y) =
        (Axis::log("context in tokens", Unit::Number), Axis::log("keys needed", Unit::Number));
    let plot = Plot::Traces { x, y, traces: keys.chain([all]).collect() };
    Some(Chart {
        wide: true,
        ..Chart::new("Keys needed, by length", "The mean over heads and queries.", plot)
    })
}

pub(super) fn tables(profile: &AttentionProfile) -> impl Iterator<Item = Table> {
    let scaling = profile.scaling.as_ref().map(|scaling| {
        let header =
            ["tokens", "keys for\n90%", "keys for\n99%", "share for\n90%", "share for\n99%"];
        Table::new("By length", &header).rows(scaling.by_length.iter().map(|it| {
            let means =
                ["n90", "n99", "f90", "f99"].map(|name| cell(name, mean(&it.overall, name)));
            [count(it.ctx)].into_iter().chain(means).collect()
        }))
    });
    let generated = profile.generated.as_ref().map(|it| {
        let rows = SHOWN.map(|(name, meaning)| {
            vec![
                meaning.into(),
                cell(name, mean(&it.prompt_end, name)),
                cell(name, mean(&it.overall, name)),
            ]
        });
        Table::new("Generated tokens", &["mean", "end of the\nprompt", "generated"])
            .word_columns(1)
            .rows(rows)
    });
    scaling.into_iter().chain(generated)
}
