//! The KL of many runs from one exact run.

use kvferry_kernels::Context;
use rayon::prelude::*;

use crate::{Error, Result};

pub(super) struct Divergences {
    context: Context,
    words: usize,
    exact: Vec<f32>,
    /// The exact run's, not yet normalised, and each token's [`exponentiate`].
    weights: Vec<f32>,
    totals: Vec<(f64, f64)>,
    /// One for each run after the first.
    pub mean_kls: Vec<f64>,
}

impl Divergences {
    pub fn new(context: Context, words: usize) -> Self {
        let (exact, weights, totals, mean_kls) = Default::default();
        Self { context, words, exact, weights, totals, mean_kls }
    }

    /// The first logits are the exact run's.
    pub fn add(&mut self, mut logits: Vec<f32>) -> Result<()> {
        let Self { context, words, .. } = *self;
        if self.exact.is_empty() {
            self.exact = logits.clone();
            self.totals = logits.chunks_mut(words).map(|row| exponentiate(context, row)).collect();
            self.weights = logits;
            return Ok(());
        }
        let kl = |(token, row): (usize, &mut [f32])| {
            let (own, (total, log_total)) =
                (token * words..(token + 1) * words, self.totals[token]);
            let terms = self.weights[own.clone()].iter().zip(&self.exact[own]).zip(&*row);
            let gap: f64 = terms.map(|((weight, a), b)| f64::from(weight * (a - b))).sum();
            gap / total - log_total + exponentiate(context, row).1
        };
        let mean = kvferry_stats::mean(
            logits.par_chunks_mut(words).enumerate().map(kl).collect::<Vec<_>>(),
        );
        self.mean_kls.push(mean.is_finite().then_some(mean.max(0.0)).ok_or(Error::NotFinite)?);
        Ok(())
    }
}

/// Turns logits into weights. Returns their sum, and the logits' log-sum-exp.
fn exponentiate(context: Context, row: &mut [f32]) -> (f64, f64) {
    let largest = row.iter().copied().fold(f32::MIN, f32::max);
    let total = context.exp_shifted(row, largest);
    (total, f64::from(largest) + total.ln())
}
