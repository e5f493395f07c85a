//! Checkpoints, tokenizers and the forward pass. Internal to kvferry: no stable API.
//!
//! The steps grow in cost, so that every refusal comes before the long work:
//!
//! 1. [`Source::resolve`] finds a folder or a hub repository.
//! 2. [`Source::config`] and [`Source::tokenizer`] read its small files.
//! 3. [`Model::open`] fetches the weights and checks every tensor's name, type and shape.
//! 4. [`Model::prefill`] runs the prompt through one layer at a time, on the current rayon pool.
//!
//! For a handoff, [`Model::prefill_cache`] gives away each layer's cache and a [`Decoder`] takes it.

mod architectures;
mod blocks;
mod checkpoint;
mod config;
mod decoder;
mod error;
mod layerwise;
mod model;
mod options;
mod prefill;
mod source;
mod text;

pub use blocks::{Head, LayerCache};
pub use checkpoint::{fingerprint, fingerprint_like};
pub use config::{Cache, CacheDtype, CellContent, Config, LayerKind, Part, Span};
pub use decoder::Decoder;
pub use error::{Error, Result};
pub use layerwise::{LoadedLayer, Projections, Sequence};
pub use model::Model;
pub use options::Options;
pub use prefill::{AttentionInputs, Observer, Resume, Timing};
pub use source::{Download, Source};
pub use text::{ChatTemplate, Conversation, Tokenizer};
