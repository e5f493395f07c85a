//! The attention profile: which keys attention uses, by layer, head and position.
//!
//! `docs/formats/profile.md` describes every key. Those after `columns` are optional for readers.

mod further;
mod heads;
mod pages;
mod summary;

use std::collections::BTreeMap;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use further::{Exponent, Generated, LengthProfile, Scaling};
pub use heads::{HeadClass, HeadProfile};
pub use pages::{MassCurves, PageProfile, Scope};
pub use summary::{Interval, MetricSummary, MetricTable};

/// The `format_version` that this build writes.
pub const PROFILE_FORMAT_VERSION: u32 = 1;

/// One attention profile, as stored in `attention.json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AttentionProfile {
    /// The model's name, and how its weights were held.
    pub model: String,
    /// What it ran on.
    pub machine: String,
    /// Tokens in the prompt.
    pub ctx: usize,
    /// Tokens that passed through a layer at once.
    pub chunk: usize,
    /// Where the text came from.
    pub corpus: String,
    /// The positions of the sampled queries.
    pub query_positions: Vec<usize>,
    /// Query heads in a layer.
    pub n_qheads: usize,
    /// KV heads in a layer.
    pub n_kvheads: usize,
    /// Query heads that share a KV head.
    pub gqa_ratio: usize,
    /// The model's own indices of the layers that have a KV cache.
    pub kv_layers_hf_index: Vec<usize>,
    /// The factor on `q·k` before the softmax.
    pub scale: f64,
    /// Where in the layer the queries were taken.
    #[serde(rename = "Q_is")]
    pub q_is: String,
    /// Seconds from token ids to the last row's metrics, less `load_s`.
    pub prefill_s: f64,
    /// The allocator's peak.
    #[serde(rename = "peak_alloc_MiB")]
    pub peak_alloc_mib: f64,
    /// The peak resident size on a CPU; what the allocator reserved on a GPU.
    #[serde(rename = "peak_reserved_MiB")]
    pub peak_reserved_mib: f64,
    /// Each metric over all rows.
    pub overall: MetricTable,
    /// Each metric over the rows of one layer.
    pub by_layer: BTreeMap<usize, MetricTable>,
    /// Each metric over the `early`, `mid` and `late` third of the prompt; a third with no
    /// sampled query is left out.
    pub by_pos_tercile: IndexMap<String, MetricTable>,
    /// The columns of the rows behind the summaries.
    pub columns: Vec<String>,

    /// Absent from files that other tools wrote.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub format_version: Option<u32>,
    /// Seconds spent reading and packing weights.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub load_s: Option<f64>,
    /// The arithmetic that ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub precision: Option<String>,
    /// How the weights were held: `native` or `nf4`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights: Option<String>,
    /// Tells these weights from another model's, wherever they are stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights_fingerprint: Option<String>,
    /// Worker threads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub threads: Option<usize>,
    /// The first 16 token ids of the first text.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub token_ids_first16: Vec<u32>,
    /// SHA-256 of the first text's `ctx` token ids, as little-endian `u32`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_ids_sha256_u32le: Option<String>,
    /// The window, in keys, of each layer that has one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sliding_window_by_layer: BTreeMap<usize, usize>,
    /// The entropy of a row, over all rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entropy_bits: Option<MetricSummary>,
    /// The rule behind each head's `class`, in words.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub head_class_rule: Option<String>,
    /// Every query head, in order of layer and head.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub by_head: Vec<HeadProfile>,
    /// What a transfer could skip.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pages: Option<PageProfile>,
    /// Each text, when there are several. The summaries above pool their rows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub by_text: Vec<TextProfile>,
    /// The 95% confidence interval of each `overall` mean, when there are several texts.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub overall_mean_ci95: IndexMap<String, Interval>,
    /// How attention changes with the length, if several were asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scaling: Option<Scaling>,
    /// How generated tokens attend, if any were asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generated: Option<Generated>,
}

/// One text of a run over several.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TextProfile {
    /// The file's name, with the line for a JSONL record.
    pub name: String,
    /// SHA-256 of its `ctx` token ids, as little-endian `u32`.
    pub token_ids_sha256_u32le: String,
    /// Its length, which is below `ctx` where texts are taken whole.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<usize>,
    /// The mean of each metric over this text's rows.
    pub mean: IndexMap<String, f64>,
}
