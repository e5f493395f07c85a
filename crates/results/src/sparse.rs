//! What `kvferry sparse` measures: the cost of attending to only some keys.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::handoff::Retrieval;
use crate::transfer::Spread;

/// The `format_version` that this build writes, and the newest that it reads.
pub const SPARSE_FORMAT_VERSION: u32 = 1;
/// A layer should stay dense if its output error is this many times the median layer's.
const OUTLIER: f64 = 2.0;

/// Policies and shares, tried on the tokens after one prompt. Readers need only `results`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SparseResult {
    /// Version of this format.
    pub format_version: u32,
    /// The model.
    pub model: String,
    /// What it ran on.
    pub machine: String,
    /// The text's name.
    pub text: String,
    /// SHA-256 of the prompt's and the forced tokens' ids, as little-endian `u32`.
    pub token_ids_sha256_u32le: String,
    /// Tokens in the prompt, which is prefilled densely.
    pub ctx: usize,
    /// The text's next tokens, teacher-forced, on which every figure is measured.
    pub forced_tokens: usize,
    /// The arithmetic of the forward pass.
    pub precision: String,
    /// Seconds that the study took, with reading the weights.
    pub elapsed_s: Option<f64>,
    /// The layers that attended to everything.
    pub dense_layers: Vec<usize>,
    /// The bytes of bf16 keys and values that a dense decoding step reads.
    pub dense_bytes_per_step: Option<f64>,
    /// The budget for `mean_kl`, in nats.
    pub kl_budget: Option<f64>,
    /// One for each policy and page size. Readers compute it again.
    #[serde(skip_deserializing)]
    pub advice: Vec<PolicyAdvice>,
    /// One for each policy, page size and share.
    pub results: Vec<SparseEntry>,
}

/// One policy at one share.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SparseEntry {
    /// `top-k`, `top-pages`, `quest`, `window` or `random`.
    pub policy: String,
    /// The share of the keys, or of the pages, that a query keeps.
    pub keep: f64,
    /// Tokens in a page; null for a policy that chooses single keys.
    pub page_tokens: Option<usize>,
    /// The mean KL from the dense model's next-token distribution, in nats.
    pub mean_kl: f64,
    /// The largest KL of one token.
    pub max_kl: Option<f64>,
    /// The share of tokens whose likeliest successor is the dense model's.
    pub top1_agreement: f64,
    /// The mean share of a query's attention that lay on the keys that it kept.
    pub mass_kept: Option<f64>,
    /// The bytes of bf16 keys and values that a step attends to. A key that any query head of a KV
    /// head keeps counts once.
    pub bytes_per_step: Option<f64>,
    /// What a step reads besides to make its choice: the other keys, or Quest's bounds.
    pub choosing_bytes_per_step: Option<f64>,
    /// The hidden codes. Here `raw` means dense attention.
    pub retrieval: Option<Retrieval>,
    /// By the model's own index of each attention layer.
    #[serde(default)]
    pub by_layer: BTreeMap<usize, LayerEffect>,
}

/// What a policy did in one layer.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LayerEffect {
    /// As for the whole model.
    pub mass_kept: f64,
    /// The norm of the change in the heads' outputs over the norm of those outputs, against dense
    /// attention on the same queries, keys and values.
    pub output_error: f64,
}

/// What follows for one policy and page size.
#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
pub struct PolicyAdvice {
    /// The policy, with its page size if it has one.
    pub policy: String,
    /// The smallest share that drops keys and from which on every one tried is within the budget;
    /// null if none is.
    pub smallest_keep: Option<f64>,
    /// The smallest share below 1 that drops no key, as under a short sliding window.
    pub drops_nothing_from: Option<f64>,
    /// The layers whose output error is over twice the median layer's: at that share, or else at
    /// the largest tried below 1.
    pub layers_to_keep_dense: Vec<usize>,
}

impl SparseEntry {
    /// Such as `top-k` or `quest, pages of 16`.
    pub fn name(&self) -> String {
        self.page_tokens
            .map_or(self.policy.clone(), |size| format!("{}, pages of {size}", self.policy))
    }

    /// All that a step reads of the cache.
    pub fn bytes_read(&self) -> f64 {
        self.bytes_per_step.unwrap_or(f64::NAN) + self.choosing_bytes_per_step.unwrap_or(0.0)
    }

    fn outlying_layers(&self) -> Vec<usize> {
        let errors = self.by_layer.values().map(|it| it.output_error);
        let median = Spread::of(errors.filter(|&error| error > 0.0)).median;
        self.by_layer
            .iter()
            .filter(|it| it.1.output_error > OUTLIER * median)
            .map(|it| *it.0)
            .collect()
    }
}

impl SparseResult {
    /// The entries of each policy and page size, with rising shares.
    pub fn by_policy(&self) -> IndexMap<String, Vec<&SparseEntry>> {
        let mut groups = IndexMap::<_, Vec<&SparseEntry>>::new();
        self.results.iter().for_each(|it| groups.entry(it.name()).or_default().push(it));
        groups.values_mut().for_each(|group| group.sort_by(|a, b| a.keep.total_cmp(&b.keep)));
        groups
    }

    fn drops_keys(&self, entry: &SparseEntry) -> bool {
        let bytes = entry.bytes_per_step.zip(self.dense_bytes_per_step);
        let reads_less = bytes.is_some_and(|(own, dense)| own < dense);
        entry.keep < 1.0 && (reads_less || entry.mass_kept.is_none_or(|mass| mass < 1.0 - 1e-9))
    }

    /// Fills in `advice`.
    #[must_use]
    pub fn with_advice(self) -> Self {
        let advise = |(policy, entries): (String, Vec<&SparseEntry>)| {
            let (entries, dense): (Vec<_>, Vec<_>) =
                entries.into_iter().partition(|it| self.drops_keys(it));
            let drops_nothing_from = dense.first().map(|it| it.keep).filter(|&keep| keep < 1.0);
            let within =
                |it: &&&SparseEntry| self.kl_budget.is_some_and(|budget| it.mean_kl <= budget);
            let smallest = entries.iter().rev().take_while(within).last();
            let shown = smallest.or(entries.last());
            let layers_to_keep_dense = shown.map(|it| it.outlying_layers()).unwrap_or_default();
            PolicyAdvice {
                policy,
                smallest_keep: smallest.map(|it| it.keep),
                drops_nothing_from,
                layers_to_keep_dense,
            }
        };
        Self { advice: self.by_policy().into_iter().map(advise).collect(), ..self }
    }

    /// What makes these figures impossible, if anything does.
    pub(crate) fn fault(&self) -> Option<String> {
        let impossible = |it: &SparseEntry| {
            !(it.keep > 0.0 && it.keep <= 1.0)
                || it.mean_kl < 0.0
                || (it.top1_agreement - 0.5).abs() > 0.5
        };
        let at = self.results.iter().position(impossible);
        let entry = at.map(|at| {
            format!("`results[{at}]` has a negative KL, or a share that is not from 0 to 1")
        });
        entry.or(self.results.is_empty().then(|| "its `results` are empty".into()))
    }
}
