//! What to plan for.

use kvferry_model::CacheDtype;
use kvferry_results::plan::Workers;
use kvferry_transfer::Codebook;

use super::link::Link;
use crate::traffic::Traffic;

/// What to plan for. Every number is positive.
#[derive(Debug, Clone)]
pub struct Plan {
    /// A hub name, a folder or a `config.json`.
    pub model: String,
    /// How its keys and values are stored.
    pub cache_dtype: CacheDtype,
    /// The requests.
    pub traffic: Traffic,
    /// Whether to simulate them together, or only give the figures of one request alone.
    pub simulate: bool,
    /// The link that each worker has.
    pub link: Link,
    /// The workers that send.
    pub prefill: Workers,
    /// The workers that receive.
    pub decode: Workers,
    /// The most time that the transfer may add to the first token, at the 99th percentile.
    pub budget_s: Option<f64>,
    /// What one rank reaches in a prefill.
    pub prefill_tflops: f64,
    /// The cores that code on each rank.
    pub cores: u32,
    /// Adds the calibrated codec.
    pub codebook: Option<Codebook>,
    /// Its transforms run on the GPU, so that the cores have only its entropy coder to run.
    pub transforms_on_gpu: bool,
}
