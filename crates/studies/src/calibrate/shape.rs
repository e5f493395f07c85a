//! What calibration needs to know of a model.

use kvferry_codecs::calibrated::{Block, group_heads};

use crate::{Error, Result};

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
        // Past the number of KV heads, ranks hold copies.
        if !kv_heads.is_multiple_of(degree) && !degree.is_multiple_of(kv_heads) {
            return Err(Error::Degree { degree, kv_heads });
        }
        group_heads([kv_heads, head_dim], (kv_heads / degree).max(1), flops)
            .ok_or(Error::Unsuited("its head size is not a multiple of 16 up to 1,024"))
    }

    /// A whole prompt.
    pub(super) fn block(self, tokens: usize, step: f32) -> Block {
        let (tokens, heads) = (tokens as u32, 0..self.kv_heads as u32);
        Block { tokens: 0..tokens, heads, prompt_tokens: tokens, written: tokens, step }
    }
}
