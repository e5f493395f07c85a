//! The calibrated codec: a transform code that is fitted to one model.
//!
//! It takes RoPE off the keys, turns each token's keys and values into a basis in which an error
//! costs the same in every direction, predicts them from the layer before and from a similar token,
//! rounds what is left, and entropy-codes that. `docs/formats/codebook.md` has the arithmetic and the
//! formats.

mod block;
mod chain;
mod code;
mod codebook;
pub(crate) mod entropy;
mod file;
mod groups;
mod references;
mod rotation;
mod rows;
#[cfg(feature = "samples")]
pub mod samples;
mod synthetic;
mod transform;

pub use block::{Block, SINK_TOKENS};
pub use chain::Chain;
pub use code::Quantised;
pub(crate) use code::Segment;
pub use codebook::{Codebook, Facts, Layer, LayerFacts};
pub use entropy::{decode_symbols, encode_symbols};
pub use file::{CodebookError, FORMAT_VERSION, to_file};
pub use groups::group_heads;
pub use references::Reference;
pub use rotation::{Rope, Rotation};
pub use rows::Rows;
pub use synthetic::Synthetic;
pub use transform::Matrices;
