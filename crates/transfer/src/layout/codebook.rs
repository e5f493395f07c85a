//! Whether a codebook was fitted to a cache of this shape.

use super::{Geometry, Layout};
use crate::{Codebook, Codec, Result, error::require};

/// A block has whole pages, and numbers its tokens in 16 bits.
pub(super) const MAX_PAGE_TOKENS: u32 = 8192;

impl Layout {
    pub(crate) fn check_codebook(&self, codebook: &Codebook) -> Result<()> {
        self.check_codec(&Codec::Calibrated)?;
        let facts = codebook.facts();
        let (model, size) = (facts.model.escape_debug(), facts.group_heads as u32);
        let coded = Vec::from_iter(self.regions.iter().filter(|it| !it.content.stays_exact()));
        for layer in coded.chunk_by(|a, b| a.layer == b.layer) {
            let region = layer[0];
            require!(
                holds_keys_and_values(layer) && region.page_tokens <= MAX_PAGE_TOKENS,
                "a codebook needs layer {}'s keys and values once each, with the same heads, in one \
                 group of pages of at most {MAX_PAGE_TOKENS} tokens",
                region.layer
            );
            let shape = (region.total_heads as usize, head_dim(region));
            require!(
                codebook.layer(region.layer).is_some() && shape == (facts.kv_heads, facts.head_dim),
                "the codebook is for {model}, with {} layers of {} KV heads of {}, and does not fit \
                 {region}, with {} of {}; calibrate this model",
                facts.layers.len(),
                facts.kv_heads,
                facts.head_dim,
                shape.0,
                shape.1
            );
            require!(
                region.heads.start.is_multiple_of(size) && region.heads.end.is_multiple_of(size),
                "the codebook codes {size} KV heads together, so it serves the tensor-parallel \
                 degrees {:?} and not a rank with heads {:?}; calibrate with --tensor-parallel",
                facts.degrees(),
                region.heads
            );
        }
        Ok(())
    }
}

fn head_dim(region: &Geometry) -> usize {
    region.content.head_dim(region.cell_bytes as usize)
}

fn holds_keys_and_values(layer: &[&Geometry]) -> bool {
    let once = |half: usize| layer.iter().filter(|it| it.content.halves()[half]).count() == 1;
    let shape = |it: &Geometry| (it.heads.clone(), it.total_heads, it.group, head_dim(it));
    once(0) && once(1) && layer.iter().all(|region| shape(region) == shape(layer[0]))
}
