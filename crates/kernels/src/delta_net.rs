//! The gated delta rule of Qwen3.5's linear-attention layers, always in `f32`.
//!
//! Columns of a head's state do not interact. So a narrow band of them, which fits the L1 cache,
//! runs through many tokens before the next band starts.

use crate::buffer::{Aligned, with_scratch};
use crate::dispatch::dispatch;
use crate::math::dot;
use crate::simd::{MAX_LANES, Simd};
use crate::{Context, parallel};

/// Vectors across a band.
const VECTORS: usize = 2;
/// Tokens whose queries and keys are normalised at once.
const RUN: usize = 64;
/// Added to a squared length before normalising, as `transformers` does.
const EPSILON: f32 = 1e-6;

/// One delta-net layer's geometry.
#[derive(Clone, Copy, Debug)]
pub struct DeltaShape {
    /// Heads of queries, and of keys.
    pub key_heads: usize,
    /// Value head `h` reads key head `h / (value_heads / key_heads)`.
    pub value_heads: usize,
    /// Values in a head of a query or key.
    pub key_dim: usize,
    /// Values in a value head.
    pub value_dim: usize,
}

impl DeltaShape {
    /// Values in one token's `q | k | v`.
    #[inline(always)]
    fn width(self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }

    fn head_state_len(self) -> usize {
        self.key_dim * self.value_dim.next_multiple_of(VECTORS * MAX_LANES)
    }
}

/// The recurrent state of one layer, which starts at zero.
pub struct DeltaNet {
    ctx: Context,
    shape: DeltaShape,
    /// `[value head][band][key dimension][column]`.
    state: Aligned,
}

/// One value head's view of a chunk.
struct HeadInput<'a> {
    shape: DeltaShape,
    head: usize,
    qkv: &'a [f32],
    decay: &'a [f32],
    beta: &'a [f32],
}

impl DeltaNet {
    /// A layer that has seen no token.
    pub fn new(ctx: Context, shape: DeltaShape) -> Self {
        assert!(shape.value_heads.is_multiple_of(shape.key_heads), "uneven head groups");
        Self { ctx, shape, state: Aligned::zeroed(shape.value_heads * shape.head_state_len()) }
    }

    /// The state as `[value_heads, key_dim, value_dim]`, the same on every CPU.
    pub fn state(&self) -> Vec<f32> {
        self.offsets().map(|at| self.state[at]).collect()
    }

    /// Restores a [`Self::state`].
    pub fn set_state(&mut self, state: &[f32]) {
        assert_eq!(state.len(), self.offsets().len(), "wrong shape");
        for (at, value) in self.offsets().zip(state) {
            self.state[at] = *value;
        }
    }

    /// Where each cell of [`Self::state`] is kept.
    fn offsets(&self) -> impl ExactSizeIterator<Item = usize> + use<> {
        fn band_columns<S: Simd>(_: S) -> usize {
            VECTORS * S::LANES
        }
        let columns = dispatch!(self.ctx, |s| band_columns(s));
        let DeltaShape { value_heads, key_dim, value_dim, .. } = self.shape;
        let head_len = self.shape.head_state_len();
        (0..value_heads * key_dim * value_dim).map(move |cell| {
            let (head, row, column) =
                (cell / (key_dim * value_dim), cell / value_dim % key_dim, cell % value_dim);
            head * head_len + (column / columns * key_dim + row) * columns + column % columns
        })
    }

    /// Continues the sequence. `qkv` is `[tokens, q | k | v]`; `decay`, the factor on the state,
    /// and `beta` are `[tokens, value_heads]`; `out` is `[tokens, value_heads, value_dim]`.
    ///
    /// Queries and keys are normalised here, and queries divided by the root of `key_dim`.
    pub fn forward(&mut self, qkv: &[f32], decay: &[f32], beta: &[f32], out: &mut [f32]) {
        let (ctx, shape) = (self.ctx, self.shape);
        let tokens = qkv.len() / shape.width();
        let gates = tokens * shape.value_heads;
        assert_eq!(
            [qkv.len(), decay.len(), beta.len(), out.len()],
            [tokens * shape.width(), gates, gates, gates * shape.value_dim],
            "wrong shape"
        );
        let outs =
            parallel::column_bands(out, shape.value_heads * shape.value_dim, shape.value_dim);
        let heads = self.state.chunks_exact_mut(shape.head_state_len()).zip(outs).enumerate();
        parallel::for_each(heads, |(head, (state, mut out))| {
            let input = HeadInput { shape, head, qkv, decay, beta };
            with_scratch([RUN * 2 * shape.key_dim, RUN], |[pairs, overlaps]| {
                for (run, out) in out.chunks_mut(RUN).enumerate() {
                    dispatch!(ctx, |s| {
                        input.normalise(s, run * RUN, pairs, &mut overlaps[..out.len()]);
                        input.advance(s, run * RUN, pairs, overlaps, state, out);
                    });
                }
            });
        });
    }
}

