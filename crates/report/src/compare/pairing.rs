//! What each kind of result gives to a comparison.

use serde::Serialize;

use crate::view::Chart;

/// What a kind of result contributes to a comparison.
pub(super) struct Pairing {
    pub(super) kind: &'static str,
    pub(super) title: &'static str,
    /// What each change is a change of, such as "size".
    pub(super) noun: &'static str,
    pub(super) caption: &'static str,
    /// Whether a fall counts against the threshold as well as a rise.
    pub(super) either_way: bool,
    pub(super) changes: Vec<Change>,
    /// Differences that the reader should know of before trusting the figures.
    pub(super) caveats: Vec<String>,
    pub(super) charts: Vec<Chart>,
}

/// One figure in both files.
#[derive(Serialize)]
pub(super) struct Change {
    pub(super) series: String,
    /// A size in tokens, or a metric's name.
    pub(super) key: String,
    pub(super) figure: &'static str,
    pub(super) baseline: f64,
    pub(super) value: f64,
    /// `value` over `baseline`, less one.
    pub(super) change: f64,
    /// A figure that has no noise, or whose noise is unknown, is beyond it whenever it changes.
    pub(super) beyond_noise: bool,
    pub(super) regression: bool,
    /// Its name, the baseline and the value, for people.
    #[serde(skip)]
    pub(super) cells: [String; 3],
}

impl Change {
    pub(super) fn new(
        [series, key]: [&str; 2],
        figure: &'static str,
        name: String,
        [baseline, value]: [f64; 2],
        show: impl Fn(f64) -> String,
    ) -> Self {
        Self {
            series: series.into(),
            key: key.into(),
            figure,
            baseline,
            value,
            change: if value == baseline { 0.0 } else { value / baseline - 1.0 },
            beyond_noise: value != baseline,
            regression: false,
            cells: [name, show(baseline), show(value)],
        }
    }
}
