//! Measures one attention layer from its keys and sampled queries, on all threads.

use std::collections::BTreeMap;

use kvferry_kernels::{Context, KeyPanels};
use kvferry_model::AttentionInputs;
use kvferry_results::profile::Scope;
use kvferry_stats::{
    Analyzer, Concentration, Demand, NEEDED, NotFinite, PAGES_KEPT, Row, RowMetrics, mean,
};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::sampling::Sampling;
use crate::runner::Attention;

/// Rows scored at once: enough to reuse each key well, few enough to stay in the cache.
pub(super) const BLOCK_ROWS: usize = 24;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct LayerResult {
    pub layer: usize,
    /// In order of head, then position.
    pub rows: Vec<MeasuredRow>,
    /// The rows of each of the sampling's further lists.
    pub further: Vec<Vec<RowMetrics>>,
    pub last_queries: usize,
    pub scopes: BTreeMap<Scope, ScopeResult>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct MeasuredRow {
    pub layer: usize,
    pub qhead: usize,
    pub kvgroup: usize,
    pub pos: usize,
    pub metrics: RowMetrics,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct ScopeResult {
    /// One entry for each group of rows.
    pub needed: Vec<[f64; NEEDED.len()]>,
    /// The mean over the groups.
    pub mass_kept: [f64; PAGES_KEPT.len()],
}

/// What some of the last queries need: their merged demand, and each smaller group's part.
#[derive(Default)]
struct Needs {
    demand: Demand,
    groups: Vec<(Scope, Concentration)>,
}

impl Needs {
    /// Merges in the order given, so that the threads' timing changes no sum.
    fn of(parts: Vec<Self>, scope: Scope, kernels: Context) -> Self {
        let mut all = Self::default();
        for part in parts {
            all.demand.merge(&part.demand);
            all.groups.extend(part.groups);
        }
        all.groups.push((scope, Analyzer::new(kernels).concentration(&all.demand)));
        all
    }

    fn in_scope(&self, scope: Scope) -> ScopeResult {
        let groups = || self.groups.iter().filter(|group| group.0 == scope).map(|group| &group.1);
        ScopeResult {
            needed: groups().map(|group| group.needed).collect(),
            mass_kept: std::array::from_fn(|i| mean(groups().map(|group| group.mass_kept[i]))),
        }
    }
}

pub(super) struct Layer<'a> {
    pub heads: &'a Attention,
    pub sampling: &'a Sampling,
    pub kernels: Context,
    pub inputs: AttentionInputs<'a>,
}

impl Layer<'_> {
    pub(super) fn measure(&self) -> Result<LayerResult, NotFinite> {
        let heads: Vec<_> = (0..self.heads.kv_heads)
            .into_par_iter()
            .map(|index| KvHead::new(self, index))
            .map(|head| Ok((head.measure()?, head.further()?)))
            .collect::<Result<_, _>>()?;
        let ((rows, needs), further): ((Vec<_>, Vec<_>), Vec<_>) = heads.into_iter().unzip();
        let of_all_heads = |list: usize| further.iter().flat_map(|it| &it[list]).copied().collect();
        let needs = Needs::of(needs, Scope::LayerAllQueries, self.kernels);
        Ok(LayerResult {
            layer: self.inputs.layer,
            rows: rows.into_iter().flatten().collect(),
            further: (0..self.sampling.further.len()).map(of_all_heads).collect(),
            last_queries: self.sampling.last.len(),
            scopes: Scope::ALL.into_iter().map(|scope| (scope, needs.in_scope(scope))).collect(),
        })
    }
}

/// One KV head with the query heads that read it.
struct KvHead<'a> {
    layer: &'a Layer<'a>,
    index: usize,
    query_heads: usize,
    keys: KeyPanels,
}

struct Scratch {
    analyzer: Analyzer,
    scores: Vec<f32>,
}

impl<'a> KvHead<'a> {
    fn new(layer: &'a Layer<'a>, index: usize) -> Self {
        let Attention { heads, kv_heads, head_dim, .. } = *layer.heads;
        let (all, stride) = (layer.inputs.keys, kv_heads * head_dim);
        let own = &all[index * head_dim..];
        let keys = KeyPanels::new(layer.kernels, own, stride, head_dim, all.len() / stride);
        Self { layer, index, query_heads: heads / kv_heads, keys }
    }

    fn measure(&self) -> Result<(Vec<MeasuredRow>, Needs), NotFinite> {
        let Layer { sampling, kernels, .. } = *self.layer;
        let (rows, needs) = rayon::join(
            || self.in_blocks(&sampling.spaced, Self::rows),
            || self.in_blocks(&sampling.last, Self::needs),
        );
        let mut rows: Vec<_> = rows?.into_iter().flatten().collect();
        rows.sort_by_key(|row| row.qhead);
        Ok((rows, Needs::of(needs?, Scope::KvHeadAllQueries, kernels)))
    }

    fn further(&self) -> Result<Vec<Vec<RowMetrics>>, NotFinite> {
        let metrics = |blocks: Vec<Vec<MeasuredRow>>| {
            blocks.into_iter().flatten().map(|it| it.metrics).collect()
        };
        self.layer
            .sampling
            .further
            .iter()
            .map(|list| self.in_blocks(list, Self::rows).map(metrics))
            .collect()
    }

