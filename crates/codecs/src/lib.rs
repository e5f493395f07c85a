//! Shrinks pages of a KV cache: pages in, bytes out.
//!
//! A [`Codec`] is what a user picks, and a [`Coding`] is what it comes to for one request. A
//! [`Piece`] is cut into blocks, each a few tokens of one head, and each block says how it was
//! coded. `docs/codecs.md` has the formats. The [`calibrated`] codec instead takes whole layers.
//!
//! This crate is internal. `kvferry-transfer` re-exports what is promised to users.

mod block;
pub mod calibrated;
mod codec;
mod error;
pub mod gpu;
mod guide;
mod piece;
mod splitmix;
mod storage;

pub use calibrated::{Codebook, CodebookError};
pub use codec::{Codec, Coding, Content, UnknownCodec};
pub use error::Damaged;
pub use guide::{Guide, HeadDemand};
pub use piece::Piece;
pub use splitmix::splitmix64;
