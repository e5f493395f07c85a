//! Tiled attention with an online softmax.
//!
//! Each query owns one vector lane, so scores are `[key][query]` and outputs `[channel][query]`.
//! Maxima and sums over keys then need no shuffle, and the weights come out already packed as the
//! panel of the second product. The queries of a task share one KV head, across tokens and heads.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::AttentionShape;
use super::block::{KEYS, Layout};
use super::steps::{NO_SCORE, exponentiate, hide, mix, score, weight};
use crate::buffer::{Aligned, prefetch_all};
use crate::format::Format;
use crate::math::update;
use crate::simd::{MAX_LANES, MAX_VECTORS, Simd};
use crate::tile::ROWS;
use crate::transpose::transpose;

/// Queries in a task. Each block of keys is fetched once for all of them.
pub(super) const QUERIES: usize = 128;
const MAX_PANEL: usize = MAX_LANES * MAX_VECTORS;

/// One head of one token.
pub(super) struct Query<'a> {
    pub(super) position: usize,
    pub(super) values: &'a [f32],
    pub(super) out: &'a mut [f32],
}

/// A pass over one KV head.
pub(super) struct Pass<'a> {
    pub(super) shape: AttentionShape,
    pub(super) layout: Layout,
    pub(super) blocks: &'a [Aligned],
}

/// The running state of `Simd::PANEL` queries.
struct Panel<'a> {
    /// `[word][query]`.
    queries: &'a mut [f32],
    /// Turns a difference of scores into a power of two.
    scale: &'a mut [f32],
    /// The largest score so far, which `total` and `outputs` are relative to.
    max: &'a mut [f32],
    total: &'a mut [f32],
    /// `[channel][query]`, not yet divided by `total`.
    outputs: &'a mut [f32],
}

