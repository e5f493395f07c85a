//! What to hand off, and how.

use std::path::PathBuf;

use crate::codec::NamedCodec;
use crate::{TextOptions, TextSource};

/// What to hand off.
#[derive(Debug, Clone)]
pub struct Handoff {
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
}
