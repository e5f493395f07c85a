//! The tail of some times.

use serde::Serialize;

/// The value below which `share` of `values` lie, or NaN without any. It reorders them.
///
/// The result formats interpolate linearly, as NumPy does; `statrs` follows another rule.
pub fn percentile(values: &mut [f64], share: f64) -> f64 {
    let Some(last) = values.len().checked_sub(1) else { return f64::NAN };
    let place = share * last as f64;
    let (_, &mut below, rest) = values.select_nth_unstable_by(place as usize, f64::total_cmp);
    let above = rest.iter().copied().min_by(f64::total_cmp).unwrap_or(below);
    below + place.fract() * (above - below)
}

/// The median and the tail.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Percentiles {
    pub p50: f64,
    pub p95: f64,
    pub p99: f64,
}

impl Percentiles {
    /// Without any value, every field is NaN.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        let [p50, p95, p99] = [0.5, 0.95, 0.99].map(|share| percentile(&mut values, share));
        Self { p50, p95, p99 }
    }

    /// With NaN for a percentile that no value is expected beyond, since it would be little more
    /// than the largest under another name.
    pub fn where_supported(values: impl IntoIterator<Item = f64>) -> Self {
        let mut count = 0;
        let all = Self::of(values.into_iter().inspect(|_| count += 1));
        let from = |least, value| if count >= least { value } else { f64::NAN };
        Self { p95: from(20, all.p95), p99: from(100, all.p99), ..all }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_needs_enough_values() {
        let of = |count| Percentiles::where_supported((0..count).rev().map(f64::from));
        assert_eq!(of(201), Percentiles { p50: 100.0, p95: 190.0, p99: 198.0 });
        assert!((of(20).p95 - 18.05).abs() < 1e-9 && of(99).p99.is_nan() && of(19).p95.is_nan());
        assert!(of(0).p50.is_nan() && of(2).p50 == 0.5);
    }
}
