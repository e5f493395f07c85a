//! The threads that drive the protocol, and the lock under which they do.
//!
//! The express worker serves the listener, all control connections, the timers and small requests,
//! so a small request crosses no thread inside an engine. Bulk workers move the large ones. Any
//! thread, the caller's included, may step the state machine.

mod acceptor;
mod copying;
mod failover;
mod gpu_events;
mod lifecycle;
mod link;
mod links;
mod liveness;
mod mailbox;
mod metrics;
mod notices;
mod peer;
mod readiness;
mod requests;
mod state;
mod status;
mod worker;

pub(crate) use acceptor::{MAX_HANDSHAKES, serve};
pub(crate) use peer::PeerInfo;
pub(crate) use requests::ClaimParameters;
pub(crate) use state::EngineRuntime;
pub(crate) use status::{OfferStatus, RequestStatus, Signal, WaitMode};
