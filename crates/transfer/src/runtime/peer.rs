//! What is known of the peer of one link.

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use crate::{Error, Result, Transport, layout::Route, os::fork::Process, protocol::LinkId};

/// What a handle knows of its peer. It outlives the link, and so holds none of its resources.
#[derive(Debug)]
pub(crate) struct PeerInfo {
    pub(super) link: LinkId,
    pub(super) token: u128,
    pub id: u128,
    pub address: SocketAddr,
    pub transport: Transport,
    /// Another network namespace counts as another host.
    pub leaves_host: bool,
    pub encrypted: bool,
    /// Whether the peer can send slices, which a codec needs.
    pub takes_slices: bool,
    /// Whether those pass through the reader, and not through lanes.
    pub(super) reader_carries_slices: bool,
    pub shares_codebook: bool,
    /// Whether a caller that waits for a pull can speed it up by copying.
    pub caller_can_copy: bool,
    pub clock_origin: u64,
    pub inbound: Arc<Route>,
    pub(super) process: Process,
    pub(super) closed: OnceLock<Error>,
}

impl PeerInfo {
    pub fn check_open(&self) -> Result<()> {
        if !self.process.is_current() {
            return Err(Error::Forked);
        }
        self.closed.get().map_or(Ok(()), |error| Err(error.clone()))
    }
}