impl Pass<'_> {
    /// Words of state for each query.
    #[inline(always)]
    fn state_words(&self) -> usize {
        self.layout.key_words + 3 + self.layout.channels
    }

    pub(super) fn scratch_lengths(&self) -> [usize; 2] {
        // The scores' room also stages a panel's queries and outputs on their way through a transpose.
        [QUERIES * self.state_words(), KEYS.max(self.layout.channels) * MAX_PANEL]
    }

    #[inline(always)]
    fn panel<'a, S: Simd>(&self, states: &'a mut [f32], index: usize) -> Panel<'a> {
        let len = self.state_words() * S::PANEL;
        let state = &mut states[index * len..][..len];
        let (queries, rest) = state.split_at_mut(self.layout.key_words * S::PANEL);
        let (scale, rest) = rest.split_at_mut(S::PANEL);
        let (max, rest) = rest.split_at_mut(S::PANEL);
        let (total, outputs) = rest.split_at_mut(S::PANEL);
        Panel { queries, scale, max, total, outputs }
    }

    /// The keys that a query at `position` sees.
    #[inline(always)]
    fn visible(&self, position: usize) -> Range<usize> {
        (position + 1).saturating_sub(self.shape.window.unwrap_or(usize::MAX))..position + 1
    }

    /// The keys that any of `queries` sees.
    #[inline(always)]
    fn visible_to_any(&self, queries: &[Query<'_>]) -> Range<usize> {
        self.visible(queries[0].position).start..queries[queries.len() - 1].position + 1
    }

    /// Attends with up to `QUERIES` queries, in order of position.
    #[inline(always)]
    pub(super) fn run<S: Simd, F: Format>(
        &self,
        s: S,
        queries: &mut [Query<'_>],
        [states, scores]: [&mut [f32]; 2],
    ) {
        let (words, dim) = (self.layout.key_words, self.shape.head_dim);
        for query in &*queries {
            prefetch_all(s, query.values);
        }
        let panels = queries.len().div_ceil(S::PANEL);
        states[..panels * S::PANEL * self.state_words()].fill(0.0);
        for (index, queries) in queries.chunks(S::PANEL).enumerate() {
            let panel = self.panel::<S>(states, index);
            panel.max.fill(NO_SCORE);
            for (lane, query) in queries.iter().enumerate() {
                let encoded = &mut scores[lane * words..][..words];
                panel.scale[lane] = F::encode(s, query.values, encoded) * self.shape.scale * LOG2_E;
            }
            transpose(s, [queries.len(), words], (scores, words), (panel.queries, S::PANEL));
        }

        for query in &*queries {
            prefetch_all(s, query.out);
        }
        let keys = self.visible_to_any(queries);
        for block in keys.start / KEYS..keys.end.div_ceil(KEYS) {
            for (index, queries) in queries.chunks(S::PANEL).enumerate() {
                let mut panel = self.panel::<S>(states, index);
                s.enter(
                    #[inline(always)]
                    || self.absorb::<S, F>(s, block, queries, &mut panel, scores),
                );
            }
        }

        for (index, queries) in queries.chunks_mut(S::PANEL).enumerate() {
            let panel = self.panel::<S>(states, index);
            transpose(s, [dim, queries.len()], (panel.outputs, S::PANEL), (scores, dim));
            for (lane, query) in queries.iter_mut().enumerate() {
                let inverse = s.splat(panel.total[lane].recip());
                update(
                    s,
                    query.out,
                    &scores[lane * dim..],
                    #[inline(always)]
                    |_, sum| s.mul(sum, inverse),
                );
            }
        }
    }

    /// Adds block number `index` to a panel's running softmax.
    #[inline(always)]
    fn absorb<S: Simd, F: Format>(
        &self,
        s: S,
        index: usize,
        queries: &[Query<'_>],
        panel: &mut Panel<'_>,
        scores: &mut [f32],
    ) {
        let (first, any) = (index * KEYS, self.visible_to_any(queries));
        if any.end <= first || any.start >= first + KEYS {
            return;
        }
        let count = (any.end - first).next_multiple_of(ROWS).min(KEYS);
        let scores = &mut scores[..count * S::PANEL];
        let block = self.layout.parts(&self.blocks[index]);

        let mut max = score::<S, F>(s, block, panel.queries, scores);
        let latest_start = self.visible(any.end - 1).start;
        if latest_start > first || queries[0].position + 1 < first + count {
            let (mut starts, mut ends) = ([0.0; MAX_PANEL], [0.0; MAX_PANEL]);
            for (lane, query) in queries.iter().enumerate() {
                let visible = self.visible(query.position);
                starts[lane] = visible.start.saturating_sub(first).min(KEYS) as f32;
                ends[lane] = visible.end.saturating_sub(first).min(KEYS) as f32;
            }
            max = hide(s, &starts, &ends, scores);
        }
        let total = exponentiate::<S, F>(s, max, panel.scale, scores);

        // The weights are relative to the block's own maximum, which keeps their 16 bits in use.
        let (mut old, mut new) = (max, max);
        for v in 0..S::VECTORS {
            let at = v * S::LANES;
            let (scale, previous) = (s.load(&panel.scale[at..]), s.load(&panel.max[at..]));
            let both = s.max(previous, max[v]);
            old[v] = weight(s, previous, both, scale);
            new[v] = weight(s, max[v], both, scale);
            let sum = s.mul_add(s.load(&panel.total[at..]), old[v], s.mul(total[v], new[v]));
            s.store(&mut panel.total[at..], sum);
            s.store(&mut panel.max[at..], both);
        }

        let weights = &scores[..count / F::PER_WORD * S::PANEL];
        let mut channel = 0;
        while channel < self.layout.channels {
            channel += if matches!(self.layout.channels - channel, 4 | 8) {
                mix::<S, F, 4>(s, block, channel, weights, [&old, &new], panel.outputs)
            } else {
                mix::<S, F, ROWS>(s, block, channel, weights, [&old, &new], panel.outputs)
            };
        }
    }
}
