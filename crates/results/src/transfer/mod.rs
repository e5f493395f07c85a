//! The transfer format: one row for each request, and a summary that follows from the rows.

mod row;
mod series;
mod spread;
mod summary;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use row::TransferRow;
pub use series::{Series, SeriesKey, Size, split_into_series};
pub use spread::Spread;
pub use summary::{SizeSummary, summarise};

/// The `format_version` that this build writes, and the newest that it reads.
pub const TRANSFER_FORMAT_VERSION: u32 = 1;

/// Timings of KV cache transfers.
#[derive(Debug, Clone, PartialEq, Serialize, JsonSchema)]
pub struct TransferResult {
    /// Version of this format. A file without it is version 1.
    #[schemars(with = "Option<u32>")]
    pub format_version: u32,
    /// The machine that measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine: Option<String>,
    /// The model whose cache gave the shape.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The shape of the cache that was moved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_shape: Option<CacheShape>,
    /// Present if requests arrived on a schedule, so that their times include waiting for others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<Load>,
    /// Whatever else a reader should know about the run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// One row for each request, in the order in which they ran.
    pub rows: Vec<TransferRow>,
    /// One entry for each series and size. It follows from `rows`.
    #[schemars(with = "Option<Vec<SizeSummary>>")]
    pub summary: Vec<SizeSummary>,
}

impl TransferResult {
    /// A result of these rows, with their summary and no description.
    pub fn new(rows: Vec<TransferRow>) -> Self {
        Self {
            format_version: TRANSFER_FORMAT_VERSION,
            machine: None,
            model: None,
            cache_shape: None,
            load: None,
            notes: Vec::new(),
            summary: summarise(&rows),
            rows,
        }
    }
}

/// The shape of a paged KV cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CacheShape {
    /// Layers that keep keys and values.
    pub layers: u64,
    /// KV heads in each layer.
    pub kv_heads: u64,
    /// Elements in one head's key or value.
    pub head_dim: u64,
    /// Bytes in one element.
    pub element_bytes: u64,
    /// Tokens in one page.
    pub page_tokens: u64,
}

/// Requests that arrived without waiting for each other.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Load {
    /// How many senders shared them.
    pub senders: u64,
    /// The mean arrivals a second that were asked for.
    pub rate: f64,
    /// What the arrivals were drawn from.
    pub seed: u64,
    /// Requests that ended a second, from the first arrival to the last end.
    pub served_rate: f64,
    /// Whether they arrived faster than they were served. Their times then grow with their number.
    pub overloaded: bool,
}
