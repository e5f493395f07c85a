//! Time as a fixed cost plus bytes over a bandwidth, and the sizes at which speed is level.

use crate::transfer::Spread;
use serde::Serialize;

/// Speeds are level while the highest is at most this many times the lowest.
const LEVEL: f64 = 1.15;

/// A straight line through the time of a whole request.
#[derive(Clone, Copy, Serialize)]
pub struct Fit {
    pub fixed_s: f64,
    /// Gigabytes (1e9) a second.
    pub gb_per_s: f64,
    /// The largest relative distance of a size's usual time from the line.
    pub worst_error: f64,
}

impl Fit {
    /// Fits `(bytes, seconds)` points, if time grows with size.
    ///
    /// Least squares would let the largest size decide the fixed cost, and one stalled size the
    /// bandwidth. So the slope is the median over all pairs (Theil-Sen), and the fixed cost is the
    /// median remainder, weighted towards the short requests that reveal it.
    pub(super) fn through(points: &[(f64, f64)]) -> Option<Self> {
        let slopes = points
            .iter()
            .enumerate()
            .flat_map(|(index, a)| points[..index].iter().map(move |b| (a.1 - b.1) / (a.0 - b.0)));
        let slope = Some(Spread::of(slopes).median).filter(|&slope| slope > 0.0)?;
        let remainders = points.iter().map(|&(bytes, time)| (time - slope * bytes, 1.0 / time));
        let fixed_s = weighted_median(remainders.collect())?.max(0.0);
        let line = Self { fixed_s, gb_per_s: 1e-9 / slope, worst_error: 0.0 };
        let errors = points.iter().map(|&(bytes, time)| (line.seconds(bytes) / time - 1.0).abs());
        Some(Self { worst_error: errors.fold(0.0, f64::max), ..line })
    }

    pub fn seconds(&self, bytes: f64) -> f64 {
        self.fixed_s + bytes / self.gb_per_s / 1e9
    }
}

fn weighted_median(mut values: Vec<(f64, f64)>) -> Option<f64> {
    values.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut weight_left = values.iter().map(|(_, weight)| weight).sum::<f64>() / 2.0;
    values.into_iter().find_map(|(value, weight)| {
        weight_left -= weight;
        (weight_left <= 0.0).then_some(value)
    })
}

/// The sizes over which speed on the wire stays level.
#[derive(Clone, Copy, Serialize)]
pub struct Plateau {
    /// The median over those sizes, in gigabytes (1e9) a second.
    pub gb_per_s: f64,
    pub from_bytes: f64,
    pub to_bytes: f64,
}

impl Plateau {
    /// The longest level run among `(bytes, speed)` points; of equal runs, the last.
    pub(super) fn of(points: &[(f64, f64)]) -> Option<Self> {
        let speeds = |run: &[(f64, f64)]| Spread::of(run.iter().map(|&(_, speed)| speed));
        let run = (2..=points.len()).rev().find_map(|length| {
            points.windows(length).rfind(|run| speeds(run).max <= speeds(run).min * LEVEL)
        })?;
        Some(Self {
            gb_per_s: speeds(run).median,
            from_bytes: run[0].0,
            to_bytes: run[run.len() - 1].0,
        })
    }
}
