//! Fits one layer after another, each to what a receiver would have of the one before.

use kvferry_codecs::calibrated::{Chain, Facts, Layer, LayerFacts, Matrices, Rows, to_file};
use rayon::prelude::*;

use super::gains::Gains;
use super::passages::Passages;
use super::sensitivity::{Attention, Sensitivity};
use super::shape::Shape;
use super::transforms;
use super::trial::Point;
use crate::{Error, Result};

pub(super) struct Fitting {
    shape: Shape,
    tokens: usize,
    group_heads: usize,
    max_kl: Option<f64>,
    /// One for each passage.
    chains: Vec<Chain>,
    /// Each with its window.
    layers: Vec<(LayerFacts, Option<usize>)>,
    matrices: Vec<Vec<Matrices>>,
}

impl Fitting {
    pub fn new(shape: Shape, passages: &Passages, group_heads: usize, max_kl: Option<f64>) -> Self {
        let chains = passages.fitted.iter().map(|_| Chain::default()).collect();
        let (layers, matrices) = Default::default();
        Self { shape, tokens: passages.tokens, group_heads, max_kl, chains, layers, matrices }
    }

    /// `rows` has each passage's cache, and `sensitivity` is their sum.
    pub fn fit_layer(
        &mut self,
        attention: &Attention,
        rows: &[Rows],
        mut sensitivity: Sensitivity,
        gains: &Gains,
    ) -> Result<Layer> {
        let mut plain = Vec::from_iter(rows.iter().map(|it| attention.without_rope(it)));
        let width = self.shape.kv_heads * self.shape.head_dim;
        let units = [&plain[0].keys, &plain[0].values].map(|half| unit_of(half, width));
        plain.iter_mut().for_each(|rows| rows.scale(units.map(f32::recip)));
        sensitivity.scale(units.map(|unit| unit * unit));
        sensitivity.scale(gains.of(attention, self.max_kl).map(|gain| gain / rows.len() as f32));
        let (block, own) = (self.shape.block(self.tokens, 1.0), &attention.layer);
        // A layer with a window may be sent only in part, so it predicts none without one.
        let after = self.layers.iter().rfind(|it| it.1 == own.window).map(|it| it.0.index);
        let (size, groups) = (self.group_heads, self.shape.kv_heads / self.group_heads);
        let fit_group = |group| {
            let samples = plain.iter().zip(&self.chains).map(|(rows, chain)| {
                let before = after.and_then(|it| chain.coefficients(it, &block));
                transforms::Sample {
                    joined: rows.group(group, groups, size * self.shape.head_dim),
                    before: before.map(|groups| &groups[group][..]),
                }
            });
            let weights = sensitivity.of_group(group * size..(group + 1) * size);
            transforms::fit(&Vec::from_iter(samples), &weights)
        };
        let matrices: Option<Vec<_>> = (0..groups).into_par_iter().map(fit_group).collect();
        let matrices = matrices.ok_or(Error::NotFinite)?;

        let facts =
            LayerFacts { index: own.index as u32, after, rope: attention.rope.clone(), units };
        let layer = Layer::new(attention.context, facts.clone(), self.shape.head_dim, &matrices);
        let passages = self.chains.par_iter_mut().zip(rows);
        passages.for_each(|(chain, rows)| drop(chain.quantise(&layer, &block, rows)));
        self.layers.push((facts, own.window));
        self.matrices.push(matrices);
        Ok(layer)
    }

    /// The facts and the file, for the model with this name and this fingerprint.
    pub fn finish(
        self,
        Point { step, ratio, mean_kl }: Point,
        model: String,
        weights: String,
    ) -> (Facts, Vec<u8>) {
        let (Shape { kv_heads, head_dim, .. }, group_heads) = (self.shape, self.group_heads);
        let layers = self.layers.into_iter().map(|layer| layer.0).collect();
        let facts =
            Facts { model, weights, kv_heads, head_dim, group_heads, step, ratio, mean_kl, layers };
        let file = to_file(&facts, &self.matrices);
        (facts, file)
    }
}

/// The power of 16 that is nearest to how much a channel varies from one token to the next.
fn unit_of(half: &[f32], width: usize) -> f32 {
    let changes = half.iter().zip(&half[width..]).map(|(a, b)| f64::from(a - b).abs());
    let power = (kvferry_stats::mean(changes).log2() / 4.0).round();
    if power.is_finite() { 16f32.powi(power.clamp(-15.0, 15.0) as i32) } else { 1.0 }
}
