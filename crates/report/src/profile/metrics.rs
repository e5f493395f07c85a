//! The metrics of a profile: what they mean and how they are written.

use kvferry_results::profile::MetricTable;

use crate::view::units::{fixed, percent};

/// The metrics that tables show, with their meanings. Scripts also get the `_noself` ones.
pub(crate) const SHOWN: [(&str, &str); 10] = [
    ("f90", "share of keys for 90% of the mass"),
    ("f99", "share of keys for 99% of the mass"),
    ("n90", "number of keys for 90% of the mass"),
    ("n99", "number of keys for 99% of the mass"),
    ("top1", "mass of the largest key"),
    ("top8", "mass of the largest 8 keys"),
    ("top64", "mass of the largest 64 keys"),
    ("self_mass", "mass of the query's own key"),
    ("first4_sink_mass", "mass of the first 4 keys"),
    ("last64_local_mass", "mass of the last 64 keys"),
];

/// The mean of `metric`, or NaN if the table lacks it.
pub(crate) fn mean(table: &MetricTable, metric: &str) -> f64 {
    table.get(metric).map_or(f64::NAN, |summary| summary.mean)
}

/// The mean mass on the first 4 keys, on the last 64, and between them.
pub(super) fn mass_by_place(table: &MetricTable) -> [f64; 3] {
    let (sink, local) = (mean(table, "first4_sink_mass"), mean(table, "last64_local_mass"));
    // The two overlap in a very short prompt.
    [sink, local, (1.0 - sink - local).clamp(0.0, 1.0)]
}

/// A value of `metric` for a column.
pub(crate) fn cell(metric: &str, value: f64) -> String {
    match metric.trim_end_matches("_noself") {
        "n90" | "n99" => fixed(value, 0),
        "entropy_bits" => fixed(value, 2),
        _ => percent(value),
    }
}
