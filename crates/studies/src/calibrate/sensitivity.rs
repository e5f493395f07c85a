//! How an error in a cached key or value would move a layer's output, to first order.

use std::ops::Range;

use kvferry_codecs::calibrated::{Rope, Rotation, Rows};
use kvferry_kernels::Context;
use kvferry_model::Projections;
use nalgebra::{DMatrix, DMatrixView};
use rayon::prelude::*;

use super::shape::Shape;
use crate::runner;

/// A key's effect goes with the square of its attention, so only a query's strongest few count.
const STRONGEST_KEYS: usize = 8;

/// For each KV head's keys, before RoPE, and its values: the matrix `W` for which an error `e`
/// costs `eᵀ W e`.
pub(super) struct Sensitivity(pub Vec<[DMatrix<f32>; 2]>);

impl Sensitivity {
    pub fn zero(Shape { kv_heads, head_dim, .. }: Shape) -> Self {
        Self(vec![[(); 2].map(|()| DMatrix::zeros(head_dim, head_dim)); kv_heads])
    }

    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().flatten().zip(other.0.iter().flatten()).for_each(|(sum, it)| *sum += it);
    }

    pub fn scale(&mut self, gains: [f32; 2]) {
        self.0
            .iter_mut()
            .flat_map(|head| head.iter_mut().zip(gains))
            .for_each(|(it, gain)| *it *= gain);
    }

    /// In the order of a group's channels: its heads' keys, and then their values.
    pub fn of_group(&self, heads: Range<usize>) -> Vec<&DMatrix<f32>> {
        (0..2).flat_map(|half| self.0[heads.clone()].iter().map(move |head| &head[half])).collect()
    }
}

/// One attention layer, ready for prompts of one length.
pub(super) struct Attention {
    pub shape: Shape,
    pub layer: runner::Attention,
    pub rope: Rope,
    pub context: Context,
    /// For each query head, `OᵀO` of its part of the output projection.
    outputs: Vec<DMatrix<f32>>,
    pub rotation: Rotation,
    /// Each token's error, as a share of the usual one.
    pub errors: Vec<f32>,
}

impl Attention {
    /// `output` is its last projection.
    pub fn new(
        layer: &runner::Attention,
        rope: Rope,
        output: Vec<f32>,
        context: Context,
        tokens: usize,
    ) -> Self {
        let shape =
            Shape { heads: layer.heads, kv_heads: layer.kv_heads, head_dim: layer.head_dim };
        let (layer, dim, width) = (layer.clone(), shape.head_dim, shape.heads * shape.head_dim);
        let output = DMatrix::from_vec(width, output.len() / width, output);
        let square = |head| output.rows(head * dim, dim) * output.rows(head * dim, dim).transpose();
        let outputs = (0..shape.heads).map(square).collect();
        let rotation = Rotation::new(&rope, 0..tokens as u32);
        Self {
            shape,
            layer,
            rope,
            context,
            outputs,
            rotation,
            errors: shape.block(tokens, 1.0).steps(),
        }
    }

    pub fn without_rope(&self, rows: &Rows) -> Rows {
        let mut plain = rows.clone();
        self.rotation.remove(
            self.context,
            &mut plain.keys,
            self.shape.kv_heads,
            self.shape.head_dim,
        );
        plain
    }

    /// Summed over the tokens that follow the prompt.
    pub fn sensitivity(&self, prompt: &Rows, following: &Projections) -> Sensitivity {
        let Shape { heads, kv_heads, head_dim } = self.shape;
        let columns = |parts: &[&[f32]], head: usize, of: usize| {
            let rows = parts.iter().flat_map(|part| part.chunks(head_dim).skip(head).step_by(of));
            let values = Vec::from_iter(rows).concat();
            DMatrix::from_vec(head_dim, values.len() / head_dim, values)
        };
        let of_head = |head: usize| {
            let own = head / (heads / kv_heads);
            let keys = columns(&[&prompt.keys, &following.keys], own, kv_heads);
            let values = columns(&[&prompt.values, &following.values], own, kv_heads);
            let queries = columns(&[&following.queries], head, heads) * self.layer.scale as f32;
            (own, self.of_query_head(&queries, &keys, &values, &self.outputs[head]))
        };
        let mut sum = Sensitivity::zero(self.shape);
        for (own, [keys, values]) in (0..heads).into_par_iter().map(of_head).collect::<Vec<_>>() {
            sum.0[own][0] += keys;
            sum.0[own][1] += values;
        }
        sum
    }

    /// An error `e` in a value with attention `p` adds `p e` to the head's result. In its key it
    /// adds `p (q · e)` times the way from that result to the value.
    fn of_query_head(
        &self,
        queries: &DMatrix<f32>,
        keys: &DMatrix<f32>,
        values: &DMatrix<f32>,
        output: &DMatrix<f32>,
    ) -> [DMatrix<f32>; 2] {
        let (mass, dim) = (self.softmax(keys.transpose() * queries), queries.nrows());
        let (results, mut squares) = (values * &mass, 0.0);
        let (mut strong, mut reaches) = (Vec::new(), Vec::new());
        for (query, column) in mass.column_iter().enumerate() {
            reaches.clear();
            reaches
                .extend(column.iter().zip(&self.errors).map(|(mass, error)| mass * error).zip(0..));
            squares += reaches.iter().map(|it| it.0 * it.0).sum::<f32>();
            let (first, ..) =
                reaches.select_nth_unstable_by(STRONGEST_KEYS, |a, b| b.0.total_cmp(&a.0));
            strong.extend(first.iter().map(|&(reach, key)| (query, key, reach)));
        }
        let ways = DMatrix::from_fn(dim, strong.len(), |at, it| {
            values[(at, strong[it].1)] - results[(at, strong[it].0)]
        });
        let lengths = (output * &ways).component_mul(&ways).row_sum();
        let pushes = strong.iter().zip(&lengths).flat_map(|(&(query, _, reach), length)| {
            let own = &queries.as_slice()[query * dim..][..dim];
            own.iter().map(move |channel| channel * reach * length.max(0.0).sqrt())
        });
        let mut pushes = Vec::from_iter(pushes);
        let positions = strong.iter().map(|it| it.1 as u32);
        Rotation::new(&self.rope, positions).remove(self.context, &mut pushes, 1, dim);
        let pushes = DMatrixView::from_slice(&pushes, dim, strong.len());
        [pushes * pushes.transpose(), output * squares]
    }

    /// Each column is one query's scores.
    fn softmax(&self, mut scores: DMatrix<f32>) -> DMatrix<f32> {
        self.layer.cap(scores.as_mut_slice());
        let keys = scores.nrows();
        for (end, column) in (self.errors.len() + 1..).zip(scores.as_mut_slice().chunks_mut(keys)) {
            let start = self.layer.window.map_or(0, |window| end.saturating_sub(window));
            column[..start].fill(0.0);
            column[end..].fill(0.0);
            let seen = &mut column[start..end];
            let largest = seen.iter().copied().fold(f32::MIN, f32::max);
            let share = self.context.exp_shifted(seen, largest).recip() as f32;
            // What is too small to matter would make denormal products, which are slow.
            seen.iter_mut().for_each(|it| *it = if *it < 1e-7 { 0.0 } else { *it * share });
        }
        scores
    }
}
