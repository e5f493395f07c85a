//! Calibration's passes through the model.

use std::collections::BTreeMap;

use kvferry_codecs::calibrated::Layer;
use kvferry_kernels::Context;
use kvferry_model::LayerCache;

use super::caches;
use super::divergence::Divergences;
use super::fitting::Fitting;
use super::gains::Gains;
use super::sensitivity::{Attention, Sensitivity};
use super::shape::Shape;
use super::trial::{Outcome, Trial};
use crate::Result;
use crate::runner::{Observed, Passage, Runner};

pub(super) struct Passes<'a> {
    pub runner: &'a dyn Runner,
    pub context: Context,
    pub shape: Shape,
    /// Those that keep keys and values, by their index.
    pub layers: BTreeMap<usize, Attention>,
}

/// Takes the share of a pass that is done.
type Progress<'a> = &'a (dyn Fn(f64) + Sync);

impl Passes<'_> {
    /// Puts noise into each layer's keys and into its values, and follows it to the logits.
    pub fn probe(&self, passages: &[&Passage], progress: Progress<'_>) -> Result<Gains> {
        let mut gains = Gains::new();
        let halves = Vec::from_iter(self.layers.keys().flat_map(|&it| [(it, 0), (it, 1)]));
        for (done, passage) in passages.iter().enumerate() {
            let progress = |share| progress((done as f64 + share) / passages.len() as f64);
            let (int4_kl, kls) =
                self.mean_kls(passage, halves.len(), &progress, |number, seen| {
                    let (attention, rows) = (&self.layers[&seen.layer], caches::rows(&seen.cache));
                    let sensitivity = attention.sensitivity(&rows, &seen.following);
                    let disturb = |half| {
                        (
                            2 * number + half,
                            caches::cache(&gains.disturb(attention, half, &rows, &sensitivity)),
                        )
                    };
                    [0, 1].map(disturb).into()
                })?;
            gains.int4_kls.push(int4_kl);
            halves.iter().zip(kls).for_each(|(&half, kl)| gains.add_kl(half, kl));
        }
        Ok(gains)
    }

    /// Returns each layer's transforms.
    pub fn fit(
        &self,
        passages: &[Passage],
        fitting: &mut Fitting,
        gains: &Gains,
        progress: Progress<'_>,
    ) -> Result<Vec<Layer>> {
        let mut fitted = Vec::new();
        self.runner.survey(passages, &mut |observed| {
            let (attention, mut sum) =
                (&self.layers[&observed[0].layer], Sensitivity::zero(self.shape));
            let rows = Vec::from_iter(observed.into_iter().map(|seen| {
                let rows = caches::rows(&seen.cache);
                sum.add(&attention.sensitivity(&rows, &seen.following));
                rows
            }));
            fitted.push(fitting.fit_layer(attention, &rows, sum, gains)?);
            progress(fitted.len() as f64 / self.layers.len() as f64);
            Ok(())
        })?;
        Ok(fitted)
    }

    /// Really codes each passage at each step.
    pub fn try_steps(
        &self,
        passages: &[Passage],
        codec: &[Layer],
        steps: &[f32],
        progress: Progress<'_>,
    ) -> Result<Outcome> {
        let mut outcome = Outcome::new(steps);
        for (done, passage) in passages.iter().enumerate() {
            let progress = |share| progress((done as f64 + share) / passages.len() as f64);
            let mut trial = Trial::new(steps);
            let (int4_kl, kls) =
                self.mean_kls(passage, steps.len(), &progress, |number, seen| {
                    let landed = trial.send(self.shape, &codec[number], &caches::rows(&seen.cache));
                    landed.iter().map(caches::cache).enumerate().collect()
                })?;
            outcome.add(&trial, int4_kl, &kls);
        }
        Ok(outcome)
    }

    /// The KL of `int4`, and of each branch. `treat` is told the layer's number among ours.
    fn mean_kls(
        &self,
        passage: &Passage,
        branches: usize,
        progress: Progress<'_>,
        mut treat: impl FnMut(usize, &Observed) -> Vec<(usize, LayerCache)> + Send,
    ) -> Result<(f64, Vec<f64>)> {
        let mut runs = Divergences::new(self.context, self.runner.describe().vocab_size);
        let mut with_int4 = |seen: &Observed| {
            let number = self.layers.range(..seen.layer).count();
            progress(number as f64 / self.layers.len() as f64);
            let mut treated = treat(number, seen);
            treated.push((branches, caches::through_int4(self.shape, &seen.cache)));
            treated
        };
        self.runner.vary_cache(passage, branches + 1, &mut with_int4, &mut |it| runs.add(it))?;
        Ok((runs.mean_kls[branches], runs.mean_kls[..branches].into()))
    }
}
