//! The threads that drive the protocol.
//!
//! The express worker serves the listener, all control connections, the timers and small requests,
//! so a small request crosses no thread inside an engine. Bulk workers move the large ones. Any
//! thread, the caller's included, may step the state machine through [`Shared::step`].

mod acceptor;
mod coder;
mod control;
mod digest;
mod fabric;
mod inbound;
mod lane;
mod local;
mod mailbox;
mod metrics;
mod outbound;
mod shared;
mod spin;
mod watch;
mod worker;

pub(crate) use local::LocalWork;
pub(crate) use shared::{PeerFacts, RequestStatus, Shared, State};
pub(crate) use watch::Watch;
pub(crate) use worker::start;

use std::io;

/// Turns "try again later" into `None`.
fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
