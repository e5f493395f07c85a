//! Weights in the order that the product reads them.

use super::Weights;
use crate::buffer::{Aligned, with_scratch};
use crate::format::Format;
use crate::simd::{Simd, dispatch};
use crate::{Context, parallel, tile};

/// Output columns that are computed together: a whole number of panels on every CPU.
pub(super) const STRIP: usize = 64;
/// The most words of input in a block. One strip of a block, 96 KiB, stays in any L2 cache.
const MAX_DEPTH: usize = 384;

/// Gives the matrix and row behind an output column, or `None` for padding.
type Source<'s, 'w> = &'s (dyn Fn(usize) -> Option<(Weights<'w>, usize)> + Sync);

/// How the inputs are cut into equal blocks, the last padded with zeros.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    pub(super) count: usize,
    /// Words in a block.
    pub(super) depth: usize,
}

impl Blocks {
    /// Words in one strip of one block: `STRIP` scales, then `[panel][word][PANEL]`.
    pub(super) fn packed_len(self) -> usize {
        (1 + self.depth) * STRIP
    }
}

/// Laid out `[strip][block]`, so that a product reads it once from start to end.
pub(super) struct Packed {
    pub(super) ctx: Context,
    pub(super) inputs: usize,
    pub(super) blocks: Blocks,
    pub(super) words: Aligned,
}

impl Packed {
    pub(super) fn new(ctx: Context, inputs: usize, strips: usize, source: Source<'_, '_>) -> Self {
        let row_words = ctx.words(inputs);
        let count = row_words.div_ceil(MAX_DEPTH);
        let blocks = Blocks { count, depth: row_words.div_ceil(count) };
        let strip_len = count * blocks.packed_len();
        let mut words = Aligned::zeroed(strips * strip_len);
        parallel::for_each(words.chunks_exact_mut(strip_len).enumerate(), |(index, strip)| {
            with_scratch([inputs, blocks.depth], |[values, encoded]| {
                for column in 0..STRIP {
                    let Some((weights, row)) = source(index * STRIP + column) else { continue };
                    weights.read_row(row, values);
                    dispatch!(ctx, |s, F| pack_column::<_, F>(s, values, encoded, column, strip));
                }
            });
        });
        Self { ctx, inputs, blocks, words }
    }
}

#[inline(always)]
fn pack_column<S: Simd, F: Format>(
    s: S,
    values: &[f32],
    encoded: &mut [f32],
    column: usize,
    strip: &mut [f32],
) {
    let depth = encoded.len();
    let blocks = strip.chunks_exact_mut((1 + depth) * STRIP);
    for (values, block) in values.chunks(depth * F::PER_WORD).zip(blocks) {
        block[column] = F::encode(s, values, encoded);
        let panel = &mut block[STRIP + column / S::PANEL * S::PANEL * depth..];
        tile::set_column(s, panel, column % S::PANEL, encoded);
    }
}
