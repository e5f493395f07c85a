//! One layer's attention over the keys that a policy chooses, beside the same over all keys.
//!
//! Both come from dense products, so that every policy is measured alike. Nothing here is meant
//! to show how fast sparse attention could be.

use kvferry_kernels::{Context, Linear, Weights, on_this_thread};
use kvferry_model::Projections;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;

use super::policy::{Policy, Variant, keep_highest};
use crate::runner::Attention;

/// Rows scored at once: enough to reuse each key well, few enough to stay in the cache.
const BLOCK_ROWS: usize = 24;
/// The first keys, which `window` keeps.
const SINK_KEYS: usize = 4;

/// Sums over the queries of a layer.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    /// One for each query head of each.
    pub rows: f64,
    /// Of the dense attention, on the keys that were kept.
    pub mass: f64,
    pub squared_error: f64,
    pub squared_output: f64,
    /// Numbers of the cache that attention reads, and that choosing reads besides.
    pub read: f64,
    pub read_to_choose: f64,
}

impl std::ops::Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            rows: self.rows + other.rows,
            mass: self.mass + other.mass,
            squared_error: self.squared_error + other.squared_error,
            squared_output: self.squared_output + other.squared_output,
            read: self.read + other.read,
            read_to_choose: self.read_to_choose + other.read_to_choose,
        }
    }
}

/// The prompt's cache of one layer, with room for the tokens that follow.
pub(super) struct LayerAttention {
    pub config: Attention,
    kernels: Context,
    prompt: usize,
    tokens: usize,
    /// For each KV head, `[tokens, head_dim]` of keys and `[value_dim, tokens]` of values.
    heads: Vec<[Vec<f32>; 2]>,
}

impl LayerAttention {
    pub fn new(config: &Attention, kernels: Context, cache: [&[f32]; 2], following: usize) -> Self {
        let prompt = cache[0].len() / (config.kv_heads * config.head_dim);
        let tokens = prompt + following;
        let heads = vec![
            [config.head_dim, config.value_dim].map(|dim| vec![0.0; tokens * dim]);
            config.kv_heads
        ];
        let mut this = Self { config: config.clone(), kernels, prompt, tokens, heads };
        this.write(0, cache);
        this
    }

    fn write(&mut self, first: usize, [keys, values]: [&[f32]; 2]) {
        let (Attention { kv_heads, head_dim, value_dim, .. }, tokens) =
            (self.config.clone(), self.tokens);
        self.heads.par_iter_mut().enumerate().for_each(|(head, [own_keys, own_values])| {
            let rows = keys.chunks(head_dim).zip(values.chunks(value_dim));
            for (token, (key, value)) in (first..).zip(rows.skip(head).step_by(kv_heads)) {
                own_keys[token * head_dim..][..head_dim].copy_from_slice(key);
                for (channel, &value) in value.iter().enumerate() {
                    own_values[channel * tokens + token] = value;
                }
            }
        });
    }

    /// Mixes the values for the tokens that follow the prompt.
    pub fn attend(&mut self, variant: Variant, new: &Projections) -> (Vec<f32>, Tally) {
        self.write(self.prompt, [&new.keys, &new.values]);
        let Attention { heads, kv_heads, head_dim, value_dim, .. } = self.config;
        let [width, mixed_width] = [head_dim, value_dim].map(|dim| heads / kv_heads * dim);
        let step = BLOCK_ROWS.div_ceil(heads / kv_heads);
        let mut mixed = vec![0.0; new.queries.len() / head_dim * value_dim];
        let mut total = Tally::default();
        for (index, [keys, values]) in self.heads.iter().enumerate() {
            let pack =
                |matrix: &[f32], inputs| Linear::new(self.kernels, &[Weights::F32(matrix)], inputs);
            let bounds = (variant.policy == Policy::Quest)
                .then(|| pack(&page_bounds(keys, head_dim, variant.page_tokens), 2 * head_dim));
            let head = KvHead {
                layer: self,
                variant,
                index,
                keys: pack(keys, head_dim),
                values: pack(values, self.tokens),
                bounds,
            };
            let blocks = new
                .queries
                .par_chunks(step * heads * head_dim)
                .zip(mixed.par_chunks_mut(step * heads * value_dim));
            let tallies: Vec<_> = (blocks.enumerate())
                .map_init(Scratch::default, |scratch, (block, (queries, mixed))| {
                    let own = queries.chunks(width).skip(index).step_by(kv_heads);
                    let (queries, first) =
                        (Vec::from_iter(own).concat(), self.prompt + block * step);
                    let (output, tally) = on_this_thread(|| head.attend(first, &queries, scratch));
                    let own = mixed.chunks_mut(mixed_width).skip(index).step_by(kv_heads);
                    own.zip(output.chunks(mixed_width))
                        .for_each(|(mixed, output)| mixed.copy_from_slice(output));
                    tally
                })
                .collect();
            // In order, so that the threads' timing changes no sum.
            total = tallies.into_iter().fold(total, |sum, it| sum + it);
        }
        (mixed, total)
    }
}

