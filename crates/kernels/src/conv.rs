//! The causal depthwise convolution in front of a delta net.

use crate::Context;
use crate::dispatch::dispatch;
use crate::math::silu;
use crate::parallel::{self, light_rows};
use crate::simd::Simd;

/// A convolution of each channel over time, then SiLU. It remembers the tokens it has seen.
pub struct CausalConv {
    ctx: Context,
    channels: usize,
    /// `[tap][channel]`, oldest token first.
    taps: Vec<f32>,
    /// The last `width - 1` tokens.
    history: Vec<f32>,
}

impl CausalConv {
    /// `weight` is `[channels, width]`. The tokens before the first count as zero.
    pub fn new(ctx: Context, weight: &[f32], width: usize) -> Self {
        assert!(!weight.is_empty() && weight.len().is_multiple_of(width), "wrong shape");
        let channels = weight.len() / width;
        let taps = (0..weight.len()).map(|i| weight[i % channels * width + i / channels]).collect();
        Self { ctx, channels, taps, history: vec![0.0; (width - 1) * channels] }
    }

    /// The last tokens seen, `[width - 1, channels]`, oldest first.
    pub fn history(&self) -> &[f32] {
        &self.history
    }

    /// Restores a [`Self::history`].
    pub fn set_history(&mut self, history: &[f32]) {
        self.history.copy_from_slice(history);
    }

    /// Continues the sequence with `x` into `out`, both `[tokens, channels]`.
    pub fn forward(&mut self, x: &[f32], out: &mut [f32]) {
        let channels = self.channels;
        assert!(x.len() == out.len() && x.len().is_multiple_of(channels), "wrong shape");
        let tokens: Vec<_> =
            self.history.chunks_exact(channels).chain(x.chunks_exact(channels)).collect();
        let rows = light_rows(channels) * 4;
        parallel::for_each(out.chunks_mut(rows * channels).enumerate(), |(task, out)| {
            for (row, out) in out.chunks_exact_mut(channels).enumerate() {
                dispatch!(self.ctx, |s| convolve(s, &tokens[task * rows + row..], &self.taps, out));
            }
        });
        self.history = tokens[x.len() / channels..].concat();
    }
}

#[inline(always)]
fn convolve<S: Simd>(s: S, tokens: &[&[f32]], taps: &[f32], out: &mut [f32]) {
    let channels = out.len();
    let tokens = &tokens[..taps.len() / channels];
    for at in (0..channels).step_by(S::LANES) {
        let mut sum = s.splat(0.0);
        for (tap, token) in tokens.iter().enumerate() {
            let tap = s.load_or(&taps[tap * channels + at..], 0.0);
            sum = s.mul_add(s.load_or(&token[at..], 0.0), tap, sum);
        }
        s.store_some(&mut out[at..], silu(s, sum));
    }
}
