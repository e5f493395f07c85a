//! Weights in the order that the product reads them.

use super::Weights;
use crate::buffer::{Aligned, with_scratch};
use crate::dispatch::dispatch;
use crate::format::Format;
use crate::simd::Simd;
use crate::transpose::transpose;
use crate::{Context, parallel};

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

    /// Writes a column's words to `encoded`, `[block][column][word]`, and its scales to `strip`.
    #[inline(always)]
    fn encode_column<S: Simd, F: Format>(
        self,
        s: S,
        values: &[f32],
        column: usize,
        encoded: &mut [f32],
        strip: &mut [f32],
    ) {
        for (block, values) in values.chunks(self.depth * F::PER_WORD).enumerate() {
            let words = &mut encoded[(block * STRIP + column) * self.depth..][..self.depth];
            strip[block * self.packed_len() + column] = F::encode(s, values, words);
        }
    }

    #[inline(always)]
    fn write_panels<S: Simd>(self, s: S, encoded: &[f32], strip: &mut [f32]) {
        let len = S::PANEL * self.depth;
        let blocks = strip.chunks_exact_mut(self.packed_len());
        let panels = blocks.flat_map(|block| block[STRIP..].chunks_exact_mut(len));
        for (columns, panel) in encoded.chunks_exact(len).zip(panels) {
            transpose(s, [S::PANEL, self.depth], (columns, self.depth), (panel, S::PANEL));
        }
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
            with_scratch([inputs, count * STRIP * blocks.depth], |[values, encoded]| {
                for column in 0..STRIP {
                    match source(index * STRIP + column) {
                        Some((weights, row)) => weights.read_row(row, values),
                        None => values.fill(0.0),
                    }
                    dispatch!(ctx, |s, F| blocks
                        .encode_column::<_, F>(s, values, column, encoded, strip));
                }
                dispatch!(ctx, |s| blocks.write_panels(s, encoded, strip));
            });
        });
        Self { ctx, inputs, blocks, words }
    }

    pub(super) fn unpack(&self, outputs: usize) -> Vec<f32> {
        fn panel_of<S: Simd>(_: S) -> usize {
            S::PANEL
        }
        let Self { ctx, inputs, blocks, .. } = *self;
        assert_eq!(ctx.words(inputs), inputs, "only f32 keeps the weights as they were");
        let (panel, mut weights) = (dispatch!(ctx, |s| panel_of(s)), Vec::new());
        for output in 0..outputs {
            let (strip, column) = (output / STRIP, output % STRIP);
            let first = STRIP + column / panel * panel * blocks.depth + column % panel;
            let own = self.words.chunks_exact(blocks.packed_len()).skip(strip * blocks.count);
            let words =
                own.flat_map(|block| block[first..].iter().step_by(panel).take(blocks.depth));
            weights.extend(words.take(inputs));
        }
        weights
    }
}
