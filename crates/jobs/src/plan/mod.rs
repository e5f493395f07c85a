//! What a transfer would take, from a model's config and a link's speed.

mod codecs;
mod model;

use std::path::Path;

use kvferry_model::Source;
use kvferry_results::plan::{CodecPlan, PlanResult};
use kvferry_results::{Content, Document, ReadError};
use kvferry_transfer::{Codebook, Codec};

use self::model::Shape;

/// The payload's share of a TCP link with 1,500-byte frames.
const GOODPUT: f64 = 1448.0 / 1514.0;

/// Why no plan can be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum PlanError {
    #[error(transparent)]
    Model(#[from] kvferry_model::Error),
    #[error("config.json: {0}")]
    Config(String),
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(
        "{0} must hold transfer timings of one transport and layout without a codec, as \
         `kvferry bench` writes them"
    )]
    NoLink(String),
    #[error("the codebook is for {0:?}, whose cache has another shape; calibrate this model")]
    OtherCodebook(String),
}

/// What a request costs on a link.
#[derive(Debug, Clone, Copy)]
pub struct Link {
    fixed_s: f64,
    bytes_per_s: f64,
}

impl Link {
    /// A link of this nominal speed.
    pub fn rated(gigabits_per_s: f64) -> Self {
        Self { fixed_s: 0.0, bytes_per_s: gigabits_per_s * 1e9 / 8.0 * GOODPUT }
    }

    /// The link on which a transfer file was measured.
    pub fn measured(path: &Path) -> Result<Self, PlanError> {
        let document = Document::read(path)?;
        let fit = match &document.content {
            Content::Transfer(result) => kvferry_report::raw_link(result),
            _ => None,
        };
        let (fixed_s, bytes_per_s) = fit.ok_or(PlanError::NoLink(document.name))?;
        Ok(Self { fixed_s, bytes_per_s })
    }
}

/// What to plan for. Every number is positive.
#[derive(Debug, Clone)]
pub struct Plan {
    /// A hub name, a folder or a `config.json`.
    pub model: String,
    /// Tokens in the prompt.
    pub tokens: u64,
    /// The link.
    pub link: Link,
    /// Requests a second.
    pub rate: f64,
    /// What the decode worker would reach in a prefill of its own.
    pub prefill_tflops: f64,
    /// The cores that code on each side.
    pub cores: u32,
    /// Adds the calibrated codec.
    pub codebook: Option<Codebook>,
}

impl Plan {
    /// Reads the config, times the codecs briefly on this CPU, and does the sums.
    pub fn run(&self) -> Result<PlanResult, PlanError> {
        let shape = Shape::read(Source::config_json_of(&self.model)?).map_err(PlanError::Config)?;
        let Link { fixed_s, bytes_per_s } = self.link;
        let (cache_bytes, state_bytes) = (shape.cache_bytes(self.tokens), shape.state_bytes);
        let recompute_s = shape.prefill_flops(self.tokens) / (self.prefill_tflops * 1e12);
        let nominal_gbit = |bytes_per_s: f64| bytes_per_s * 8.0 / 1e9 / GOODPUT;

        if let Some(other) = self.codebook.as_ref().filter(|it| !shape.is_described_by(it.facts()))
        {
            return Err(PlanError::OtherCodebook(other.facts().model.clone()));
        }
        let codecs = Codec::UNIFORM.into_iter().chain([Codec::Calibrated]).filter_map(|codec| {
            let cost = match codec {
                Codec::Calibrated => codecs::measure_calibrated(self.codebook.as_ref()?),
                _ => codecs::measure(&codec, shape.content, shape.cell_bytes)?,
            };
            let bytes = cache_bytes / cost.ratio + state_bytes;
            let coding_s = cache_bytes / (cost.bytes_per_s * f64::from(self.cores));
            let transfer_s = fixed_s + coding_s.max(bytes / bytes_per_s);
            let spare_s = recompute_s - fixed_s;
            Some(CodecPlan {
                codec: codec.to_string(),
                bytes: bytes.round() as u64,
                transfer_s,
                recompute_is_quicker: recompute_s < transfer_s,
                recompute_below_gbit: (spare_s > coding_s).then(|| nominal_gbit(bytes / spare_s)),
                pays_below_gbit: (coding_s > 0.0)
                    .then(|| nominal_gbit((cache_bytes + state_bytes) / coding_s)),
                link_for_rate_gbit: nominal_gbit(bytes * self.rate),
            })
        });
        Ok(PlanResult {
            format_version: 1,
            model: self.model.clone(),
            cache: shape.describe(),
            tokens: self.tokens,
            bytes_per_token: shape.bytes_per_token() as u64,
            state_bytes: state_bytes as u64,
            bytes: (cache_bytes + state_bytes) as u64,
            link_gb_per_s: bytes_per_s / 1e9,
            link_fixed_s: fixed_s,
            requests_per_s: self.rate,
            prefill_tflops: self.prefill_tflops,
            recompute_s,
            codec_cores: self.cores,
            codecs: codecs.collect(),
        })
    }
}
