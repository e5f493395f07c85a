//! What `kvferry plan` predicts.

use serde::Serialize;

/// A prediction for one model, length and link.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct PlanResult {
    /// Version of this format.
    pub format_version: u32,
    /// The model.
    pub model: String,
    /// Its cache, in words.
    pub cache: String,
    /// Tokens in the prompt.
    pub tokens: u64,
    /// What a token adds to the cache while no sliding window is full.
    pub bytes_per_token: u64,
    /// Recurrent state, whose size is fixed.
    pub state_bytes: u64,
    /// The whole cache.
    pub bytes: u64,
    /// The payload that the link carries, in gigabytes (1e9) a second.
    pub link_gb_per_s: f64,
    /// What a request costs besides.
    pub link_fixed_s: f64,
    /// The rate that `link_for_rate_gbit` is for.
    pub requests_per_s: f64,
    /// The assumed speed of a prefill.
    pub prefill_tflops: f64,
    /// The time of a prefill at that speed.
    pub recompute_s: f64,
    /// The cores that code on each side.
    pub codec_cores: u32,
    /// Each codec that can act on this cache.
    pub codecs: Vec<CodecPlan>,
}

/// The prediction for one codec. Link speeds are nominal, in gigabits a second.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct CodecPlan {
    /// Its name.
    pub codec: String,
    /// The cache's size after it.
    pub bytes: u64,
    /// The transfer's time.
    pub transfer_s: f64,
    /// Whether a prefill on the decode worker would end sooner.
    pub recompute_is_quicker: bool,
    /// The link below which it would; null if it would on any link.
    pub recompute_below_gbit: Option<f64>,
    /// The link above which raw is quicker; null for raw.
    pub pays_below_gbit: Option<f64>,
    /// The link that the request rate fills.
    pub link_for_rate_gbit: f64,
}
