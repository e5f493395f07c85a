//! Sums of weights.

pub(super) const LANES: usize = 16;

/// The sum in `f64`, so that no key count is long enough to lose small weights.
pub(crate) fn total(weights: &[f32]) -> f64 {
    let mut sums = [0.0f64; LANES];
    let (chunks, rest) = weights.as_chunks::<LANES>();
    for chunk in chunks {
        for (sum, &weight) in sums.iter_mut().zip(chunk) {
            *sum += f64::from(weight);
        }
    }
    sums.iter().sum::<f64>() + rest.iter().copied().map(f64::from).sum::<f64>()
}
