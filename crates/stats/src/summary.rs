//! The mean of a column of values.

use statrs::distribution::{ContinuousCDF, StudentsT};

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
    let student = StudentsT::new(0.0, 1.0, freedom as f64).ok()?;
    let margin = student.inverse_cdf(0.975) * (variance / samples.len() as f64).sqrt();
    Some((centre - margin, centre + margin))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_needs_two_samples() {
        assert_eq!((mean_ci95(&[]), mean_ci95(&[1.0])), (None, None));
        let (low, high) = mean_ci95(&[1.0, 2.0, 3.0]).unwrap();
        assert!((low + 0.4841).abs() < 1e-4 && (high - 4.4841).abs() < 1e-4);
    }
}
