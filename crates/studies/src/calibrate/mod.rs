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
