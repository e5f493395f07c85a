//! What `kvferry plan` predicts.

use serde::Serialize;

/// The recommendation's codec where decode should compute the prompts itself.
pub const NO_TRANSFER: &str = "none";

/// A prediction for one model, its traffic and a link.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct PlanResult {
    /// Version of this format.
    pub format_version: u32,
    /// The model.
    pub model: String,
    /// Its cache, in words.
    pub cache: String,
    /// How its keys and values are stored: `bf16`, or a name that starts with `fp8`.
    pub cache_dtype: String,
    /// Where a server may keep another cache than this.
    pub notes: Vec<String>,
    /// Its cache, by kind of layer.
    pub parts: Vec<CachePart>,
    /// Tokens in the prompt; of a mix, their mean.
    pub tokens: u64,
    /// What a token adds to the cache while no sliding window is full.
    pub bytes_per_token: u64,
    /// Recurrent state, whose size is fixed.
    pub state_bytes: u64,
    /// The whole cache.
    pub bytes: u64,
    /// The link's nominal speed in Gbit/s: as given, or that which carries the measured payload.
    pub link_gbit: f64,
    /// The payload that the link carries, in gigabytes (1e9) a second.
    pub link_gb_per_s: f64,
    /// The time that a request takes besides that of its bytes.
    pub link_fixed_s: f64,
    /// Whether all workers share that link.
    pub link_is_shared: bool,
    /// The round trip that was given, which `link_fixed_s` holds.
    pub round_trip_s: f64,
    /// The rate that `link_for_rate_gbit` is for.
    pub requests_per_s: f64,
    /// The assumed speed of a prefill.
    pub prefill_tflops: f64,
    /// The time of a prefill at that speed.
    pub recompute_s: f64,
    /// The assumed share of a decode worker's time that decoding takes.
    pub decode_busy: f64,
    /// The time of that prefill in the rest of a decode worker's time.
    pub ttft_without_transfer_s: f64,
    /// The cores that code on each rank.
    pub codec_cores: u32,
    /// One request alone, with each codec that can act on this cache.
    pub codecs: Vec<CodecPlan>,
    /// The requests together, if traffic was described.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic: Option<TrafficPlan>,
}

/// Layers that keep the same thing in the same shape.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct CachePart {
    /// What they keep.
    pub name: String,
    /// How many they are.
    pub layers: usize,
    /// The bytes of one layer and token, or of one layer's state, as a sum in words.
    pub arithmetic: String,
    /// The tokens that they keep of the prompt; null for a state of fixed size.
    pub tokens: Option<u64>,
    /// The product of those three.
    pub bytes: u64,
    /// How often it crosses, since decode ranks that share a head each need it.
    pub copies: f64,
}

/// The prediction for one codec. Link speeds are nominal, in gigabits a second.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct CodecPlan {
    /// Its name.
    pub codec: String,
    /// The range of ratios on other models, if `bytes` is an estimate from the lower one.
    pub estimated_ratios: Option<[f64; 2]>,
    /// The cache's size after it.
    pub bytes: u64,
    /// The transfer's time.
    pub transfer_s: f64,
    /// That and the prefill before it.
    pub ttft_s: f64,
    /// Whether a prefill on the decode worker would end sooner than both.
    pub recompute_is_quicker: bool,
    /// The link speed below which that prefill ends sooner; null if it does on any link.
    pub recompute_below_gbit: Option<f64>,
    /// The link speed above which raw is quicker; null for raw.
    pub pays_below_gbit: Option<f64>,
    /// The link speed that this request rate needs, in Gbit/s.
    pub link_for_rate_gbit: f64,
}

/// The prefill or the decode side of a fleet.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Workers {
    /// How many workers it has, each with a link of its own unless all share one.
    pub count: u32,
    /// The tensor-parallel ranks of each, which share that link.
    pub ranks: u32,
}

