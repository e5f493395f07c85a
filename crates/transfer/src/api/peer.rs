use std::{fmt, net::SocketAddr, sync::Arc};

use super::{Claim, ClaimOptions, Pull, Transfer, claim::Order};
use crate::{
    Error, Result, Ticket, Transport,
    runtime::{PeerFacts, Shared},
};

/// A link to another engine. Clones share it, and it stays open until either side closes it.
#[derive(Clone)]
pub struct Peer {
    pub(super) shared: Arc<Shared>,
    pub(super) facts: Arc<PeerFacts>,
}

impl Peer {
    pub(super) fn new(shared: &Arc<Shared>, facts: Arc<PeerFacts>) -> Self {
        Self { shared: shared.clone(), facts }
    }

    /// The peer's [`Engine::id`](crate::Engine::id). It changes when the peer restarts.
    pub fn id(&self) -> u128 {
        self.facts.id
    }

    /// The other end of the control connection.
    pub fn address(&self) -> SocketAddr {
        self.facts.address
    }

    /// How pulls from this peer travel.
    pub fn transport(&self) -> Transport {
        self.facts.transport
    }

    /// False once the link has closed, which is for good: connect again.
    pub fn is_connected(&self) -> bool {
        self.facts.closed.get().is_none()
    }

    /// Pulls an offer that has one reader. Returns at once.
    pub fn pull(&self, ticket: Ticket, pull: Pull) -> Result<Transfer> {
        let order = Order::new(&[self], pull)?;
        // One step, so that the claim and the pull share a packet.
        let claims = self.shared.step(|state, now| {
            let claims = vec![Claim::open(self, ticket, &ClaimOptions::default(), state, now)?];
            order.place(&claims, state, now);
            Ok::<_, Error>(claims)
        })?;
        Ok(Transfer::new(claims, order.began))
    }

    /// Keeps an offer alive until there are pages to pull it into.
    pub fn claim(&self, ticket: Ticket) -> Result<Claim> {
        self.claim_with(ticket, &ClaimOptions::default())
    }

    /// Like [`Peer::claim`], for an offer that has several readers or is yet to be made.
    pub fn claim_with(&self, ticket: Ticket, options: &ClaimOptions) -> Result<Claim> {
        self.shared.step(|state, now| Claim::open(self, ticket, options, state, now))
    }

    /// Closes the link. Its open requests fail on both sides.
    pub fn close(&self) {
        self.shared.close(self.facts.link, Error::PeerLost("this side closed the link".into()));
    }

    pub(super) fn check_open(&self) -> Result<()> {
        self.facts.closed.get().map_or(Ok(()), |error| Err(error.clone()))
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (address, transport) = (self.address(), self.transport());
        f.debug_struct("Peer").field("address", &address).field("transport", &transport).finish()
    }
}
