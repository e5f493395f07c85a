//! Fits one layer after another, each to what a receiver would have of the one before.

use kvferry_codecs::calibrated::{Chain, Facts, Layer, LayerFacts, Matrices, Rope, Rows, to_file};
use rayon::prelude::*;

use super::gains::Gains;
use super::passages::Passages;
use super::sensitivity::{Attention, Sensitivity};
use super::trial::Outcome;
use super::{Calibration, Shape, transforms};
use crate::{Error, Result};

/// Without a limit of the user's, the KL may be this share of `int4`'s. The rest is a margin for
/// text that is less like the fitted passages than the held-out ones are.
const SHARE_OF_INT4: f64 = 0.5;

pub(super) struct Fitting<'a> {
    shape: Shape,
    passages: &'a Passages,
    group_heads: usize,
    max_kl: Option<f64>,
    /// One for each passage.
    chains: Vec<Chain>,
    /// Each with its window.
    layers: Vec<(LayerFacts, Option<usize>)>,
    matrices: Vec<Vec<Matrices>>,
}

impl<'a> Fitting<'a> {
    pub fn new(
        shape: Shape,
        passages: &'a Passages,
        group_heads: usize,
        max_kl: Option<f64>,
    ) -> Self {
        let chains = passages.fitted.iter().map(|_| Chain::default()).collect();
        Self {
            shape,
            passages,
            group_heads,
            max_kl,
            chains,
            layers: Vec::new(),
            matrices: Vec::new(),
        }
    }

    /// `rows` has each passage's cache, and `sensitivity` is their sum.
    pub fn fit_layer(
        &mut self,
        attention: &Attention,
        rows: &[Rows],
        mut sensitivity: Sensitivity,
        gains: &Gains,
    ) -> Result<Layer> {
        sensitivity.scale(gains.of(attention, self.max_kl).map(|gain| gain / rows.len() as f32));
        let (block, own) = (self.shape.block(self.passages.tokens, 1.0), &attention.layer);
        // A layer with a window may be sent only in part, so it predicts none without one.
        let after = self.layers.iter().rfind(|it| it.1 == own.window).map(|it| it.0.index);
        let before =
            Vec::from_iter(self.chains.iter().map(|it| it.coefficients(after?, &block).first()));
        let plain = Vec::from_iter(rows.iter().map(|it| attention.without_rope(it)));
        let (size, groups) = (self.group_heads, self.shape.kv_heads / self.group_heads);
        let fit_group = |group| {
            let samples = plain.iter().zip(&before).map(|(rows, before)| transforms::Sample {
                joined: rows.group(group, groups, size * self.shape.head_dim),
                before: before.map(|groups| &groups[group][..]),
            });
            let weights = sensitivity.of_group(group * size..(group + 1) * size);
            transforms::fit(&Vec::from_iter(samples), &weights)
        };
        let matrices: Option<Vec<_>> = (0..groups).into_par_iter().map(fit_group).collect();
        let matrices = matrices.ok_or(Error::NotFinite)?;

        let facts = LayerFacts {
            index: own.index as u32,
            after,
            rope: Rope { frequencies: own.frequencies.clone(), ..Rope::default() },
            units: [1.0; 2],
        };
        let layer = Layer::new(attention.context, facts.clone(), self.shape.head_dim, &matrices);
        let passages = self.chains.par_iter_mut().zip(rows);
        passages.for_each(|(chain, rows)| chain.encode(&layer, &block, rows, &mut Vec::new()));
        self.layers.push((facts, own.window));
        self.matrices.push(matrices);
        Ok(layer)
    }

    /// Chooses the step, for the model with this name and this fingerprint.
    pub fn finish(self, outcome: &Outcome, model: String, weights: String) -> Result<Calibration> {
        let int4_kl = outcome.int4_kl();
        let choice = outcome.choose(self.max_kl.unwrap_or(SHARE_OF_INT4 * int4_kl))?;
        let facts = Facts {
            model,
            weights,
            kv_heads: self.shape.kv_heads,
            head_dim: self.shape.head_dim,
            group_heads: self.group_heads,
            step: choice.step as f32,
            ratio: choice.ratio,
            mean_kl: choice.mean_kl,
            layers: self.layers.into_iter().map(|layer| layer.0).collect(),
        };
        let Passages { tokens, fitted, held_out } = self.passages;
        let (file, passages) = (to_file(&facts, &self.matrices), [fitted.len(), held_out.len()]);
        Ok(Calibration { file, facts, int4_kl, passage_tokens: *tokens, passages })
    }
}
