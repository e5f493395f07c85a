//! The metrics of one row.

use serde::{Deserialize, Serialize};

use crate::row::{self, NotFinite, Row};
use crate::select::{Cut, Goal};
use crate::sum;
use crate::{Analyzer, MASS_GOALS};

const SINK_KEYS: usize = 4;
const LOCAL_KEYS: usize = 64;

/// The names of [`RowMetrics::values`].
pub const METRICS: [&str; 17] = [
    "f90",
    "f99",
    "top1",
    "top8",
    "top64",
    "n90",
    "n99",
    "f90_noself",
    "f99_noself",
    "top1_noself",
    "top8_noself",
    "top64_noself",
    "n90_noself",
    "n99_noself",
    "self_mass",
    "first4_sink_mass",
    "last64_local_mass",
];

/// How concentrated one distribution over keys is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    /// `n90` and `n99` as shares of the row's keys.
    pub share: [f64; 2],
    /// The mass of the largest 1, 8 and 64 keys.
    pub top: [f64; 3],
    /// The fewest keys that hold 90% and 99% of the mass.
    pub fewest: [usize; 2],
}

impl Spread {
    fn new(fewest: [usize; 2], top: [f64; 3], total: f64, keys: usize) -> Self {
        Self {
            share: fewest.map(|count| count as f64 / keys as f64),
            top: top.map(|mass| (mass / total).min(1.0)),
            fewest,
        }
    }

    fn values(&self) -> [f64; 7] {
        let Self { share: [f90, f99], top: [top1, top8, top64], fewest: [n90, n99] } = *self;
        [f90, f99, top1, top8, top64, n90 as f64, n99 as f64]
    }
}

/// Everything that is measured of one row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RowMetrics {
    /// Over all keys.
    pub all: Spread,
    /// Without the query's own key, renormalised; zeros if the query sees no other.
    pub noself: Spread,
    /// The mass of the query's own key.
    pub self_mass: f64,
    /// The mass of the prompt's first 4 keys.
    pub sink_mass: f64,
    /// The mass of the last 64 keys, the own key among them.
    pub local_mass: f64,
    /// The mass of the keys in neither of those two groups.
    pub distant_mass: f64,
    /// The entropy of the row.
    pub entropy_bits: f64,
}

impl RowMetrics {
    /// The values that [`METRICS`] names, in its order.
    pub fn values(&self) -> [f64; METRICS.len()] {
        let mut values = [0.0; METRICS.len()];
        values[..7].copy_from_slice(&self.all.values());
        values[7..14].copy_from_slice(&self.noself.values());
        values[14..].copy_from_slice(&[self.self_mass, self.sink_mass, self.local_mass]);
        values
    }

    /// The metrics of a query that sees only its own key.
    fn alone(keys: usize) -> Self {
        Self {
            all: Spread::new([1; 2], [1.0; 3], 1.0, keys),
            self_mass: 1.0,
            sink_mass: f64::from(keys <= SINK_KEYS),
            local_mass: 1.0,
            ..Self::default()
        }
    }
}

impl Analyzer {
    /// Measures one row.
    ///
    /// The other keys are weighed against the largest of themselves, and the own key joins them
    /// afterwards in `f64`. One selection then serves both spreads, and `noself` stays exact when
    /// the own key holds nearly all the mass.
    pub fn metrics(&mut self, row: Row<'_>) -> Result<RowMetrics, NotFinite> {
        let (&own_score, scores) = row.scores.split_last().expect("a query sees its own key");
        if !own_score.is_finite() {
            return Err(NotFinite);
        }
        if scores.is_empty() {
            return Ok(RowMetrics::alone(row.keys()));
        }
        let (largest, others) = self.exponentiate(scores)?;
        let weights = self.weights.as_slice();
        // The clamp keeps the weight finite and positive, and moves no mass that an `f64` shows.
        let own = (f64::from(own_score) - f64::from(largest)).clamp(-600.0, 600.0).exp();
        let total = others + own;

        let [goal90, goal99] = MASS_GOALS;
        let [others90, others99, rest90, rest99, top8, top64] = self.selector.select(
            weights,
            [
                Goal::Mass(goal90 * others),
                Goal::Mass(goal99 * others),
                Goal::Mass(goal90 * total - own),
                Goal::Mass(goal99 * total - own),
                Goal::Count(8),
                Goal::Count(64),
            ],
        );
        // `rest` reaches the goal with the own key's help, and fewer keys cannot; it may not
        // need that help.
        let fewest = |rest: Cut, goal: f64| rest.count + usize::from(rest.mass < goal * total);
        let top = |cut: Cut, size: usize| {
            let displaced = if cut.count < size { 0.0 } else { f64::from(cut.lightest) };
            cut.mass + (own - displaced).max(0.0)
        };

        let sink_end = SINK_KEYS.saturating_sub(row.first_key).min(weights.len());
        let local_start = weights.len().saturating_sub(LOCAL_KEYS - 1);
        let sink = sum::total(&weights[..sink_end]);
        let local = sum::total(&weights[local_start..]);
        let distant = if sink_end < local_start { (others - sink - local).max(0.0) } else { 0.0 };

        let surprise = |mass: f64| -mass * mass.ln();
        let entropy = surprise(own / total)
            + surprise(others / total)
            + others / total * row::entropy(scores, largest, weights, others);

        Ok(RowMetrics {
            all: Spread::new(
                [fewest(rest90, goal90), fewest(rest99, goal99)],
                [own.max(1.0), top(top8, 8), top(top64, 64)],
                total,
                row.keys(),
            ),
            noself: Spread::new(
                [others90.count, others99.count],
                [1.0, top8.mass, top64.mass],
                others,
                row.keys() - 1,
            ),
            self_mass: own / total,
            sink_mass: if row.keys() <= SINK_KEYS { 1.0 } else { (sink / total).min(1.0) },
            local_mass: ((local + own) / total).min(1.0),
            distant_mass: distant / total,
            entropy_bits: entropy / std::f64::consts::LN_2,
        })
    }
}
