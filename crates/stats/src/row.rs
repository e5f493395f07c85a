//! A row of scores, and the passes over it that make a softmax.
//!
//! Reductions run in independent lanes so that the compiler can vectorise them.

use super::sum::LANES;
use super::sum::total;
use crate::Analyzer;

/// The scaled scores of one query over the keys that it may see.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    /// The position of the first score's key: 0, unless a sliding window hides earlier keys.
    /// Hidden keys have no mass, and still count among the row's keys.
    pub first_key: usize,
    /// At least one score and at most [`crate::MAX_KEYS`]; the query's own key comes last.
    pub scores: &'a [f32],
}

impl Row<'_> {
    /// The number of keys up to and including the query's own.
    pub(crate) fn keys(&self) -> usize {
        self.first_key + self.scores.len()
    }
}

/// A row held NaN or an infinity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("an attention score is NaN or infinite")]
pub struct NotFinite;

impl Analyzer {
    /// Sets `weights` to `exp(score - largest)`. Returns the largest score and the weights' sum.
    pub(crate) fn exponentiate(&mut self, scores: &[f32]) -> Result<(f32, f64), NotFinite> {
        let largest = largest_finite(scores)?;
        self.weights.clear();
        self.weights.extend_from_slice(scores);
        self.kernels.exp_shifted(&mut self.weights, largest);
        // The kernel's own sum is partly in `f32`, and would not agree with the sums of the bins.
        Ok((largest, total(&self.weights)))
    }
}

fn largest_finite(scores: &[f32]) -> Result<f32, NotFinite> {
    let mut largest = [f32::MIN; LANES];
    // `x * 0` is NaN exactly when `x` is not finite, and NaN survives a sum.
    let mut poison = [0.0f32; LANES];
    let mut take = |chunk: &[f32]| {
        for ((largest, poison), &score) in largest.iter_mut().zip(&mut poison).zip(chunk) {
            *largest = if score > *largest { score } else { *largest };
            *poison += score * 0.0;
        }
    };
    let (chunks, rest) = scores.as_chunks::<LANES>();
    chunks.iter().for_each(|chunk| take(chunk));
    take(rest);
    if poison.iter().sum::<f32>().is_nan() {
        return Err(NotFinite);
    }
    Ok(largest.into_iter().fold(f32::MIN, f32::max))
}

/// The entropy, in nats, of the softmax that [`Analyzer::exponentiate`] began.
pub(crate) fn entropy(scores: &[f32], largest: f32, weights: &[f32], total: f64) -> f64 {
    // Weights vanish long before this gap; the cap keeps an overflowed gap from making `0 * inf`.
    const WIDEST_GAP: f32 = 200.0;
    let mut sums = [0.0f32; LANES];
    let mut take = |scores: &[f32], weights: &[f32]| {
        for ((sum, score), weight) in sums.iter_mut().zip(scores).zip(weights) {
            let gap = largest - score;
            *sum += weight * if gap < WIDEST_GAP { gap } else { WIDEST_GAP };
        }
    };
    let (score_chunks, score_rest) = scores.as_chunks::<LANES>();
    let (weight_chunks, weight_rest) = weights.as_chunks::<LANES>();
    score_chunks.iter().zip(weight_chunks).for_each(|(scores, weights)| take(scores, weights));
    take(score_rest, weight_rest);
    total.ln() + f64::from(sums.iter().sum::<f32>()) / total
}