/// For each page, the largest and then the smallest value of each channel.
fn page_bounds(keys: &[f32], dim: usize, page_tokens: usize) -> Vec<f32> {
    let bounds = |page: &[f32]| {
        let mut bounds = page[..dim].repeat(2);
        let (high, low) = bounds.split_at_mut(dim);
        for key in page.chunks(dim) {
            high.iter_mut().zip(key).for_each(|(high, &it)| *high = high.max(it));
            low.iter_mut().zip(key).for_each(|(low, &it)| *low = low.min(it));
        }
        bounds
    };
    keys.par_chunks(page_tokens * dim).flat_map_iter(bounds).collect()
}

struct KvHead<'a> {
    layer: &'a LayerAttention,
    variant: Variant,
    index: usize,
    keys: Linear,
    values: Linear,
    bounds: Option<Linear>,
}

#[derive(Default)]
struct Scratch {
    scores: Vec<f32>,
    weights: Vec<f32>,
    ranks: Vec<f32>,
    kept: Vec<bool>,
    kept_by_any: Vec<bool>,
}

impl KvHead<'_> {
    /// `queries` are `[tokens, query heads, head_dim]`, from position `first` on.
    fn attend(&self, first: usize, queries: &[f32], scratch: &mut Scratch) -> (Vec<f32>, Tally) {
        let LayerAttention { ref config, kernels, tokens, .. } = *self.layer;
        let (dim, group) = (config.head_dim, config.heads / config.kv_heads);
        let Scratch { scores, weights, ranks, kept, kept_by_any } = scratch;
        let scaled: Vec<_> = queries.iter().map(|it| it * config.scale as f32).collect();
        scores.resize(queries.len() / dim * tokens, 0.0);
        self.keys.forward(&scaled, scores);
        config.cap(scores);
        weights.clone_from(scores);

        let (mut tally, mut sums) = (Tally::default(), Vec::new());
        let rows = scores.chunks_mut(group * tokens).zip(weights.chunks_mut(group * tokens));
        for ((position, queries), (sparse, dense)) in
            (first..).zip(queries.chunks(group * dim)).zip(rows)
        {
            let seen =
                config.window.map_or(0, |size| (position + 1).saturating_sub(size))..position + 1;
            let softmax = |row: &mut [f32]| {
                row[..seen.start].fill(0.0);
                row[seen.end..].fill(0.0);
                let largest = largest(&row[seen.clone()]);
                (largest, kernels.exp_shifted(&mut row[seen.clone()], largest))
            };
            let whole: Vec<_> = dense.chunks_mut(tokens).map(softmax).collect();
            if self.variant.policy != Policy::TopK {
                self.choose_for_all_heads(&seen, queries, (dense, &whole), kept, ranks);
            }
            kept_by_any.clear();
            kept_by_any.resize(seen.len(), false);
            for (head, (row, &(dense_largest, dense_sum))) in
                (self.index * group..).zip(sparse.chunks_mut(tokens).zip(&whole))
            {
                if self.variant.policy == Policy::TopK {
                    keep_highest(&row[seen.clone()], self.variant.budget(position), kept, ranks);
                }
                kept_by_any.iter_mut().zip(&*kept).for_each(|(any, &it)| *any |= it);
                let masked = row[seen.clone()].iter_mut().zip(&*kept);
                masked.for_each(|(score, &kept)| {
                    *score = if kept { *score } else { f32::NEG_INFINITY }
                });
                let (largest, sum) = softmax(row);
                tally.mass += sum / dense_sum * f64::from(largest - dense_largest).exp();
                tally.rows += 1.0;
                let sink = |largest: f32| {
                    config.sinks.get(head).map_or(0.0, |it| f64::from(it - largest).exp())
                };
                sums.push([sum + sink(largest), dense_sum + sink(dense_largest)]);
            }
            let read = kept_by_any.iter().filter(|&&it| it).count();
            tally.read += ((dim + config.value_dim) * read) as f64;
            tally.read_to_choose += match self.variant.policy {
                Policy::TopK | Policy::TopPages => (dim * (seen.len() - read)) as f64,
                Policy::Quest => (2 * dim * seen.len().div_ceil(self.variant.page_tokens)) as f64,
                Policy::Window | Policy::Random => 0.0,
            };
        }

        let [sparse, dense] = [(0, &*scores), (1, &*weights)].map(|(which, weights)| {
            let mut output = vec![0.0; sums.len() * config.value_dim];
            self.values.forward(weights, &mut output);
            let rows = output.chunks_mut(config.value_dim).zip(&sums);
            rows.for_each(|(row, sums)| row.iter_mut().for_each(|it| *it /= sums[which] as f32));
            output
        });
        tally.squared_error =
            sparse.iter().zip(&dense).map(|(a, b)| f64::from(a - b).powi(2)).sum();
        tally.squared_output = dense.iter().map(|&it| f64::from(it).powi(2)).sum();
        (sparse, tally)
    }

    /// Sets `kept` for the keys in `seen`. `dense` has each query head's weights, and their sum.
    fn choose_for_all_heads(
        &self,
        seen: &std::ops::Range<usize>,
        queries: &[f32],
        dense: (&[f32], &[(f32, f64)]),
        kept: &mut Vec<bool>,
        scratch: &mut Vec<f32>,
    ) {
        let (Variant { policy, page_tokens, .. }, position) = (self.variant, seen.end - 1);
        let budget = self.variant.budget(position);
        kept.clear();
        if policy == Policy::Window {
            let sink = SINK_KEYS.min(budget - 1);
            kept.resize(seen.len(), true);
            return kept
                .iter_mut()
                .take((seen.len() + sink).saturating_sub(budget))
                .skip(sink)
                .for_each(|it| *it = false);
        }
        let pages = seen.start / page_tokens..position / page_tokens + 1;
        let mut ranks = vec![if self.bounds.is_some() { f32::MIN } else { 0.0 }; pages.len()];
        if let Some(bounds) = &self.bounds {
            let dim = self.layer.config.head_dim;
            let signs = |query: &[f32]| {
                [f32::max, f32::min]
                    .map(|part| Vec::from_iter(query.iter().map(|&it| part(it, 0.0))))
            };
            let mut estimates = vec![0.0; queries.len() / dim * bounds.outputs()];
            bounds.forward(
                &Vec::from_iter(queries.chunks(dim).flat_map(signs)).concat(),
                &mut estimates,
            );
            for row in estimates.chunks(bounds.outputs()) {
                ranks
                    .iter_mut()
                    .zip(&row[pages.clone()])
                    .for_each(|(rank, &it)| *rank = rank.max(it));
            }
        } else if policy == Policy::TopPages {
            for (row, &(_, sum)) in dense.0.chunks(self.layer.tokens).zip(dense.1) {
                let masses =
                    row.chunks(page_tokens).skip(pages.start).map(|page| page.iter().sum::<f32>());
                ranks.iter_mut().zip(masses).for_each(|(rank, mass)| *rank += mass / sum as f32);
            }
        } else {
            let place = [self.layer.config.index << 48, self.index << 32, position];
            SmallRng::seed_from_u64(place.iter().sum::<usize>() as u64).fill(&mut ranks[..]);
        }
        // Its bounds would also hold keys that this query cannot see yet.
        if policy != Policy::TopPages {
            ranks[pages.len() - 1] = f32::INFINITY;
        }
        let mut kept_pages = Vec::new();
        keep_highest(&ranks, budget, &mut kept_pages, scratch);
        for (page, is_kept) in pages.zip(kept_pages) {
            kept.resize(seen.end.min((page + 1) * page_tokens) - seen.start, is_kept);
        }
    }
}

/// In lanes, which the compiler turns into vector instructions.
fn largest(values: &[f32]) -> f32 {
    let (chunks, rest) = values.as_chunks::<16>();
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let lanes = chunks
        .iter()
        .fold([f32::MIN; 16], |lanes, it| std::array::from_fn(|at| larger(lanes[at], it[at])));
    lanes.iter().chain(rest).copied().fold(f32::MIN, larger)
}
