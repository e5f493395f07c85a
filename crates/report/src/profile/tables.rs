//! The tables of a profile.

use kvferry_results::profile::{AttentionProfile, HeadClass, MetricTable, PageProfile};

use super::metrics::{SHOWN, cell, mean};
use crate::view::Table;
use crate::view::units::{MISSING, count, percent};

/// The means that the tables by layer and by position show, with their headings.
const MEANS: [(&str, &str); 7] = [
    ("f90", "keys for\n90%"),
    ("f99", "keys for\n99%"),
    ("top1", "mass of\ntop 1"),
    ("top8", "mass of\ntop 8"),
    ("top64", "mass of\ntop 64"),
    ("first4_sink_mass", "mass of\nfirst 4"),
    ("last64_local_mass", "mass of\nlast 64"),
];

pub(super) fn all(profile: &AttentionProfile) -> Vec<Table> {
    let mut tables = vec![overall(profile), by_position(profile), by_layer(profile)];
    tables.extend(profile.pages.as_ref().map(pages));
    tables.push(by_text(profile));
    tables
}

fn overall(profile: &AttentionProfile) -> Table {
    let listed = SHOWN
        .iter()
        .filter_map(|&(name, meaning)| Some((name, meaning, profile.overall.get(name)?)));
    let entropy =
        profile.entropy_bits.iter().map(|summary| ("entropy_bits", "entropy of a row", summary));
    let rows = listed.chain(entropy).map(|(name, meaning, summary)| {
        let interval = profile.overall_mean_ci95.get(name).map_or(MISSING.into(), |interval| {
            format!("{} to {}", cell(name, interval.low), cell(name, interval.high))
        });
        let [mean, p10, median, p90] =
            [summary.mean, summary.p10, summary.median, summary.p90].map(|value| cell(name, value));
        vec![name.into(), meaning.into(), mean, interval, p10, median, p90]
    });
    Table::new("All rows", &["metric", "meaning", "mean", "95% interval", "p10", "median", "p90"])
        .caption("A row is one query's attention over its keys, in one head of one layer.")
        .word_columns(2)
        .rows(rows)
}

fn means_header(first: &str) -> Vec<&str> {
    std::iter::once(first).chain(MEANS.map(|(_, heading)| heading)).collect()
}

fn means_row(first: impl ToString, mean_of: impl Fn(&str) -> f64) -> Vec<String> {
    std::iter::once(first.to_string())
        .chain(MEANS.map(|(name, _)| percent(mean_of(name))))
        .collect()
}

fn table_row(first: impl ToString, table: &MetricTable) -> Vec<String> {
    means_row(first, |metric| mean(table, metric))
}

fn by_layer(profile: &AttentionProfile) -> Table {
    let mut header = means_header("layer");
    header.extend(["sink\nheads", "local\nheads", "retrieval\nheads"]);
    let rows = profile.by_layer.iter().map(|(&layer, table)| {
        let heads = profile.by_head.iter().filter(move |head| head.layer == layer);
        let mut row = table_row(layer, table);
        row.extend(HeadClass::ALL.map(|class| match profile.by_head.len() {
            0 => MISSING.into(),
            _ => count(heads.clone().filter(|head| head.class == class).count()),
        }));
        row
    });
    let rule = profile.head_class_rule.as_ref().map(|rule| format!("A head is {rule}."));
    Table::new("Means by layer", &header).caption(rule.unwrap_or_default()).rows(rows)
}

fn by_position(profile: &AttentionProfile) -> Table {
    // In the prompt's order, whatever the file's.
    let thirds = ["early", "mid", "late"].into_iter();
    let rows =
        thirds.filter_map(|third| Some(table_row(third, profile.by_pos_tercile.get(third)?)));
    Table::new("Means by the query's position", &means_header("third")).word_columns(1).rows(rows)
}

fn by_text(profile: &AttentionProfile) -> Table {
    let rows = profile.by_text.iter().map(|text| {
        means_row(&text.name, |metric| text.mean.get(metric).copied().unwrap_or(f64::NAN))
    });
    Table::new("Means by text", &means_header("text")).word_columns(1).rows(rows)
}

fn pages(pages: &PageProfile) -> Table {
    let header =
        ["one choice for", "keys for\n90%", "keys for\n99%", "pages for\n90%", "pages for\n99%"];
    let rows = pages.needed.iter().map(|(scope, table)| {
        let shares =
            ["keys90", "keys99", "pages90", "pages99"].map(|name| percent(mean(table, name)));
        std::iter::once(scope.label().to_owned()).chain(shares).collect()
    });
    let caption = format!(
        "Mean share needed so that every head and query of the group keeps that much of its \
         mass; {}-token pages, the prompt's last {} queries.",
        pages.page_tokens, pages.last_queries
    );
    Table::new("What a transfer needs", &header).caption(caption).word_columns(1).rows(rows)
}
