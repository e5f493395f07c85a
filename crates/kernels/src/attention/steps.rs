//! The steps that one block of keys takes: scores, mask, softmax weights, weighted values.

use super::block::{Block, KEYS, WEIGHT_ONE};
use crate::format::Format;
use crate::math::{EXP2_ROUGH, ROUND, exp2, exp2_factors};
use crate::simd::{MAX_VECTORS, Simd};
use crate::tile::{self, ROWS};

/// Below any real score, yet finite, so that differences of scores are never NaN.
pub(super) const NO_SCORE: f32 = -1e28;
/// The score of a hidden key, which gets no weight even in a block where all are hidden.
const HIDDEN: f32 = 2.0 * NO_SCORE;
/// Weights stop falling at 2^-50: far below rounding, and far above the slow subnormal numbers.
const LOWEST_EXPONENT: f32 = -50.0;
/// A word of two `i16` ones.
const ONES: f32 = f32::from_bits(0x0001_0001);

/// One value for each query of a panel.
pub(super) type PerQuery<S> = [<S as Simd>::V; MAX_VECTORS];

/// Fills `scores`, `[key][query]`, short of the queries' scales, and returns their maxima.
#[inline(always)]
pub(super) fn score<S: Simd, F: Format>(
    s: S,
    block: Block<'_>,
    queries: &[f32],
    scores: &mut [f32],
) -> PerQuery<S> {
    let words = queries.len() / S::PANEL;
    let mut max = [s.splat(NO_SCORE); MAX_VECTORS];
    for (index, scores) in scores.chunks_exact_mut(ROWS * S::PANEL).enumerate() {
        let scales = &block.key_scales[index * ROWS..][..ROWS];
        let products =
            tile::multiply::<S, F, ROWS>(s, &block.keys[index * ROWS * words..], words, queries);
        for row in 0..ROWS {
            for v in 0..S::VECTORS {
                let mut score = F::to_float(s, products[row][v]);
                if F::SCALED {
                    score = s.mul(score, s.splat(scales[row]));
                }
                max[v] = s.max(max[v], score);
                s.store(&mut scores[row * S::PANEL + v * S::LANES..], score);
            }
        }
    }
    max
}

/// Hides each query's scores outside keys `starts..ends`, and returns the maxima of the rest.
#[inline(always)]
pub(super) fn hide<S: Simd>(s: S, starts: &[f32], ends: &[f32], scores: &mut [f32]) -> PerQuery<S> {
    let mut max = [s.splat(NO_SCORE); MAX_VECTORS];
    let mut key = s.splat(0.5);
    for scores in scores.chunks_exact_mut(S::PANEL) {
        for v in 0..S::VECTORS {
            let at = v * S::LANES;
            let margin = s.min(s.sub(key, s.load(&starts[at..])), s.sub(s.load(&ends[at..]), key));
            let score = s.select(margin, s.load(&scores[at..]), s.splat(HIDDEN));
            max[v] = s.max(max[v], score);
            s.store(&mut scores[at..], score);
        }
        key = s.add(key, s.splat(1.0));
    }
    max
}

/// The softmax weight of `score` relative to that of `max`.
#[inline(always)]
pub(super) fn weight<S: Simd>(s: S, score: S::V, max: S::V, scale: S::V) -> S::V {
    exp2(s, s.max(s.splat(LOWEST_EXPONENT), s.mul(s.sub(score, max), scale)))
}

/// `WEIGHT_ONE * 2^(score * scale + shift)`, as an integer in the low half of each word.
#[inline(always)]
fn integer_weight<S: Simd>(s: S, score: S::V, scale: S::V, shift: S::V) -> S::V {
    let exponent = s.max(s.splat(LOWEST_EXPONENT), s.mul_add(score, scale, shift));
    let (fraction, whole) = exp2_factors(s, exponent, EXP2_ROUGH.map(|c| c * WEIGHT_ONE));
    s.mul_add(fraction, whole, s.splat(ROUND))
}

/// Turns scores into encoded weights, `[word][query]`, in place, and returns their sums.
#[inline(always)]
pub(super) fn exponentiate<S: Simd, F: Format>(
    s: S,
    max: PerQuery<S>,
    scales: &[f32],
    scores: &mut [f32],
) -> PerQuery<S> {
    let [mut total, mut scale, mut shift] = [[s.splat(0.0); MAX_VECTORS]; 3];
    for v in 0..S::VECTORS {
        scale[v] = s.load(&scales[v * S::LANES..]);
        shift[v] = s.sub(s.splat(0.0), s.mul(max[v], scale[v]));
    }
    let step = F::PER_WORD * S::PANEL;
    for word in 0..scores.len() / step {
        for v in 0..S::VECTORS {
            let from = &scores[word * step..][..step][v * S::LANES..];
            let encoded;
            if F::SCALED {
                let low = integer_weight(s, s.load(from), scale[v], shift[v]);
                let high = integer_weight(s, s.load(&from[S::PANEL..]), scale[v], shift[v]);
                encoded = s.join_halves(low, high);
                total[v] = s.dot_pairs(encoded, s.splat(ONES), total[v]);
            } else {
                encoded = weight(s, s.load(from), max[v], scale[v]);
                total[v] = s.add(total[v], encoded);
            }
            s.store(&mut scores[word * S::PANEL..][..S::PANEL][v * S::LANES..], encoded);
        }
    }
    for v in 0..S::VECTORS {
        total[v] = F::to_float(s, total[v]);
    }
    total
}

/// Sets `R` channels of `outputs` to `old * outputs + new * (values × weights)`. Returns `R`.
#[inline(always)]
pub(super) fn mix<S: Simd, F: Format, const R: usize>(
    s: S,
    block: Block<'_>,
    channel: usize,
    weights: &[f32],
    [old, new]: [&PerQuery<S>; 2],
    outputs: &mut [f32],
) -> usize {
    let stride = KEYS / F::PER_WORD;
    let scales = &block.value_scales[channel..][..R];
    let outputs = &mut outputs[channel * S::PANEL..][..R * S::PANEL];
    let products = tile::multiply::<S, F, R>(s, &block.values[channel * stride..], stride, weights);
    for row in 0..R {
        for v in 0..S::VECTORS {
            let out = &mut outputs[row * S::PANEL + v * S::LANES..];
            let mut value = F::to_float(s, products[row][v]);
            if F::SCALED {
                value = s.mul(value, s.splat(scales[row]));
            }
            s.store(out, s.mul_add(value, new[v], s.mul(s.load(out), old[v])));
        }
    }
    R
}
