//! Vector functions that several kernels share.

use std::f32::consts::LOG2_E;

use crate::simd::Simd;

/// Adding 1.5 * 2^23 rounds a small float to an integer and leaves it in the low bits.
pub(crate) const ROUND: f32 = 12_582_912.0;

/// Minimax fits of 2^x on [-0.5, 0.5], highest power first, with relative errors of 1e-7 and 1e-4.
#[allow(clippy::approx_constant)]
const EXP2_EXACT: [f32; 6] =
    [0.001_326_475_6, 0.009_671_523, 0.055_507_34, 0.240_222_42, 0.693_147, 1.0];
pub(crate) const EXP2_ROUGH: [f32; 4] = [0.055_009_326, 0.242_211_96, 0.693_283, 1.0];

/// 2^x for x in [-127, 127], as the polynomial `fit` and the whole power of two to multiply it by.
#[inline(always)]
pub(crate) fn exp2_factors<S: Simd, const N: usize>(s: S, x: S::V, fit: [f32; N]) -> (S::V, S::V) {
    let biased = s.splat(ROUND + 127.0);
    let whole = s.add(x, biased);
    let fraction = s.sub(x, s.sub(whole, biased));
    let mut power = s.splat(fit[0]);
    for &coefficient in &fit[1..] {
        power = s.mul_add(power, fraction, s.splat(coefficient));
    }
    (power, s.low_bits_to_exponent(whole))
}

/// 2^x for x in [-127, 127]. At -127 it is exactly zero.
#[inline(always)]
pub(crate) fn exp2<S: Simd>(s: S, x: S::V) -> S::V {
    let (fraction, whole) = exp2_factors(s, x, EXP2_EXACT);
    s.mul(fraction, whole)
}

/// e^x, zero below e^-88 and capped at e^87. NaN stays NaN.
#[inline(always)]
pub(crate) fn exp<S: Simd>(s: S, x: S::V) -> S::V {
    let x = s.mul(x, s.splat(LOG2_E));
    exp2(s, s.min(s.splat(126.0), s.max(s.splat(-127.0), x)))
}

/// `x * sigmoid(gate)`.
#[inline(always)]
pub(crate) fn times_sigmoid<S: Simd>(s: S, x: S::V, gate: S::V) -> S::V {
    s.div(x, s.add(s.splat(1.0), exp(s, s.sub(s.splat(0.0), gate))))
}

#[inline(always)]
pub(crate) fn silu<S: Simd>(s: S, x: S::V) -> S::V {
    times_sigmoid(s, x, x)
}

/// The dot product of two slices of one length.
#[inline(always)]
pub(crate) fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [s.splat(0.0); 4];
    let (a, b) = (a.chunks_exact(4 * S::LANES), b.chunks_exact(4 * S::LANES));
    for (a, b) in a.remainder().chunks(S::LANES).zip(b.remainder().chunks(S::LANES)) {
        sums[0] = s.mul_add(s.load_or(a, 0.0), s.load_or(b, 0.0), sums[0]);
    }
    for (a, b) in a.zip(b) {
        for (i, sum) in sums.iter_mut().enumerate() {
            *sum = s.mul_add(s.load(&a[i * S::LANES..]), s.load(&b[i * S::LANES..]), *sum);
        }
    }
    s.sum(s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3])))
}

/// Replaces each vector of `x` with `f` of it and of the matching vector of `y`.
#[inline(always)]
pub(crate) fn update<S: Simd>(s: S, x: &mut [f32], y: &[f32], f: impl Fn(S::V, S::V) -> S::V) {
    let whole = x.len() / S::LANES * S::LANES;
    let ((x, x_rest), (y, y_rest)) = (x.split_at_mut(whole), y.split_at(whole));
    for (x, y) in x.chunks_exact_mut(S::LANES).zip(y.chunks_exact(S::LANES)) {
        s.store(x, f(s.load(x), s.load(y)));
    }
    if !x_rest.is_empty() {
        s.store_some(x_rest, f(s.load_or(x_rest, 0.0), s.load_or(y_rest, 0.0)));
    }
}
