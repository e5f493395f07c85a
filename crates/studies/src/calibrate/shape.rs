//! What calibration needs to know of a model.

use kvferry_codecs::calibrated::Block;

use super::{CalibrateError, Result};

/// The transforms may take this share of a prefill of 2,048 tokens, on each side.
const SHARE_OF_PREFILL: f64 = 0.075;
/// Wider groups would need far more text to be fitted to.
const MAX_GROUP_WIDTH: usize = 1024;

/// What all attention layers have in common.
#[derive(Debug, Clone, Copy)]
pub struct Shape {
    /// Query heads.
    pub heads: usize,
    /// Heads of keys, and of values.
    pub kv_heads: usize,
    /// Channels in each.
    pub head_dim: usize,
}

/// One attention layer.
#[derive(Debug, Clone)]
pub struct AttentionLayer {
    /// The model's own index.
    pub index: usize,
    /// The factor on its scores.
    pub scale: f32,
    /// With a sliding window, a query sees this many keys.
    pub window: Option<usize>,
    /// RoPE's radians a position, for channels `i` and `i + frequencies.len()` of a head.
    pub frequencies: Vec<f32>,
    /// Its last projection, `[outputs, heads * head_dim]`.
    pub output: Vec<f32>,
}

impl Shape {
    /// The most KV heads that can share their transforms. `flops` is what a token costs in a prefill
    /// of 2,048, for each attention layer.
    pub(super) fn group_heads(self, flops: f64, degree: usize) -> Result<usize> {
        let Self { kv_heads, head_dim, .. } = self;
        if !head_dim.is_multiple_of(16) || head_dim > MAX_GROUP_WIDTH {
            return Err(CalibrateError::Unsuited(
                "its head size is not a multiple of 16 up to 1,024",
            ));
        }
        // Past the number of KV heads, ranks hold copies.
        if !kv_heads.is_multiple_of(degree) && !degree.is_multiple_of(kv_heads) {
            return Err(CalibrateError::Degree { degree, kv_heads });
        }
        let held = (kv_heads / degree).max(1);
        let cost = |width: usize| (4 * width * 2 * kv_heads * head_dim) as f64;
        let affordable =
            |width| width <= MAX_GROUP_WIDTH && cost(width) <= SHARE_OF_PREFILL * flops;
        let fits = |heads: &usize| held.is_multiple_of(*heads) && affordable(2 * heads * head_dim);
        Ok((1..=held).rfind(fits).unwrap_or(1))
    }

    /// A whole prompt.
    pub(super) fn block(self, tokens: usize, step: f32) -> Block {
        let (tokens, heads) = (tokens as u32, 0..self.kv_heads as u32);
        Block { tokens: 0..tokens, heads, prompt_tokens: tokens, written: tokens, step }
    }
}
