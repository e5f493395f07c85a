//! Lets the calibrated codec's transforms run outside the engine, as in torch. The
//! engine then handles only symbols. The Python package implements this.

use std::{io, ops::Range};

pub use kvferry_codecs::calibrated::{Block, Quantised};

/// The keys, or the values, of some tokens and heads. Offsets and strides are in bytes.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Cells {
    pub pool: u32,
    /// What their region holds.
    pub content: crate::Content,
    /// Of each token's first head.
    pub offsets: Vec<u64>,
    pub head_stride: u64,
    pub channel_stride: u64,
}

/// Any number of the engine's threads may use this at once.
pub trait Transforms: Send + Sync {
    /// Called for each layer when the engine starts.
    fn prepare(&self, layer: u32, heads: Range<u32>) -> io::Result<()>;

    /// It must not block, and nor may its chain's drop.
    fn start_chain(&self) -> Box<dyn ExternalChain>;
}

/// Takes one range of tokens through the layers. `cells` are the keys and the values, which a call
/// may touch only until it returns. A call that fails leaves the chain as it was.
pub trait ExternalChain: Send {
    /// Reads the cells.
    fn quantise(&mut self, layer: u32, block: &Block, cells: [Cells; 2]) -> io::Result<Quantised>;

    /// Writes the cells.
    fn reconstruct(
        &mut self,
        layer: u32,
        block: &Block,
        cells: [Cells; 2],
        quantised: &Quantised,
    ) -> io::Result<()>;
}