/// A prediction for requests that share their links.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct TrafficPlan {
    /// Of any prompt.
    pub shortest_tokens: u64,
    /// Of any prompt.
    pub longest_tokens: u64,
    /// How many arrivals were simulated.
    pub requests: usize,
    /// What they were drawn from.
    pub seed: u64,
    /// Whether neither a flag nor a log gave the rate.
    pub rate_is_assumed: bool,
    /// How many times quicker than in a log they arrive; null if they arrive at random.
    pub log_pace: Option<f64>,
    /// The log's requests, if only its busiest `requests` in a row were simulated.
    pub log_requests: Option<usize>,
    /// The share of all tokens that is not sent, since decode holds it.
    pub prefix_hits: f64,
    /// The share that is not computed, since prefill holds it.
    pub prefill_prefix_hits: f64,
    /// What those two rest on, if they come from a log.
    pub prefix_caches: Option<PrefixCaches>,
    /// The workers that send.
    pub prefill: Workers,
    /// The workers that receive.
    pub decode: Workers,
    /// An estimate of the share of their time for which the prefill workers compute.
    pub prefill_load: f64,
    /// The wait for a prefill worker; null if they are overloaded.
    pub prefill_wait_p99_s: Option<f64>,
    /// That wait and the prefill; null likewise.
    pub prefill_p99_s: Option<f64>,
    /// The most that `p99_s` may be.
    pub budget_s: Option<f64>,
    /// How many of `measured_requests` stalled.
    pub stalls: usize,
    /// The requests that the link was measured with; 0 for a nominal link.
    pub measured_requests: usize,
    /// Each codec, without and with streaming.
    pub options: Vec<TrafficOption>,
    /// The alternative to them all.
    pub without_transfer: WithoutTransfer,
    /// Null if no option will do on any link.
    pub recommendation: Option<Recommendation>,
}

/// The workers' prefix caches.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct PrefixCaches {
    /// What that of one prefill worker holds.
    pub prefill_tokens: u64,
    /// What that of one decode worker holds.
    pub decode_tokens: u64,
    /// Whether a conversation stays on its workers.
    pub sticky: bool,
}

/// The traffic if decode workers compute the prompts themselves.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct WithoutTransfer {
    /// The share that this takes of the time that decoding leaves.
    pub load: f64,
    /// Whether `load` is 1 or more.
    pub overloaded: bool,
    /// From the arrival to the first token; null if it is overloaded.
    pub ttft_p50_s: Option<f64>,
    /// Likewise.
    pub ttft_p99_s: Option<f64>,
}

/// One codec under the traffic.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct TrafficOption {
    /// Its name.
    pub codec: String,
    /// Whether layers leave while prefill runs.
    pub streamed: bool,
    /// Whether the codec's ratio is an estimate from other models.
    pub estimated: bool,
    /// The share of the time for which the busier side's link or codec works.
    pub load: f64,
    /// That of the links alone.
    pub link_load: Load,
    /// That of the codec's cores alone.
    pub codec_load: Load,
    /// Whether `load` is 1 or more, so that waits grow without end.
    pub overloaded: bool,
    /// What the transfer adds after prefill; null if it is overloaded.
    pub p50_s: Option<f64>,
    /// Likewise.
    pub p99_s: Option<f64>,
    /// From the arrival to the first token; null if it or prefill is overloaded.
    pub ttft_p50_s: Option<f64>,
    /// Likewise.
    pub ttft_p99_s: Option<f64>,
    /// Null without a budget.
    pub meets_budget: Option<bool>,
    /// The slowest nominal link that meets the budget; null if none does, or there is no budget.
    pub smallest_link_gbit: Option<f64>,
    /// The tail at other rates.
    pub curve: Vec<CurvePoint>,
}

/// A share of the time, on each worker of each side.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Load {
    pub prefill: f64,
    pub decode: f64,
}

impl Load {
    /// That of the busier side.
    pub fn highest(self) -> f64 {
        self.prefill.max(self.decode)
    }
}

/// The tail at one rate.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct CurvePoint {
    pub requests_per_s: f64,
    pub load: f64,
    pub p99_s: f64,
}

/// The option to take.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Recommendation {
    /// Its codec, or [`NO_TRANSFER`].
    pub codec: String,
    /// Whether it streams.
    pub streamed: bool,
    /// The faster nominal link that it needs; null if the given one will do.
    pub link_gbit: Option<f64>,
}
