//! The threads that drive the protocol, and the lock under which they do.
//!
//! The express worker serves the listener, all control connections, the timers and small requests,
//! so a small request crosses no thread inside an engine. Bulk workers move the large ones. Any
//! thread, the caller's included, may step the state machine through the [`Core`]. The other parts
//! keep their own state.

mod acceptor;
mod claims;
mod connector;
mod copying;
mod core;
mod failover;
mod gpu_marks;
mod inbox;
mod lifecycle;
mod link;
mod liveness;
mod mailbox;
mod metrics;
mod offers;
mod peer;
mod status;
mod worker;

pub(crate) use self::core::Core;
pub(crate) use claims::{ClaimParameters, OpenClaim};
pub(crate) use connector::Connector;
pub(crate) use gpu_marks::GpuMarks;
pub(crate) use lifecycle::EngineRuntime;
pub(crate) use offers::OpenOffer;
pub(crate) use peer::PeerInfo;
pub(crate) use status::{RequestStatus, Signal, WaitMode};
