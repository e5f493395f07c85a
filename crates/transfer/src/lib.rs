//! Moves paged KV caches between processes and hosts, from pool to pool with no staging copy.
//!
//! Each worker rank has one [`Engine`], which registers its [`Pool`]s and their [`Layout`] once.
//! The sender makes an [`Offer`] of some [`Pages`] under a [`Ticket`] and hands the ticket over by
//! any means. The receiver picks pages of its own and pulls.
//!
//! ```
//! use kvferry_transfer::{Config, Engine, PagedCache, Pages, Pool, Pull, Release, Ticket};
//!
//! // 2 layers, 4 KV heads of 128 bf16 values, 8 pages of 16 tokens: 16 KiB a page and region.
//! let layout = PagedCache::new(2, 4, 256, 8).layout("my-model", "bf16")?;
//! let (source, target) = (Pool::shared(layout.pool_bytes(0))?, Pool::shared(layout.pool_bytes(0))?);
//! let prefill = Engine::new(Config::default(), layout.clone(), [source.clone()])?;
//! let decode = Engine::new(Config::default(), layout, [target.clone()])?;
//!
//! source.write(5 * 16384, b"keys")?;
//! let ticket = Ticket::random();
//! let offer = prefill.offer(ticket, [Pages::new([5, 2])])?;
//!
//! let peer = decode.connect(&prefill.local_addr().to_string())?;
//! let receipt = peer.pull(ticket, Pull::new([Pages::new([0, 7])]))?.wait()?;
//!
//! let mut landed = [0; 4];
//! target.read(0, &mut landed)?;
//! assert_eq!((&landed, receipt.bytes), (b"keys", 2 * 4 * 16384));
//! assert_eq!(offer.wait(), Release::Delivered);
//! # Ok::<(), kvferry_transfer::Error>(())
//! ```
//!
//! # Guarantees
//! - Every pull ends by its deadline, in a [`Receipt`] or a named [`Error`].
//! - A receipt, or a layer that is reported ready, means that every byte of it landed while the
//!   sender's lease held. No clock is trusted for that.
//! - Once a pull is reported over, or its [`Transfer`] is dropped, nothing writes to its pages.
//! - An offer is released exactly once, with a [`Release`] that says why.
//!
//! A cache that is still being computed is a [`Stream`].
//!
//! To wait without blocking, await a [`Transfer`] or an [`Offer`], or use a [`CompletionQueue`].
//!
//! The engine runs on Linux. The `tls` feature adds encryption.

mod api;
mod config;
mod error;
mod layout;
mod link;
mod log;
mod memory;
mod os;
mod payload;
mod protocol;
mod runtime;
mod sync;
mod ticket;
mod transport;

pub use api::{
    Capabilities, Claim, ClaimOptions, Completion, CompletionQueue, Connecting, Engine, Notice,
    Offer, OfferOptions, Outcome, Peer, Pull, Receipt, Stream, Transfer,
};
#[cfg(feature = "tls")]
pub use config::Tls;
pub use config::{Config, Ucx};
pub use error::{Cause, Error, Reason, Result};
pub use kvferry_codecs::{
    Codebook, CodebookError, Codec, Content, Guide, HeadDemand, UnknownCodec,
};
pub use layout::{Layout, PageOrder, PagedCache, Pages, Region};
pub use link::PROTOCOL_VERSION;
pub use memory::{CudaStream, Pool};
pub use protocol::{Release, StreamState};
pub use ticket::Ticket;
pub use transport::Transport;

#[doc(hidden)]
pub use config::transforms;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use protocol::fuzzing;

#[cfg(feature = "copy-stage")]
#[doc(hidden)]
pub use memory::copy_stage;
