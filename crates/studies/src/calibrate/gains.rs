//! A layer's sensitivity says how an error moves its output, but not what the later layers make of
//! that. So a little noise goes into each layer's keys, and into its values, and the KL that it
//! causes gives each a factor.

use std::collections::BTreeMap;

use kvferry_codecs::calibrated::{Rows, SINK_TOKENS};
use nalgebra::DMatrixView;
use rand::{Rng, SeedableRng, rngs::SmallRng};

use super::sensitivity::{Attention, Sensitivity};
use super::shape::Shape;

/// As a share of each channel's standard deviation.
const NOISE: f32 = 0.2;
/// About what rounding alone causes.
const LEAST_KL: f64 = 1e-7;
/// The KL that a step of 1 aims for, as a share of `int4`'s or a multiple of the user's limit. The
/// passages here have quotes, which suffer more than the held-out ones do.
const SHARE_OF_INT4: f64 = 1.0 / 3.0;
const MULTIPLE_OF_LIMIT: f64 = 2.0;

/// A layer's index, and 0 for its keys or 1 for its values.
pub(super) type LayerAndKind = (usize, usize);

/// What the noise has shown so far.
pub(super) struct Gains {
    rng: SmallRng,
    /// How far it should have moved each layer's output, and the KL that it caused.
    sums: BTreeMap<LayerAndKind, (f64, f64)>,
    /// One for each passage.
    pub int4_kls: Vec<f64>,
}

impl Gains {
    pub fn new() -> Self {
        Self { rng: SmallRng::seed_from_u64(0), sums: BTreeMap::new(), int4_kls: Vec::new() }
    }

    /// The rows with noise in one half. [`Gains::add_kl`] must follow.
    pub fn disturb(
        &mut self,
        attention: &Attention,
        half: usize,
        rows: &Rows,
        sensitivity: &Sensitivity,
    ) -> Rows {
        let Shape { kv_heads, head_dim, .. } = attention.shape;
        let (plain, width) = (attention.without_rope(rows), kv_heads * head_dim);
        let usual = &[&plain.keys, &plain.values][half][SINK_TOKENS as usize * width..];
        let usual = DMatrixView::from_slice(usual, width, usual.len() / width);
        let sizes = usual.column_variance().map(|variance| NOISE * variance.sqrt());
        let mut noise = Vec::new();
        for error in &attention.errors {
            // A uniform variable on this range has a variance of 1.
            noise.extend(
                sizes.iter().map(|size| size * error * self.rng.random_range(-1.732..1.732)),
            );
        }
        if half == 0 {
            attention.rotation.restore(attention.context, &mut noise, kv_heads, head_dim);
        }
        let effects = sizes.iter().enumerate().map(|(channel, size)| {
            let within = channel % head_dim;
            f64::from(sensitivity.0[channel / head_dim][half][(within, within)] * size * size)
        });
        self.sums.entry((attention.layer.index, half)).or_default().0 += effects.sum::<f64>();
        let mut disturbed = rows.clone();
        let halves = [&mut disturbed.keys, &mut disturbed.values];
        halves[half].iter_mut().zip(noise).for_each(|(value, noise)| *value += noise);
        disturbed
    }

    pub fn add_kl(&mut self, half: LayerAndKind, kl: f64) {
        self.sums.entry(half).or_default().1 += kl;
    }

    /// For the layer's keys and its values: the factor on one passage's sensitivity at which a step
    /// of 1 has about the KL that is wanted.
    pub fn of(&self, attention: &Attention, max_kl: Option<f64>) -> [f32; 2] {
        let int4_kl = LEAST_KL + kvferry_stats::mean(self.int4_kls.iter().copied());
        let wanted = max_kl.map_or(SHARE_OF_INT4 * int4_kl, |limit| MULTIPLE_OF_LIMIT * limit);
        let values = self.sums.len() * attention.shape.kv_heads * attention.shape.head_dim;
        // Rounding to a step of 1 leaves each coefficient with a mean square error of 1/12.
        let scale = values as f64 / 12.0 / wanted;
        [0, 1].map(|half| {
            let (moved, kl) = self.sums[&(attention.layer.index, half)];
            (scale * (LEAST_KL + kl) / moved.max(1e-12)) as f32
        })
    }
}
