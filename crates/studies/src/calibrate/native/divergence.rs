//! The KL of many runs from one exact run.

use kvferry_kernels::Context;
use kvferry_model::{Head, Model, Options, Sequence};
use rayon::prelude::*;

use crate::{Error, Result};

pub(super) struct DivergenceMeter<'a> {
    model: &'a Model,
    head: Head,
    context: Context,
}

impl<'a> DivergenceMeter<'a> {
    pub fn new(model: &'a Model, options: &Options) -> Result<Self> {
        Ok(Self { model, head: Head::load(model, options)?, context: options.context })
    }

    /// For each of `others`, its mean KL from `exact`. All have passed every layer.
    pub fn mean_kls(
        &self,
        exact: Sequence,
        others: impl IntoIterator<Item = Sequence>,
    ) -> Result<Vec<f64>> {
        let (exact, words) = (self.model.logits(&self.head, exact), self.model.config().vocab_size);
        let mut weights = exact.clone();
        let totals = Vec::from_iter(weights.chunks_mut(words).map(|row| self.exponentiate(row)));
        let mean_kl = |other| {
            let mut logits = self.model.logits(&self.head, other);
            let kl = |(token, row): (usize, &mut [f32])| {
                let (own, (total, log_total)) = (token * words..(token + 1) * words, totals[token]);
                let terms = weights[own.clone()].iter().zip(&exact[own]).zip(&*row);
                let gap: f64 = terms.map(|((weight, a), b)| f64::from(weight * (a - b))).sum();
                gap / total - log_total + self.exponentiate(row).1
            };
            let mean = logits.par_chunks_mut(words).enumerate().map(kl).collect::<Vec<_>>();
            let mean = kvferry_stats::mean(mean);
            if mean.is_finite() { Ok(mean.max(0.0)) } else { Err(Error::NotFinite) }
        };
        others.into_iter().map(mean_kl).collect()
    }

    /// Turns logits into weights. Returns their sum, and the logits' log-sum-exp.
    fn exponentiate(&self, row: &mut [f32]) -> (f64, f64) {
        let largest = row.iter().copied().fold(f32::MIN, f32::max);
        let total = self.context.exp_shifted(row, largest);
        (total, f64::from(largest) + total.ln())
    }
}
