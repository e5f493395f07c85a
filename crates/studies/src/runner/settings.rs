//! Which runner takes a model, and how.

use kvferry_kernels::Precision;
use serde::Deserialize;

/// The two runners.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// kvferry's own forward pass, on the CPU.
    Native,
    /// The Python library.
    Transformers,
}

/// How to run a model.
#[derive(Clone, Debug)]
pub struct Settings {
    /// A hub name or a folder.
    pub model: String,
    /// `None` is the native pass wherever that can run the model.
    pub runner: Option<Kind>,
    /// Whether it runs on a GPU.
    pub cuda: bool,
    /// The arithmetic of the forward pass.
    pub precision: Precision,
    /// Whether weights are rounded to NF4.
    pub nf4: bool,
    /// Tokens that pass through a layer at once; at least 1.
    pub chunk: usize,
}

impl Settings {
    /// The default of `chunk`.
    pub const CHUNK: usize = 2048;

    /// On the CPU, with the defaults.
    pub fn new(model: &str, precision: Precision) -> Self {
        let chunk = Self::CHUNK;
        Self { model: model.into(), runner: None, cuda: false, precision, nf4: false, chunk }
    }
}
