//! What calibration needs to know of a model.

use kvferry_codecs::calibrated::{Block, group_heads};

use crate::runner::{Attention, CachePart, CacheShape, Description};
use crate::{Error, Result};

/// What all attention layers have in common.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Shape {
    /// Query heads.
    pub heads: usize,
    /// Heads of keys, and of values.
    pub kv_heads: usize,
    /// Channels in each.
    pub head_dim: usize,
}

impl Shape {
    /// It comes with the layers that keep keys and values. Others may read theirs.
    pub fn of<'a>(
        model: &'a Description,
        cache: &[CachePart],
    ) -> Result<(Self, Vec<&'a Attention>)> {
        let unsuited = || {
            Error::Unsuited(
                "every attention layer with a cache must cache keys and values, all of one shape",
            )
        };
        let (mut shape, mut layers) = (None, Vec::new());
        for part in cache.iter().filter(|it| !matches!(it.shape, CacheShape::State { .. })) {
            let layer = model.layer(part.layer).ok_or_else(unsuited)?;
            let Attention { heads, kv_heads, head_dim, .. } = *layer;
            let own = Self { heads, kv_heads, head_dim };
            let plain = CacheShape::Kv { heads: kv_heads, widths: [head_dim; 2] };
            if *shape.get_or_insert(own) != own || part.shape != plain {
                return Err(unsuited());
            }
            layers.push(layer);
        }
        Ok((shape.ok_or_else(unsuited)?, layers))
    }

    /// The most KV heads that can share their transforms. `flops` is what a token costs in a prefill
    /// of 2,048, for each attention layer.
    pub fn group_heads(self, flops: f64, degree: usize) -> Result<usize> {
        let Self { kv_heads, head_dim, .. } = self;
        // Past the number of KV heads, ranks hold copies.
        if !kv_heads.is_multiple_of(degree) && !degree.is_multiple_of(kv_heads) {
            return Err(Error::Degree { degree, kv_heads });
        }
        group_heads([kv_heads, head_dim], (kv_heads / degree).max(1), flops)
            .ok_or(Error::Unsuited("its head size is not a multiple of 16 up to 1,024"))
    }

    /// A whole prompt.
    pub fn block(self, tokens: usize, step: f32) -> Block {
        let (tokens, heads) = (tokens as u32, 0..self.kv_heads as u32);
        Block { tokens: 0..tokens, heads, prompt_tokens: tokens, written: tokens, step }
    }
}
