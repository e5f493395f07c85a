//! How one head's block of keys and values lies in memory.

use crate::Context;
use crate::format::{Format, Int16};
use crate::simd::Simd;
use crate::tile::ROWS;

/// Keys in a block: whole tiles, and whole pairs.
pub(super) const KEYS: usize = 32 * ROWS;

/// What a block's largest softmax weight becomes in 16 bits.
pub(super) const WEIGHT_ONE: f32 = 16_000.0;
/// The Euclidean length of a 16-bit channel of values. Even if every weight is the largest,
/// their product fits an `i32`.
const VALUE_LENGTH: f32 = 9_600.0;
const _: () = {
    let product = WEIGHT_ONE as f64 * VALUE_LENGTH as f64 * 1.005;
    assert!(product * product * (KEYS as f64) < (1u64 << 62) as f64);
};

/// A block holds keys as `[key][word]`, values as `[channel][word]`, then the scales of each.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// Words in a key.
    pub(super) key_words: usize,
    /// Words in a channel of values.
    pub(super) channel_words: usize,
    /// The head size, padded so that tiles of six and four rows cover it.
    pub(super) channels: usize,
}

/// The parts of a block.
#[derive(Clone, Copy)]
pub(super) struct Block<'a> {
    pub(super) keys: &'a [f32],
    pub(super) values: &'a [f32],
    pub(super) key_scales: &'a [f32],
    pub(super) value_scales: &'a [f32],
}

impl Layout {
    pub(super) fn new(ctx: Context, head_dim: usize) -> Self {
        let (key_words, channel_words) = (ctx.words(head_dim), ctx.words(KEYS));
        Self { key_words, channel_words, channels: head_dim.next_multiple_of(4) }
    }

    /// Where the values, the keys' scales and the values' scales start.
    #[inline(always)]
    fn offsets(self) -> [usize; 3] {
        let values = KEYS * self.key_words;
        let key_scales = values + self.channels * self.channel_words;
        [values, key_scales, key_scales + KEYS]
    }

    /// Words in a block.
    pub(super) fn len(self) -> usize {
        self.offsets()[2] + self.channels
    }

    #[inline(always)]
    pub(super) fn parts(self, block: &[f32]) -> Block<'_> {
        let [values, key_scales, value_scales] = self.offsets();
        Block {
            keys: &block[..values],
            values: &block[values..key_scales],
            key_scales: &block[key_scales..value_scales],
            value_scales: &block[value_scales..],
        }
    }

    #[inline(always)]
    pub(super) fn set_key<S: Simd, F: Format>(
        self,
        s: S,
        block: &mut [f32],
        slot: usize,
        key: &[f32],
    ) {
        let scale = F::encode(s, key, &mut block[slot * self.key_words..][..self.key_words]);
        block[self.offsets()[1] + slot] = scale;
    }

    /// Encodes the first `filled` keys' values from `values`, `[channel][KEYS]`.
    #[inline(always)]
    pub(super) fn set_values<S: Simd, F: Format>(
        self,
        s: S,
        block: &mut [f32],
        values: &[f32],
        filled: usize,
    ) {
        let [start, _, scales] = self.offsets();
        for (channel, values) in values.chunks_exact(KEYS).enumerate() {
            let words = &mut block[start + channel * self.channel_words..][..self.channel_words];
            block[scales + channel] = if F::SCALED {
                Int16::encode_to_length(s, &values[..filled], words, VALUE_LENGTH)
            } else {
                F::encode(s, &values[..filled], words)
            };
        }
    }
}
