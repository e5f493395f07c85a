//! What a request's bytes should take.

use super::Request;
use super::fit::Fit;
use crate::percentiles::percentile;

/// Shorter times are not told apart, which keeps the ratio of any two finite.
const RESOLUTION_S: f64 = 1e-6;

/// Seconds by bytes: straight between one knot for each group of like sizes, and never falling.
///
/// No single line fits a real link, whose speed changes with the size. That more bytes take no less
/// time holds on any, and lets the larger sizes speak for one whose every request stalled.
pub struct Curve {
    knots: Vec<(f64, f64)>,
}

impl Curve {
    /// Through the medians of `time`.
    pub fn median(groups: &[Vec<&Request>], time: impl Fn(&Request) -> f64) -> Self {
        let median = |values: &mut [f64]| percentile(values, 0.5);
        Self::rising(samples(groups, time, median), median)
    }

    /// Through the quicker requests, so that it holds when most of them stall.
    pub(super) fn quick(groups: &[Vec<&Request>], time: impl Fn(&Request) -> f64) -> Self {
        let mut samples = samples(groups, time, low);
        let lows = samples.iter_mut().map(|(bytes, times)| (*bytes, low(times)));
        if let Some(line) = Fit::through(&Vec::from_iter(lows)) {
            // A request that is alone at its size cannot vouch for itself.
            for (bytes, times) in &mut samples {
                if let [only] = &mut times[..] {
                    *only = only.min(line.seconds(*bytes));
                }
            }
        }
        Self::rising(samples, low)
    }

    /// Isotonic regression: a size that is quicker than the one before it is pooled with that.
    fn rising(samples: Vec<(f64, Vec<f64>)>, level: fn(&mut [f64]) -> f64) -> Self {
        let mut knots: Vec<(f64, f64)> = Vec::new();
        let mut pools: Vec<(usize, Vec<f64>)> = Vec::new();
        for (bytes, mut times) in samples {
            let (mut first, mut seconds) = (knots.len(), level(&mut times));
            while let Some((earlier, more)) = pools.pop_if(|pool| knots[pool.0].1 > seconds) {
                times.extend(more);
                (first, seconds) = (earlier, level(&mut times));
            }
            knots.push((bytes, seconds));
            knots[first..].iter_mut().for_each(|knot| knot.1 = seconds);
            pools.push((first, times));
        }
        Self { knots }
    }

    /// NaN if no request had such a time.
    pub fn seconds(&self, bytes: f64) -> f64 {
        let (Some(&first), Some(&last)) = (self.knots.first(), self.knots.last()) else {
            return f64::NAN;
        };
        let between = |(x0, y0): (f64, f64), (x1, y1): (f64, f64)| {
            if x1 > x0 { y0 + (y1 - y0) * ((bytes - x0) / (x1 - x0)) } else { y0 }
        };
        // The ends have few requests, so beyond them the slope is that of the whole curve.
        match self.knots.partition_point(|knot| knot.0 <= bytes) {
            0 => between(first, last).max(first.1 * bytes / first.0),
            next if next == self.knots.len() => between(first, last),
            next => between(self.knots[next - 1], self.knots[next]),
        }
    }

    /// `seconds` as a multiple of what `bytes` should take.
    pub fn ratio(&self, bytes: f64, seconds: f64) -> f64 {
        (seconds + RESOLUTION_S) / (self.seconds(bytes) + RESOLUTION_S)
    }
}

/// Each group's size and known times, if it has any.
fn samples(
    groups: &[Vec<&Request>],
    time: impl Fn(&Request) -> f64,
    level: fn(&mut [f64]) -> f64,
) -> Vec<(f64, Vec<f64>)> {
    let sample = |group: &Vec<&Request>| {
        let known = group.iter().map(|it| (it.bytes, time(it))).filter(|it| it.1.is_finite());
        let (mut bytes, times): (Vec<_>, Vec<_>) = known.unzip();
        (!times.is_empty()).then(|| (level(&mut bytes), times))
    };
    groups.iter().filter_map(sample).collect()
}

/// The 20th percentile, rounded down so that it never reaches into a stall. NaN without values.
pub(super) fn low(values: &mut [f64]) -> f64 {
    let Some(last) = values.len().checked_sub(1) else { return f64::NAN };
    *values.select_nth_unstable_by(last / 5, f64::total_cmp).1
}

/// How far the logarithms of each group's `ratios` lie from their median, at the median. A group
/// of `enough` values may be noisier than all of them together, and no group counts as less noisy.
pub fn deviations(ratios: &[Vec<f64>], enough: usize) -> Vec<f64> {
    let distances = |group: &Vec<f64>| {
        let middle = percentile(&mut group.clone(), 0.5);
        let mut distances = Vec::from_iter(group.iter().map(|ratio| (ratio / middle).ln().abs()));
        // Of an odd number, one is the median itself, and says nothing of the noise.
        if group.len() % 2 == 1 {
            distances.select_nth_unstable_by(0, f64::total_cmp);
            distances.swap_remove(0);
        }
        distances
    };
    let mut groups: Vec<_> = ratios.iter().map(distances).collect();
    let together = percentile(&mut groups.concat(), 0.5).max(0.0);
    let own = |group: &mut Vec<f64>| match group.len() >= enough {
        true => percentile(group, 0.5).max(together),
        false => together,
    };
    groups.iter_mut().map(own).collect()
}
