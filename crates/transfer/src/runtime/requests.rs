//! What the handles ask for: offers, claims and pulls.

use std::sync::Arc;

use super::{
    EngineRuntime, OfferStatus, PeerInfo, RequestStatus,
    state::{Request, State},
};
use crate::{Error, Result, Ticket, layout::PageMap, os::clock::Time, protocol::PullOrder};

/// Which offer to claim, and how.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ClaimParameters {
    pub ticket: Ticket,
    pub readers: u32,
    pub wait_for_offer: bool,
}

/// A claim, and its share of a pull.
type Placement<'a> = (&'a RequestStatus, PullOrder);

impl EngineRuntime {
    /// Opens an offer whose layers below `layers` are ready.
    pub fn offer(
        &self,
        ticket: Ticket,
        pages: Arc<PageMap>,
        layers: u32,
        push_to: Option<&PeerInfo>,
    ) -> Result<Arc<OfferStatus>> {
        self.check_process()?;
        let status = Arc::new(OfferStatus::new(ticket));
        self.step(|state, now| {
            if state.shut_down {
                return Err(Error::ShutDown);
            }
            push_to.map_or(Ok(()), PeerInfo::check_open)?;
            state.machine.offer(ticket, pages, layers, push_to.map(|peer| peer.link), now)?;
            state.offers.insert(ticket, status.clone());
            Ok(status)
        })
    }

    pub fn mark_ready(&self, offer: &OfferStatus, layers: u32) {
        self.step_unless_forked(|state, now| {
            if state.is_open(offer) {
                state.machine.mark_ready(offer.ticket, layers, now);
            }
        });
    }

    pub fn withdraw(&self, offer: &OfferStatus) {
        self.step_unless_forked(|state, _| {
            if state.is_open(offer) {
                state.machine.withdraw(offer.ticket);
            }
        });
    }

    /// With an order, the claim and its pull share a packet.
    pub fn claim(
        &self,
        peer: &PeerInfo,
        terms: ClaimParameters,
        order: Option<PullOrder>,
    ) -> Result<Arc<RequestStatus>> {
        self.check_process()?;
        let pulls = order.is_some();
        let status = self.step(|state, now| {
            peer.check_open()?;
            let ClaimParameters { ticket, readers, wait_for_offer } = terms;
            let id = state.machine.claim(peer.link, ticket, readers, wait_for_offer, now)?;
            let status = Arc::new(RequestStatus::new(id));
            state.requests.insert(id, Request { status: status.clone(), siblings: Vec::new() });
            order.into_iter().for_each(|order| state.machine.pull(id, order, now));
            Ok::<_, Error>(status)
        })?;
        if pulls {
            self.expect_answer();
        }
        Ok(status)
    }

    /// Starts the parts of one pull, which fail together.
    pub fn pull(&self, parts: Vec<Placement<'_>>) -> Result<()> {
        self.check_process()?;
        self.step(|state, now| state.place(parts, now));
        self.expect_answer();
        Ok(())
    }

    pub fn cancel(&self, request: &RequestStatus) {
        self.step_unless_forked(|state, _| state.machine.fail(request.id, Error::Cancelled));
    }

    /// From now on the request's layers are verified, and reported, as they land.
    pub fn watch_layers(&self, request: &RequestStatus) {
        if request.begin_watching_layers() {
            self.step_unless_forked(|state, _| state.machine.watch_layers(request.id));
        }
    }

    fn step_unless_forked(&self, input: impl FnOnce(&mut State, Time)) {
        if self.process.is_current() {
            self.step(input);
        }
    }

    /// Wakes the express worker while a request is in flight, so that it is up for the answer.
    fn expect_answer(&self) {
        self.mailboxes.wake_express();
    }
}

impl State {
    /// The offer's ticket may since have been used for another.
    fn is_open(&self, offer: &OfferStatus) -> bool {
        self.offers.get(&offer.ticket).is_some_and(|open| std::ptr::eq(&**open, offer))
    }

    fn place(&mut self, parts: Vec<Placement<'_>>, now: Time) {
        let ids: Vec<_> = parts.iter().map(|part| part.0.id).collect();
        if !ids.iter().all(|id| self.requests.contains_key(id)) {
            // The error of the claim that has ended is the one that the transfer reports.
            return ids.into_iter().for_each(|id| self.machine.fail(id, Error::Cancelled));
        }
        for (status, order) in parts {
            self.requests.entry(status.id).and_modify(|it| it.siblings.clone_from(&ids));
            self.machine.pull(status.id, order, now);
        }
    }
}
