//! Norms, gates, RoPE and exponentials.

use crate::Context;
use crate::dispatch::dispatch;
use crate::math::{dot, exp, silu, times_sigmoid, update};
use crate::parallel::{self, light_rows};
use crate::simd::Simd;

impl Context {
    /// RMSNorm of each row of `x` into `out`. Rows are as long as `weight`.
    pub fn rms_norm(self, x: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
        assert!(x.len() == out.len() && x.len().is_multiple_of(weight.len()), "wrong shape");
        let step = light_rows(weight.len()) * weight.len();
        parallel::for_each(out.chunks_mut(step).zip(x.chunks(step)), |(out, x)| {
            out.copy_from_slice(x);
            dispatch!(self, |s| normalise(s, out, weight, epsilon));
        });
    }

    /// [`Self::rms_norm`] in place.
    pub fn rms_norm_in_place(self, x: &mut [f32], weight: &[f32], epsilon: f32) {
        assert!(x.len().is_multiple_of(weight.len()), "wrong shape");
        parallel::for_each(x.chunks_mut(light_rows(weight.len()) * weight.len()), |x| {
            dispatch!(self, |s| normalise(s, x, weight, epsilon));
        });
    }

    /// `x *= silu(gate)`.
    pub fn silu_gate(self, x: &mut [f32], gate: &[f32]) {
        for_each_pair(x, gate, |x, gate| {
            dispatch!(self, |s| update(
                s,
                x,
                gate,
                #[inline(always)]
                |x, gate| s.mul(x, silu(s, gate))
            ));
        });
    }

    /// `x *= sigmoid(gate)`.
    pub fn sigmoid_gate(self, x: &mut [f32], gate: &[f32]) {
        for_each_pair(x, gate, |x, gate| {
            dispatch!(self, |s| update(
                s,
                x,
                gate,
                #[inline(always)]
                |x, gate| times_sigmoid(s, x, gate)
            ));
        });
    }

    /// Rotates `x`, `[tokens, heads, head_dim]`, by `cos` and `sin`, each `[tokens, pairs]`.
    /// Value `i` of a head pairs with value `i + pairs`; those past `2 * pairs` stay as they are.
    pub fn rope(self, x: &mut [f32], heads: usize, head_dim: usize, cos: &[f32], sin: &[f32]) {
        if cos.is_empty() {
            return;
        }
        let width = heads * head_dim;
        let pairs = cos.len() / (x.len() / width);
        assert!(x.len() * pairs == cos.len() * width && sin.len() == cos.len(), "wrong shape");
        let rows = light_rows(width);
        let angles = cos.chunks(rows * pairs).zip(sin.chunks(rows * pairs));
        parallel::for_each(x.chunks_mut(rows * width).zip(angles), |(x, (cos, sin))| {
            let angles = cos.chunks_exact(pairs).zip(sin.chunks_exact(pairs));
            dispatch!(self, |s| {
                for (token, (cos, sin)) in x.chunks_exact_mut(width).zip(angles) {
                    for head in token.chunks_exact_mut(head_dim) {
                        rotate(s, head, cos, sin);
                    }
                }
            });
        });
    }

    /// Sets `x` to `exp(x - shift)` and returns its sum. On this thread.
    pub fn exp_shifted(self, x: &mut [f32], shift: f32) -> f64 {
        dispatch!(self, |s| exp_shifted(s, x, shift))
    }
}

fn for_each_pair(x: &mut [f32], y: &[f32], work: impl Fn(&mut [f32], &[f32]) + Sync) {
    assert_eq!(x.len(), y.len(), "wrong shape");
    let step = light_rows(1);
    parallel::for_each(x.chunks_mut(step).zip(y.chunks(step)), |(x, y)| work(x, y));
}

#[inline(always)]
fn normalise<S: Simd>(s: S, rows: &mut [f32], weight: &[f32], epsilon: f32) {
    for row in rows.chunks_exact_mut(weight.len()) {
        let scale = s.splat((dot(s, row, row) / row.len() as f32 + epsilon).sqrt().recip());
        update(
            s,
            row,
            weight,
            #[inline(always)]
            |x, weight| s.mul(s.mul(x, scale), weight),
        );
    }
}

#[inline(always)]
fn rotate<S: Simd>(s: S, head: &mut [f32], cos: &[f32], sin: &[f32]) {
    let (first, second) = head[..2 * cos.len()].split_at_mut(cos.len());
    for at in (0..cos.len()).step_by(S::LANES) {
        let (a, b) = (s.load_or(&first[at..], 0.0), s.load_or(&second[at..], 0.0));
        let (cos, sin) = (s.load_or(&cos[at..], 0.0), s.load_or(&sin[at..], 0.0));
        s.store_some(&mut first[at..], s.sub(s.mul(a, cos), s.mul(b, sin)));
        s.store_some(&mut second[at..], s.add(s.mul(b, cos), s.mul(a, sin)));
    }
}

#[inline(always)]
fn exp_shifted<S: Simd>(s: S, x: &mut [f32], shift: f32) -> f64 {
    let mut total = 0.0;
    // Short runs are summed in f32 and their sums in f64, so the error does not grow with length.
    for run in x.chunks_mut(16 * S::LANES) {
        let mut sum = s.splat(0.0);
        for x in run.chunks_mut(S::LANES) {
            let value = exp(s, s.sub(s.load_or(x, f32::NEG_INFINITY), s.splat(shift)));
            s.store_some(x, value);
            sum = s.add(sum, value);
        }
        total += f64::from(s.sum(sum));
    }
    total
}
