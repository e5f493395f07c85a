//! The handoff format: what one codec saved, and what it cost.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The `format_version` that this build writes, and the newest that it reads.
pub const HANDOFF_FORMAT_VERSION: u32 = 1;

/// One prompt, prefilled in one process and decoded in another.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HandoffResult {
    /// Version of this format.
    pub format_version: u32,
    /// The model.
    pub model: String,
    /// The machine that ran both processes.
    pub machine: String,
    /// Where the prompt came from.
    pub text: String,
    /// Tokens in the prompt.
    pub ctx: u64,
    /// The arithmetic of the forward pass.
    pub precision: String,
    /// The codec that the cache went through.
    pub codec: String,
    /// The cache's size: bf16 keys and values, and f32 recurrent state.
    pub raw_bytes: u64,
    /// Its size after the codec, scales included.
    pub bytes: u64,
    /// Seconds from handing over the prompt until the first decoding step gave its logits.
    pub ttft_s: f64,
    /// Seconds from handing over the prompt until the last layer's cache was final.
    pub prefill_s: f64,
    /// Seconds from then until all of the cache had landed.
    pub exposed_transfer_s: f64,
    /// Seconds that the same transfer takes if it starts after the prefill.
    pub transfer_alone_s: f64,
    /// The share of that time which streaming hid.
    pub hidden_share: f64,
    /// The text's tokens after the prompt that were teacher-forced.
    pub forced_tokens: u64,
    /// Mean over them of KL(raw cache ‖ coded cache), in nats.
    pub mean_kl: f64,
    /// The largest of those.
    pub max_kl: f64,
    /// The share of them whose likeliest token is the same.
    pub top1_agreement: f64,
    /// Whether the logits equal those of a run in one process, bit for bit.
    pub logits_identical: bool,
    /// The retrieval task; null if the prompt is too short for it.
    pub retrieval: Option<Retrieval>,
    /// The timeline.
    pub layers: Vec<LayerTimes>,
}

/// Codes that were hidden in the prompt and asked for after the transfer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Retrieval {
    /// How many were hidden.
    pub needles: u64,
    /// How many greedy decoding gives exactly, from the coded cache.
    pub found: u64,
    /// Likewise from the raw cache.
    pub found_raw: u64,
    /// The mean log-probability of a code, from the coded cache.
    pub mean_logprob: f64,
    /// Likewise from the raw cache.
    pub mean_logprob_raw: f64,
}

/// One layer, in seconds since the prompt was handed over.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LayerTimes {
    /// The model's own layer index.
    pub layer: u64,
    /// When its cache was final in the prefill process.
    pub ready_s: f64,
    /// When the decode process had it.
    pub landed_s: f64,
}

impl HandoffResult {
    /// How many times smaller the codec made the cache.
    pub fn ratio(&self) -> f64 {
        self.raw_bytes as f64 / self.bytes as f64
    }

    /// Why these figures cannot be, if they cannot.
    pub(crate) fn fault(&self) -> Option<&'static str> {
        let times = [self.ttft_s, self.prefill_s, self.exposed_transfer_s, self.transfer_alone_s];
        if self.bytes == 0 || self.raw_bytes == 0 {
            Some("`bytes` or `raw_bytes` is 0")
        } else if times.iter().chain([&self.mean_kl]).any(|&figure| figure < 0.0) {
            Some("a time or `mean_kl` is negative")
        } else if (self.top1_agreement - 0.5).abs() > 0.5 {
            Some("`top1_agreement` is not a share from 0 to 1")
        } else {
            None
        }
    }
}
