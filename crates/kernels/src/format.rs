//! The two operand formats of matrix products: one `f32` to a 32-bit word, or two `i16`.
//!
//! A run of values becomes `i16` by scaling it to a Euclidean length just under 2^15. By
//! Cauchy-Schwarz the dot product of two such runs fits an `i32` whatever outliers they hold, so
//! the inner loop needs no overflow check and no conversion.

use crate::math::{ROUND, dot};
use crate::simd::Simd;

/// The Euclidean length of an encoded run, leaving room for rounding.
const LENGTH: f32 = 32_700.0;
/// Runs shorter than this keep fewer bits, because their squares underflow.
const SHORTEST: f32 = 1e-17;

pub(crate) trait Format {
    /// Values in a word.
    const PER_WORD: usize;
    /// Whether encoded runs carry a scale.
    const SCALED: bool = Self::PER_WORD > 1;

    /// Adds the product of the words `a` and `b` to `sum`. Zero bits are the empty sum.
    fn accumulate<S: Simd>(s: S, a: S::V, b: S::V, sum: S::V) -> S::V;

    /// Turns the result of `accumulate` into floats.
    fn to_float<S: Simd>(s: S, sum: S::V) -> S::V;

    /// Fills `words` with `values`, then zeros. Returns the positive factor that restores them.
    fn encode<S: Simd>(s: S, values: &[f32], words: &mut [f32]) -> f32;
}

pub(crate) struct Float32;

impl Format for Float32 {
    const PER_WORD: usize = 1;

    #[inline(always)]
    fn accumulate<S: Simd>(s: S, a: S::V, b: S::V, sum: S::V) -> S::V {
        s.mul_add(a, b, sum)
    }

    #[inline(always)]
    fn to_float<S: Simd>(_: S, sum: S::V) -> S::V {
        sum
    }

    #[inline(always)]
    fn encode<S: Simd>(_: S, values: &[f32], words: &mut [f32]) -> f32 {
        let (used, padding) = words.split_at_mut(values.len());
        used.copy_from_slice(values);
        padding.fill(0.0);
        1.0
    }
}

pub(crate) struct Int16;

impl Int16 {
    /// Like [`Format::encode`], to a Euclidean length of the caller's choice.
    #[inline(always)]
    pub(crate) fn encode_to_length<S: Simd>(
        s: S,
        values: &[f32],
        words: &mut [f32],
        length: f32,
    ) -> f32 {
        let scale = (dot(s, values, values).sqrt() + SHORTEST) / length;
        let inverse = scale.recip();
        let (used, padding) =
            bytemuck::cast_slice_mut::<f32, i16>(words).split_at_mut(values.len());
        for (half, value) in used.iter_mut().zip(values) {
            *half = (value * inverse + ROUND).to_bits() as i16;
        }
        padding.fill(0);
        scale
    }
}

impl Format for Int16 {
    const PER_WORD: usize = 2;

    #[inline(always)]
    fn accumulate<S: Simd>(s: S, a: S::V, b: S::V, sum: S::V) -> S::V {
        s.dot_pairs(a, b, sum)
    }

    #[inline(always)]
    fn to_float<S: Simd>(s: S, sum: S::V) -> S::V {
        s.int_to_float(sum)
    }

    #[inline(always)]
    fn encode<S: Simd>(s: S, values: &[f32], words: &mut [f32]) -> f32 {
        Self::encode_to_length(s, values, words, LENGTH)
    }
}
