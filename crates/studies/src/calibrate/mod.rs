//! Fits the calibrated codec to a model, with forward passes only.
//!
//! Noise in each layer's cache shows what an error there costs. Each layer's transforms are then
//! fitted in turn, and tried at several steps on passages that were held out. `native` runs the
//! model itself, and `hosted` has its caller do that.

mod caches;
mod fitting;
mod gains;
mod hosted;
mod native;
mod passages;
mod sensitivity;
mod shape;
mod transforms;
mod trial;

pub use hosted::{HostedCalibration, HostedModel, Observed};
use kvferry_codecs::calibrated::Facts;
pub use kvferry_codecs::calibrated::Rows;
pub use native::Calibrate;
pub use passages::{MOST_TOKENS, built_in_text};
pub use shape::{AttentionLayer, Shape};

use crate::profile::ProfileError;

/// Why a calibration was refused or failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum CalibrateError {
    #[error(transparent)]
    Input(#[from] ProfileError),
    #[error(transparent)]
    Model(#[from] kvferry_model::Error),
    #[error(
        "the texts have {tokens} tokens, and calibration needs at least {needed}; give more text, \
         or none to use the built-in mix"
    )]
    ShortText { tokens: usize, needed: usize },
    #[error("this model cannot be calibrated: {0}")]
    Unsuited(&'static str),
    #[error(
        "--tensor-parallel {degree} does not divide the model's {kv_heads} KV heads; choose one that does"
    )]
    Degree { degree: usize, kv_heads: usize },
    #[error(transparent)]
    Memory(#[from] kvferry_host::MemoryError),
    #[error(
        "the finest step that was tried still gives a KL of {0:.2e}; raise --max-kl, or use the lossless codec"
    )]
    TooStrict(f64),
    #[error("the model gave NaN or infinity; its weights are probably damaged")]
    NotFinite,
}

type Result<T> = std::result::Result<T, CalibrateError>;

/// A finished codebook.
#[derive(Debug, Clone)]
pub struct Calibration {
    /// What goes into the file.
    pub file: Vec<u8>,
    /// What the file says of itself.
    pub facts: Facts,
    /// The mean KL of `int4` on the same held-out passages.
    pub int4_kl: f64,
    /// Tokens in each passage's prompt.
    pub passage_tokens: usize,
    /// How many passages it was fitted to, and how many were held out.
    pub passages: [usize; 2],
}
