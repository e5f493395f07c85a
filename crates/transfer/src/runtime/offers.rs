//! What the handle of an offer asks for.

use std::sync::Arc;

use super::{Core, OfferStatus, PeerInfo};
use crate::{Error, Result, Ticket, layout::PageMap, os::clock::Time, protocol::Machine};

#[derive(Clone)]
pub(crate) struct OpenOffer {
    core: Arc<Core>,
    pub status: Arc<OfferStatus>,
}

impl OpenOffer {
    /// Opens an offer whose layers below `layers` are ready.
    pub fn new(
        core: &Arc<Core>,
        ticket: Ticket,
        pages: Arc<PageMap>,
        layers: u32,
        push_to: Option<&PeerInfo>,
    ) -> Result<Self> {
        core.check_process()?;
        let status = Arc::new(OfferStatus::new(ticket));
        core.step(|state, now| {
            if state.shut_down {
                return Err(Error::ShutDown);
            }
            push_to.map_or(Ok(()), PeerInfo::check_open)?;
            state.machine.offer(ticket, pages, layers, push_to.map(|peer| peer.link), now)?;
            state.offers.insert(ticket, status.clone());
            Ok(Self { core: core.clone(), status })
        })
    }

    pub fn mark_ready(&self, layers: u32) {
        self.step(|machine, ticket, now| machine.mark_ready(ticket, layers, now));
    }

    pub fn withdraw(&self) {
        self.step(|machine, ticket, _| machine.withdraw(ticket));
    }

    /// Does nothing once the offer is released, since its ticket may then name another.
    fn step(&self, input: impl FnOnce(&mut Machine, Ticket, Time)) {
        let ticket = self.status.ticket;
        self.core.step_unless_forked(|state, now| {
            if state.offers.get(&ticket).is_some_and(|open| Arc::ptr_eq(open, &self.status)) {
                input(&mut state.machine, ticket, now);
            }
        });
    }
}
