//! One request of a transfer result.

use schemars::JsonSchema;
use serde::Serialize;

/// One request.
#[derive(Debug, Clone, Default, PartialEq, Serialize, JsonSchema)]
pub struct TransferRow {
    /// Tokens whose cache was moved.
    pub input_tokens_est: u64,
    /// Bytes of cache that were moved, before any codec.
    pub total_bytes: u64,
    /// Seconds from the start of the first payload copy or send until the last byte landed.
    pub pure_transfer_s: f64,
    /// Seconds from the receiver asking until it knew that every byte was in its pool.
    pub rx_total_s: f64,
    /// `rx_total_s` less `pure_transfer_s`.
    pub rx_overhead_s: f64,
    /// When the receiver asked, in Unix seconds on its own clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rx_t_start_unix: Option<f64>,
    /// When sending began, in Unix seconds on the sender's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub send_t_start_unix: Option<f64>,
    /// The requests that this transfer served.
    pub req_ids: Vec<String>,
    /// What carried the bytes, such as `tcp` or `shm`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transport: Option<String>,
    /// How the pages lay in the pools: `contiguous` or `fragmented`; or `streamed`, if they left
    /// while prefill ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<String>,
    /// Seconds from the receiver asking until sending began, free of clock offset.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue_s: Option<f64>,
    /// Seconds for which payload moved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wire_s: Option<f64>,
    /// Seconds from the last byte landing until the receiver knew.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_s: Option<f64>,
    /// The sender's clock less the receiver's, in seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clock_offset_s: Option<f64>,
    /// The codec that the pages went through.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub codec: Option<String>,
    /// Bytes that crossed the link, after the codec.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wire_bytes: Option<u64>,
    /// Through servers: seconds that the prefill server took to answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill_s: Option<f64>,
    /// Through servers: seconds from asking the prefill server until the decode server's first token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttft_s: Option<f64>,
    /// The transfer's share of `ttft_s`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transfer_share: Option<f64>,
    /// Which sender it came from. From a connector, the prefill server's first worker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<String>,
    /// From a connector: the part of `rx_total_s` for which prefill was still running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hidden_s: Option<f64>,
    /// From a connector: the rest of `rx_total_s`, which the request waited for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exposed_s: Option<f64>,
    /// From a connector: why the load failed. Such a row has no bytes and no time on the wire.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl TransferRow {
    /// Whether the request has its times. Rows without them count in no figure.
    pub fn is_timed(&self) -> bool {
        self.pure_transfer_s > 0.0 && self.rx_total_s > 0.0
    }

    /// Gigabytes (1e9) of cache a second while payload moved.
    pub fn gigabytes_per_second(&self) -> f64 {
        self.total_bytes as f64 / self.pure_transfer_s / 1e9
    }
}
