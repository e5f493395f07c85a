//! Causal grouped-query attention over one layer's keys and values.

mod block;
mod flash;
mod shape;
mod steps;

use crate::buffer::{Aligned, with_scratch};
use crate::dispatch::dispatch;
use crate::transpose::transpose;
use crate::{Context, parallel};
use block::{KEYS, Layout};
pub use shape::AttentionShape;

/// One layer's keys and values, packed for attention.
pub struct KvStore {
    ctx: Context,
    shape: AttentionShape,
    layout: Layout,
    heads: Vec<Head>,
    len: usize,
}

struct Head {
    blocks: Vec<Aligned>,
    /// The last block's values as given, `[channel][key]`. A channel shares one scale, so it is
    /// encoded afresh as the block fills.
    open_values: Vec<f32>,
}

impl KvStore {
    /// An empty store.
    pub fn new(ctx: Context, shape: AttentionShape) -> Self {
        let AttentionShape { query_heads, kv_heads, head_dim, scale, window } = shape;
        assert!(query_heads > 0 && query_heads.is_multiple_of(kv_heads), "uneven head groups");
        assert!(head_dim > 0 && scale > 0.0 && window != Some(0), "empty head, scale or window");
        let head = |_| Head { blocks: Vec::new(), open_values: vec![0.0; head_dim * KEYS] };
        let heads = (0..kv_heads).map(head).collect();
        Self { ctx, shape, layout: Layout::new(ctx, head_dim), heads, len: 0 }
    }

    /// Tokens held.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no token is held.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Forgets every token and keeps the memory.
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Adds tokens. `keys`, after RoPE, and `values` are `[tokens, kv_heads, head_dim]`.
    pub fn append(&mut self, keys: &[f32], values: &[f32]) {
        let (ctx, layout, dim) = (self.ctx, self.layout, self.shape.head_dim);
        let width = self.shape.kv_heads * dim;
        assert!(keys.len() == values.len() && keys.len().is_multiple_of(width), "wrong shape");
        let (start, end) = (self.len, self.len + keys.len() / width);
        parallel::for_each(self.heads.iter_mut().enumerate(), |(index, head)| {
            let mut position = start;
            while position < end {
                if position / KEYS == head.blocks.len() {
                    head.blocks.push(Aligned::zeroed(layout.len()));
                }
                let (block, open) = (&mut head.blocks[position / KEYS], &mut head.open_values);
                let slot = position % KEYS;
                let count = (KEYS - slot).min(end - position);
                let at = (position - start) * width + index * dim;
                dispatch!(ctx, |s, F| {
                    transpose(s, [count, dim], (&values[at..], width), (&mut open[slot..], KEYS));
                    layout.set_values::<_, F>(s, block, open, slot + count);
                    for (slot, key) in (slot..slot + count).zip(keys[at..].chunks(width)) {
                        layout.set_key::<_, F>(s, block, slot, &key[..dim]);
                    }
                });
                position += count;
            }
        });
        self.len = end;
    }

    /// Attends with `queries`, `[tokens, query_heads, head_dim]`, whose first token lies at
    /// `first_position`, into `out` of the same shape. Their own keys must be held already.
    pub fn attend(&self, queries: &[f32], first_position: usize, out: &mut [f32]) {
        let AttentionShape { query_heads, kv_heads, head_dim, .. } = self.shape;
        let (width, group) = (query_heads * head_dim, query_heads / kv_heads);
        assert!(queries.len() == out.len() && out.len().is_multiple_of(width), "wrong shape");
        assert!(first_position + out.len() / width <= self.len, "a query lies past the last key");

        let mut by_head: Vec<Vec<_>> = self.heads.iter().map(|_| Vec::new()).collect();
        let rows = queries.chunks_exact(head_dim).zip(out.chunks_exact_mut(head_dim));
        for (row, (values, out)) in rows.enumerate() {
            let position = first_position + row / query_heads;
            by_head[row % query_heads / group].push(flash::Query { position, values, out });
        }
        // Late queries see the most keys, so they go first.
        let mut tasks = Vec::new();
        for (head, queries) in self.heads.iter().zip(&mut by_head) {
            tasks.extend(queries.chunks_mut(flash::QUERIES).rev().map(|queries| (head, queries)));
        }
        parallel::for_each(tasks.into_iter(), |(head, queries)| {
            let pass = flash::Pass { shape: self.shape, layout: self.layout, blocks: &head.blocks };
            with_scratch(pass.scratch_lengths(), |scratch| {
                dispatch!(self.ctx, |s, F| pass.run::<_, F>(s, queries, scratch));
            });
        });
    }
}
