//! The mean, median and range of some figures.

use serde::Serialize;

/// The centre and the ends of some figures.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Spread {
    /// The smallest.
    pub min: f64,
    /// The middle one, or the mean of the middle two.
    pub median: f64,
    /// The arithmetic mean.
    pub mean: f64,
    /// The largest.
    pub max: f64,
}

impl Spread {
    /// The spread of the finite ones among `values`. Without any, every field is NaN.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.into_iter().filter(|value| value.is_finite()).collect();
        values.sort_unstable_by(f64::total_cmp);
        let (Some(&min), Some(&max)) = (values.first(), values.last()) else {
            return Self { min: f64::NAN, median: f64::NAN, mean: f64::NAN, max: f64::NAN };
        };
        let count = values.len();
        let median = values[(count - 1) / 2].midpoint(values[count / 2]);
        Self { min, median, mean: values.iter().sum::<f64>() / count as f64, max }
    }
}