    fn in_blocks<T: Send>(
        &self,
        positions: &[usize],
        work: impl Fn(&Self, &[usize], &mut Scratch) -> Result<T, NotFinite> + Sync,
    ) -> Result<Vec<T>, NotFinite> {
        let scratch = || Scratch { analyzer: Analyzer::new(self.layer.kernels), scores: vec![] };
        positions
            .par_chunks(BLOCK_ROWS.div_ceil(self.query_heads))
            .map_init(scratch, |scratch, block| work(self, block, scratch))
            .collect()
    }

    fn rows(&self, block: &[usize], scratch: &mut Scratch) -> Result<Vec<MeasuredRow>, NotFinite> {
        let (layer, kvgroup) = (self.layer.inputs.layer, self.index);
        let mut measured = Vec::new();
        for (pos, rows) in self.score(block, &mut scratch.scores) {
            for (qhead, row) in (kvgroup * self.query_heads..).zip(rows) {
                let metrics = scratch.analyzer.metrics(row)?;
                measured.push(MeasuredRow { layer, qhead, kvgroup, pos, metrics });
            }
        }
        Ok(measured)
    }

    fn needs(&self, block: &[usize], scratch: &mut Scratch) -> Result<Needs, NotFinite> {
        let Scratch { analyzer, scores } = scratch;
        let (mut needs, mut of_row) = (Needs::default(), Demand::default());
        for (_, rows) in self.score(block, scores) {
            let mut of_query = Demand::default();
            for row in rows {
                needs.groups.push((Scope::QueryHead, analyzer.demand(row, &mut of_row)?));
                of_query.merge(&of_row);
            }
            needs.groups.push((Scope::KvHead, analyzer.concentration(&of_query)));
            needs.demand.merge(&of_query);
        }
        Ok(needs)
    }

    /// For each of the rising positions of `block`, the row of each query head.
    fn score<'s>(
        &self,
        block: &'s [usize],
        scores: &'s mut Vec<f32>,
    ) -> impl Iterator<Item = (usize, impl Iterator<Item = Row<'s>>)> {
        let Layer { heads, sampling, inputs, .. } = *self.layer;
        let width = self.query_heads * heads.head_dim;
        let mut queries = Vec::with_capacity(block.len() * width);
        for &pos in block {
            let start = (sampling.index_of(pos) * heads.kv_heads + self.index) * width;
            queries.extend_from_slice(&inputs.queries[start..][..width]);
        }
        let visible = block[block.len() - 1] + 1;
        scores.resize(block.len() * self.query_heads * visible, 0.0);
        self.keys.scores(&queries, visible, heads.scale as f32, scores);
        heads.cap(scores);

        block.iter().zip(scores.chunks(self.query_heads * visible)).map(move |(&pos, lines)| {
            let first_key = inputs.window.map_or(0, |window| (pos + 1).saturating_sub(window));
            let row = move |line: &'s [f32]| Row { first_key, scores: &line[first_key..=pos] };
            (pos, lines.chunks(visible).map(row))
        })
    }
}

#[cfg(test)]
mod tests {
    use kvferry_kernels::Precision;

    use super::*;

    const CTX: usize = 150;
    const DIM: usize = 16;

    #[test]
    fn each_row_pairs_its_own_query_with_its_own_keys() {
        let heads = &Attention {
            heads: 6,
            kv_heads: 2,
            head_dim: DIM,
            scale: 0.25,
            ..Attention::default()
        };
        let (sampling, kernels) = (Sampling::new(CTX, 20), Context::new(Precision::F32).unwrap());
        let noise = |count: usize| (0..count).map(|i| (i * i % 101) as f32 / 30.0 - 1.7).collect();
        let (keys, queries): (Vec<f32>, Vec<f32>) =
            (noise(CTX * 2 * DIM), noise(sampling.all.len() * 6 * DIM));
        for window in [None, Some(40)] {
            let inputs = AttentionInputs { layer: 0, window, keys: &keys, queries: &queries };
            let rows =
                Layer { heads, sampling: &sampling, kernels, inputs }.measure().unwrap().rows;
            assert_eq!(rows.len(), 6 * 20);
            for (index, row) in rows.iter().enumerate() {
                let (head, pos) = (index / 20, sampling.spaced[index % 20]);
                assert_eq!((row.qhead, row.kvgroup, row.pos), (head, head / 3, pos));
                let sampled = sampling.all.iter().position(|&other| other == pos).unwrap();
                let query = &queries[(sampled * 6 + head) * DIM..][..DIM];
                let weight = |key: usize| {
                    let key = &keys[(key * 2 + head / 3) * DIM..];
                    (query.iter().zip(key).map(|(q, k)| f64::from(q * k)).sum::<f64>() / 4.0).exp()
                };
                let total: f64 = (0..=pos).rev().take(window.unwrap_or(CTX)).map(weight).sum();
                assert!((row.metrics.self_mass * total / weight(pos) - 1.0).abs() < 1e-4);
            }
        }
    }
}
