//! How alike rows are. On this thread.

use crate::{Context, dispatch::dispatch, math::dot};

impl Context {
    /// The first of the candidates that differs from `bits` in the fewest places.
    pub fn nearest_bits(self, bits: [u64; 4], candidates: &[[u64; 4]]) -> Option<usize> {
        assert!(candidates.len() <= 1 << 16, "too many candidates");
        dispatch!(self, |_s| {
            // With the index in the low half, the search is a plain minimum.
            let mut least = u32::MAX;
            for (index, other) in candidates.iter().enumerate() {
                let mut distance = 0;
                for word in 0..4 {
                    distance += (bits[word] ^ other[word]).count_ones();
                }
                least = least.min(distance << 16 | index as u32);
            }
            (!candidates.is_empty()).then_some(usize::from(least as u16))
        })
    }

    /// The factor that brings `from` closest to `to`; NaN if `from` is all zeros.
    pub fn least_squares_factor(self, from: &[f32], to: &[f32]) -> f32 {
        dispatch!(self, |s| dot(s, from, to) / dot(s, from, from))
    }
}
