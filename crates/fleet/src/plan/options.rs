//! What to plan for.

use kvferry_model::CacheDtype;
use kvferry_results::plan::Workers;
use kvferry_transfer::Codebook;

use super::link::Link;
use crate::traffic::Arrivals;

/// What to plan for. Every number is positive.
#[derive(Debug, Clone)]
pub struct Plan {
    /// A hub name, a folder or a `config.json`.
    pub model: String,
    /// How its keys and values are stored.
    pub cache_dtype: CacheDtype,
    /// The requests.
    pub arrivals: Arrivals,
    /// Whether to simulate them together, or only give the figures of one request alone.
    pub simulate: bool,
    /// The link between the two sides.
    pub link: Link,
    /// The workers that send, and those that receive. The arrivals name no others.
    pub workers: [Workers; 2],
    /// The share of a decode worker's time that decoding takes, from 0 to below 1.
    pub decode_busy: f64,
    /// The most time that the transfer may add to the first token, at the 99th percentile.
    pub budget_s: Option<f64>,
    /// What one rank reaches in a prefill.
    pub prefill_tflops: f64,
    /// The cores that code on each rank.
    pub cores: u32,
    /// Gives the calibrated codec's ratio, which is otherwise an estimate.
    pub codebook: Option<Codebook>,
    /// Its transforms run on the GPU, so that the cores have only its entropy coder to run.
    pub transforms_on_gpu: bool,
}