impl HeadInput<'_> {
    /// For each token from `first`, writes its normalised query and key, and their dot product.
    #[inline(always)]
    fn normalise<S: Simd>(&self, s: S, first: usize, pairs: &mut [f32], overlaps: &mut [f32]) {
        let DeltaShape { key_heads, value_heads, key_dim, .. } = self.shape;
        let key_head = self.head / (value_heads / key_heads);
        for (i, (pair, overlap)) in pairs.chunks_exact_mut(2 * key_dim).zip(overlaps).enumerate() {
            let token = &self.qkv[(first + i) * self.shape.width()..];
            let (query, key) = pair.split_at_mut(key_dim);
            let parts =
                [(&mut *query, key_head, key_dim as f32), (&mut *key, key_heads + key_head, 1.0)];
            for (unit, head, divisor) in parts {
                let raw = &token[head * key_dim..][..key_dim];
                let scale = ((dot(s, raw, raw) + EPSILON) * divisor).sqrt().recip();
                for (unit, raw) in unit.iter_mut().zip(raw) {
                    *unit = raw * scale;
                }
            }
            *overlap = dot(s, query, key);
        }
    }

    #[inline(always)]
    fn advance<S: Simd>(
        &self,
        s: S,
        first: usize,
        pairs: &[f32],
        overlaps: &[f32],
        state: &mut [f32],
        out: &mut [&mut [f32]],
    ) {
        let DeltaShape { key_heads, value_heads, key_dim, value_dim } = self.shape;
        let columns = VECTORS * S::LANES;
        let values_at = 2 * key_heads * key_dim + self.head * value_dim;
        let bands = state.chunks_exact_mut(key_dim * columns);
        for (column, band) in (0..value_dim).step_by(columns).zip(bands) {
            for (i, (out, pair)) in out.iter_mut().zip(pairs.chunks_exact(2 * key_dim)).enumerate()
            {
                let (query, key) = pair.split_at(key_dim);
                let values = &self.qkv[(first + i) * self.shape.width() + values_at..][..value_dim];
                let gate = (first + i) * value_heads + self.head;
                let (decay, beta) = (s.splat(self.decay[gate]), s.splat(self.beta[gate]));

                // Both reads use the old state; the update's share of the output is added below.
                let (mut recalled, mut read) = ([s.splat(0.0); VECTORS], [s.splat(0.0); VECTORS]);
                for (row, (query, key)) in band.chunks_exact(columns).zip(query.iter().zip(key)) {
                    for v in 0..VECTORS {
                        let cell = s.load(&row[v * S::LANES..]);
                        recalled[v] = s.mul_add(cell, s.splat(*key), recalled[v]);
                        read[v] = s.mul_add(cell, s.splat(*query), read[v]);
                    }
                }
                let mut delta = recalled;
                for v in 0..VECTORS {
                    let at = value_dim.min(column + v * S::LANES);
                    delta[v] = s
                        .mul(s.sub(s.load_or(&values[at..], 0.0), s.mul(recalled[v], decay)), beta);
                    let result = s.mul_add(delta[v], s.splat(overlaps[i]), s.mul(read[v], decay));
                    s.store_some(&mut out[at..], result);
                }
                for (row, key) in band.chunks_exact_mut(columns).zip(key) {
                    for v in 0..VECTORS {
                        let cell = &mut row[v * S::LANES..];
                        s.store(
                            cell,
                            s.mul_add(s.splat(*key), delta[v], s.mul(s.load(cell), decay)),
                        );
                    }
                }
            }
        }
    }
}
