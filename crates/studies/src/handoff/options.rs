//! What to hand off, and how.

use std::path::PathBuf;

use kvferry_kernels::{Context, Precision};

use crate::codec::NamedCodec;
use crate::profile::ProfileOptions;
use crate::{Result, TextOptions, TextSource};

/// What to hand off.
#[derive(Debug, Clone)]
pub struct Handoff {
    /// A hub name or a folder.
    pub model: String,
    /// Each has a prompt, and what follows it.
    pub texts: Vec<TextSource>,
    /// How to read them.
    pub reading: TextOptions,
    /// Tokens in the prompt; at least 1.
    pub ctx: usize,
    /// What each cache goes through; at least one. The first is streamed during the prefill.
    pub codecs: Vec<NamedCodec>,
    /// For the calibrated codec.
    pub codebook: Option<PathBuf>,
    /// The arithmetic of both processes.
    pub precision: Precision,
}

pub(super) fn forward_options(precision: Precision) -> Result<kvferry_model::Options> {
    let context = Context::new(precision)?;
    Ok(kvferry_model::Options { context, chunk: ProfileOptions::CHUNK, nf4: false })
}
