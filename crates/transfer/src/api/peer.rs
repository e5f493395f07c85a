use std::{fmt, net::SocketAddr, sync::Arc};

use super::{Claim, ClaimOptions, Pull, Transfer};
use crate::{
    Result, Ticket, Transport,
    error::require,
    os::{clock, host},
    protocol::PullOrder,
    runtime::{ClaimParameters, Core, OpenClaim, PeerInfo},
};

const MAX_MESSAGE_BYTES: usize = 1 << 20;

/// A link to another engine. Clones share it, and it stays open until either side closes it.
#[derive(Clone)]
pub struct Peer {
    pub(super) core: Arc<Core>,
    pub(super) info: Arc<PeerInfo>,
}

impl Peer {
    pub(super) fn new(core: &Arc<Core>, info: Arc<PeerInfo>) -> Self {
        Self { core: core.clone(), info }
    }

    /// The peer's [`Engine::id`](crate::Engine::id). It changes when the peer restarts.
    pub fn id(&self) -> u128 {
        self.info.id
    }

    /// The other end of the connection that began the link.
    pub fn address(&self) -> SocketAddr {
        self.info.address
    }

    /// How pulls from this peer travel. Those with a codec take UCX if both sides use it, or else TCP.
    pub fn transport(&self) -> Transport {
        self.info.transport
    }

    /// Whether payload over TCP is encrypted: by TLS, or with the secret because a proxy or an
    /// address translation stands between the engines.
    pub fn is_encrypted(&self) -> bool {
        self.info.encrypted
    }

    /// Whether [`Peer::transport`] crosses a network with nothing but TCP's 16-bit checksum, which
    /// misses errors at the volumes of a cache. Pulls should then set [`Pull::checksum`].
    pub fn needs_checksum(&self) -> bool {
        self.info.leaves_host
            && match self.info.transport {
                Transport::Tcp => !self.info.encrypted,
                Transport::Ucx => host::rdma_ports().is_empty(),
                _ => false,
            }
    }

    /// False once the link has closed, which is for good: connect again.
    pub fn is_connected(&self) -> bool {
        self.info.check_open().is_ok()
    }

    /// Pulls an offer that has one reader. Returns at once.
    pub fn pull(&self, ticket: Ticket, pull: Pull) -> Result<Transfer> {
        let began = clock::now();
        let order = pull.orders(&self.core.context, &[&self.info], began)?.pop();
        Ok(Transfer::new(vec![self.open_claim(ticket, &ClaimOptions::default(), order)?], began))
    }

    /// Keeps an offer alive until there are pages to pull it into.
    pub fn claim(&self, ticket: Ticket) -> Result<Claim> {
        self.claim_with(ticket, &ClaimOptions::default())
    }

    /// Like [`Peer::claim`], for an offer that has several readers or is yet to be made.
    pub fn claim_with(&self, ticket: Ticket, options: &ClaimOptions) -> Result<Claim> {
        self.open_claim(ticket, options, None).map(Claim)
    }

    /// Sends up to 1 MiB to the peer's [`Engine::next_message`](crate::Engine::next_message), and
    /// returns at once. Messages arrive in order, unless the link closes first.
    pub fn send_message(&self, bytes: impl Into<Vec<u8>>) -> Result<()> {
        let bytes = bytes.into();
        require!(
            bytes.len() <= MAX_MESSAGE_BYTES,
            "a message has at most 1 MiB; offer pages for more"
        );
        self.core.send_message(&self.info, bytes)
    }

    /// Closes the link. Its open requests fail on both sides.
    pub fn close(&self) {
        self.core.disconnect(&self.info);
    }

    fn open_claim(
        &self,
        ticket: Ticket,
        &ClaimOptions { readers, wait_for_offer }: &ClaimOptions,
        order: Option<PullOrder>,
    ) -> Result<OpenClaim> {
        require!(readers > 0, "readers must be at least 1");
        let terms = ClaimParameters { ticket, readers, wait_for_offer };
        OpenClaim::new(&self.core, &self.info, terms, order)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (address, transport) = (self.address(), self.transport());
        f.debug_struct("Peer").field("address", &address).field("transport", &transport).finish()
    }
}
