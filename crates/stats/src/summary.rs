//! Summaries of a column of values.

/// The centre and spread of some values. Percentiles are linearly interpolated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    /// The arithmetic mean.
    pub mean: f64,
    /// The 50th percentile.
    pub median: f64,
    /// The 10th percentile.
    pub p10: f64,
    /// The 90th percentile.
    pub p90: f64,
}

impl Summary {
    /// Summarises `values`, of which there must be at least one.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_unstable_by(f64::total_cmp);
        let percentile = |share: f64| {
            let rank = share * (values.len() - 1) as f64;
            let (below, above) = (values[rank as usize], values[rank.ceil() as usize]);
            below + (above - below) * rank.fract()
        };
        Self {
            mean: mean(values.iter().copied()),
            median: percentile(0.5),
            p10: percentile(0.1),
            p90: percentile(0.9),
        }
    }
}

/// The arithmetic mean of at least one value.
pub fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, n), x| (sum + x, n + 1.0));
    sum / count
}

/// Student's 95% confidence interval for the mean of independent samples; `None` for fewer than
/// two.
pub fn mean_ci95(samples: &[f64]) -> Option<(f64, f64)> {
    let freedom = samples.len().checked_sub(1).filter(|&freedom| freedom > 0)?;
    let centre = mean(samples.iter().copied());
    let variance = samples.iter().map(|x| (x - centre).powi(2)).sum::<f64>() / freedom as f64;
    let margin = student_975(freedom) * (variance / samples.len() as f64).sqrt();
    Some((centre - margin, centre + margin))
}

/// The 97.5th percentile of Student's t, to four decimals.
fn student_975(freedom: usize) -> f64 {
    const FEW: [f64; 9] = [12.7062, 4.3027, 3.1824, 2.7764, 2.5706, 2.4469, 2.3646, 2.3060, 2.2622];
    // The Cornish-Fisher expansion around the normal percentile, in powers of 1 / freedom.
    const SERIES: [f64; 5] = [1.959_964, 2.372_271, 2.822_499, 2.555_850, 1.589_534];
    let expansion = || SERIES.iter().rev().fold(0.0, |sum, term| sum / freedom as f64 + term);
    FEW.get(freedom - 1).copied().unwrap_or_else(expansion)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_interpolate_linearly() {
        let summary = Summary::of([40.0, 10.0, 30.0, 100.0]);
        assert_eq!((summary.mean, summary.median), (45.0, 35.0));
        assert!((summary.p10 - 16.0).abs() < 1e-12 && (summary.p90 - 82.0).abs() < 1e-12);
        assert_eq!(Summary::of([7.0]), Summary { mean: 7.0, median: 7.0, p10: 7.0, p90: 7.0 });
    }

    #[test]
    fn student_percentiles_match_the_published_table() {
        for (freedom, expected) in [(1, 12.706), (9, 2.262), (10, 2.228), (30, 2.042), (120, 1.98)]
        {
            assert!((student_975(freedom) - expected).abs() < 5e-4, "{freedom}");
        }
    }

    #[test]
    fn an_interval_needs_two_samples() {
        assert_eq!((mean_ci95(&[]), mean_ci95(&[1.0])), (None, None));
        let (low, high) = mean_ci95(&[1.0, 2.0, 3.0]).unwrap();
        assert!((low + 0.4841).abs() < 1e-4 && (high - 4.4841).abs() < 1e-4);
    }
}
