//! Exact scores of a few queries against many keys.

use crate::Context;
use crate::buffer::{Aligned, with_scratch};
use crate::dispatch::dispatch;
use crate::format::{Float32, Format};
use crate::simd::Simd;
use crate::tile::{self, ROWS};
use crate::transpose::transpose;

/// One head's keys, packed in `f32` whatever the precision. Works on the calling thread.
pub struct KeyPanels {
    ctx: Context,
    head_dim: usize,
    count: usize,
    /// `[panel][dimension][key]`.
    panels: Aligned,
}

impl KeyPanels {
    /// Packs `count` keys, of which key `i` is `keys[i * stride..][..head_dim]`.
    pub fn new(ctx: Context, keys: &[f32], stride: usize, head_dim: usize, count: usize) -> Self {
        let panels = dispatch!(ctx, |s| pack(s, keys, stride, head_dim, count));
        Self { ctx, head_dim, count, panels }
    }

    /// Writes `scale * q·k` for `queries`, `[rows, head_dim]`, and the first `visible` keys to
    /// `out`, `[rows, visible]`.
    pub fn scores(&self, queries: &[f32], visible: usize, scale: f32, out: &mut [f32]) {
        let rows = queries.len() / self.head_dim;
        assert!(visible <= self.count, "more keys are asked for than are held");
        assert_eq!(
            (queries.len(), out.len()),
            (rows * self.head_dim, rows * visible),
            "wrong shape"
        );
        with_scratch([rows.next_multiple_of(ROWS) * self.head_dim], |[padded]| {
            dispatch!(self.ctx, |s| {
                Float32::encode(s, queries, padded);
                self.multiply(s, padded, visible, scale, out);
            });
        });
    }

    #[inline(always)]
    fn multiply<S: Simd>(
        &self,
        s: S,
        queries: &[f32],
        visible: usize,
        scale: f32,
        out: &mut [f32],
    ) {
        let dim = self.head_dim;
        let panels = self.panels.chunks_exact(dim * S::PANEL);
        for (first, panel) in (0..visible).step_by(S::PANEL).zip(panels) {
            for (queries, out) in
                queries.chunks_exact(ROWS * dim).zip(out.chunks_mut(ROWS * visible))
            {
                let products = tile::multiply::<S, Float32, ROWS>(s, queries, dim, panel);
                for (out, products) in out.chunks_exact_mut(visible).zip(&products) {
                    for (out, product) in
                        out[first..].chunks_mut(S::LANES).zip(&products[..S::VECTORS])
                    {
                        s.store_some(out, s.mul(*product, s.splat(scale)));
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn pack<S: Simd>(s: S, keys: &[f32], stride: usize, head_dim: usize, count: usize) -> Aligned {
    let mut panels = Aligned::zeroed(count.next_multiple_of(S::PANEL) * head_dim);
    for (index, panel) in panels.chunks_exact_mut(S::PANEL * head_dim).enumerate() {
        let first = index * S::PANEL;
        let size = [S::PANEL.min(count - first), head_dim];
        transpose(s, size, (&keys[first * stride..], stride), (panel, S::PANEL));
    }
    panels
}
