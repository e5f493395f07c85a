//! The sender's offers: how they open, grow and are released.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    JobId, LinkId, Machine, Mark, Message, Output, Refusal, RequestId, StreamState, Time,
    readiness::Readiness, recent::Recent,
};
use crate::{
    Error, Layout, Result, Ticket,
    error::require,
    layout::{PageMap, SharedPages, TokenEnds},
};

/// Why an offer's pages are free again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Release {
    /// Every reader got its bytes.
    Delivered,
    /// A reader gave its claim up, or its request failed.
    Cancelled,
    /// No live reader was heard from for a whole lease.
    Expired,
    /// The link to a reader closed.
    PeerLost,
    /// The offer was taken back on this side.
    Withdrawn,
}

/// How an offer begins.
#[derive(Debug)]
pub(crate) enum OfferKind {
    Ready(PageMap),
    LayerByLayer(PageMap),
    Stream,
}

#[derive(Debug, Default)]
pub(super) struct Offers {
    pub open: BTreeMap<Ticket, Offer>,
    /// To tell a late reader what became of them.
    pub released: Recent<Refusal>,
    /// The claims on offers that are yet to be made.
    pub waiting: BTreeSet<(Ticket, LinkId, RequestId)>,
    /// The readers that have declined such an offer.
    pub declined: Recent<Readers>,
    /// The jobs inside their offer's pages, with how many threads each. These outlive the claim.
    inside: BTreeMap<JobId, (Ticket, u32)>,
}

/// The claims that must end before the release, and those that have.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Readers {
    pub expected: u32,
    pub ended: u32,
}

#[derive(Debug)]
pub(super) struct Offer {
    pub pages: SharedPages,
    pub only_for: Option<LinkId>,
    pub readiness: Readiness,
    /// On a stream: what its claims were last told.
    pub stream: Option<StreamState>,
    /// When it lapses if no claim holds it, and it no longer grows.
    pub expires: Time,
    pub claims: BTreeSet<(LinkId, RequestId)>,
    pub readers: Readers,
    pub outcome: Release,
    /// Set once it is over, while threads are still inside.
    pub closing: bool,
    /// Set from a restart until the threads have left the earlier pages.
    emptying: bool,
    threads_inside: u32,
}

impl Offer {
    pub fn is_growing(&self) -> bool {
        self.stream.is_some_and(|state| !state.finished)
    }

    /// Where its pages end for now. `None` if there will be no more.
    pub fn ends(&self) -> Option<TokenEnds> {
        self.is_growing().then(|| self.pages.read().ends())
    }

    fn lapses_at(&self) -> Option<Time> {
        (self.claims.is_empty() && !self.closing && !self.is_growing()).then_some(self.expires)
    }
}

impl Machine {
    /// With `only_for`, tells that peer.
    pub fn offer(
        &mut self,
        ticket: Ticket,
        kind: OfferKind,
        only_for: Option<LinkId>,
        now: Time,
    ) -> Result<()> {
        require!(!self.offers.open.contains_key(&ticket), "{ticket:?} already names an open offer");
        if self.offers.open.len() >= self.limits.max_requests {
            return Err(Error::Busy);
        }
        let (pages, is_ready, stream) = match kind {
            OfferKind::Ready(pages) => (pages.shared(), true, None),
            OfferKind::LayerByLayer(pages) => (pages.shared(), false, None),
            OfferKind::Stream => (SharedPages::default(), false, Some(StreamState::default())),
        };
        if let Some(link) = only_for {
            self.send(link, Message::Notice { ticket: ticket.0, spans: pages.read().spans() });
        }
        let (mut readiness, expires) = (Readiness::default(), now + self.limits.lease);
        if is_ready {
            readiness.add(&Mark::EVERYTHING);
            self.outputs.push_back(Output::Publish(ticket, pages.clone(), only_for));
        }
        self.wake_at(expires);
        let declined = self.offers.declined.remove(ticket).filter(|_| only_for.is_none());
        let offer = Offer {
            pages,
            only_for,
            readiness,
            stream,
            expires,
            claims: BTreeSet::new(),
            readers: declined.unwrap_or(Readers { expected: 1, ended: 0 }),
            outcome: declined.map_or(Release::Delivered, |_| Release::Cancelled),
            closing: false,
            emptying: false,
            threads_inside: 0,
        };
        self.offers.open.insert(ticket, offer);
        self.attach_waiting(ticket);
        self.close_if_read(ticket);
        Ok(())
    }

    /// Does nothing if the stream has ended.
    pub fn add_pages(&mut self, ticket: Ticket, layout: &Layout, pages: PageMap) -> Result<()> {
        let Some(offer) = self.live_offer(ticket) else { return Ok(()) };
        require!(offer.is_growing(), "the stream is finished, so no pages can be added");
        offer.pages.write().append(layout, pages)?;
        for (link, id) in offer.claims.clone() {
            self.grant(link, id);
        }
        self.tell_readers(ticket, false);
        Ok(())
    }

    /// The mark for these layers of the pages that the offer has now.
    pub fn mark_for(&self, ticket: Ticket, layers: u32) -> Mark {
        Mark { layers, ends: self.offers.open.get(&ticket).and_then(Offer::ends) }
    }

    /// This also renews the offer's lease.
    pub fn mark_ready(&mut self, ticket: Ticket, mark: &Mark, now: Time) {
        let expires = now + self.limits.lease;
        let Some(offer) = self.live_offer(ticket) else { return };
        offer.expires = expires;
        if offer.readiness.add(mark) {
            for (link, id) in offer.claims.clone() {
                self.open_pages(link, id, mark);
            }
            self.tell_readers(ticket, false);
        }
    }

    /// The stream has all its pages, and they are ready. Its lease starts.
    pub fn finish(&mut self, ticket: Ticket, now: Time) {
        let Some(offer) = self.live_offer(ticket).filter(|it| it.is_growing()) else { return };
        offer.readiness.add(&Mark::EVERYTHING);
        let (pages, only_for) = (offer.pages.clone(), offer.only_for);
        self.outputs.push_back(Output::Publish(ticket, pages, only_for));
        self.tell_readers(ticket, true);
        self.mark_ready(ticket, &Mark::EVERYTHING, now);
        self.wake_at(now + self.limits.lease);
        for (link, id) in self.offers.open[&ticket].claims.clone() {
            self.grant(link, id);
            self.open_pages(link, id, &Mark::EVERYTHING);
            self.confirm_if_due(link, id);
        }
    }

    /// Takes all pages back from a stream, which stays open, as do the claims on it.
    pub fn restart(&mut self, ticket: Ticket) {
        let Some(offer) = self.live_offer(ticket).filter(|it| it.stream.is_some()) else { return };
        (offer.pages, offer.readiness) = Default::default();
        (offer.stream, offer.emptying) = (Some(StreamState::default()), true);
        let claims = std::mem::take(&mut offer.claims);
        offer.claims.extend(claims.iter().map(|&(link, id)| (link, id.restarted())));
        self.outputs.push_back(Output::Retract(ticket));
        for (link, id) in claims {
            self.restart_claim(link, id);
        }
        self.release_if_unused(ticket);
    }

    pub fn withdraw(&mut self, ticket: Ticket) {
        self.close_offer(ticket, Release::Withdrawn);
    }

    fn live_offer(&mut self, ticket: Ticket) -> Option<&mut Offer> {
        self.offers.open.get_mut(&ticket).filter(|offer| !offer.closing)
    }

    /// Brings a stream's state up to date.
    fn tell_readers(&mut self, ticket: Ticket, finished: bool) {
        let layers = self.limits.layers;
        let Some(offer) = self.live_offer(ticket).filter(|it| it.is_growing()) else { return };
        let state = offer.readiness.state(&offer.pages.read().ends(), layers, finished);
        if offer.stream.replace(state) != Some(state) {
            for (link, id) in offer.claims.clone() {
                self.send(link, Message::Stream { id, state });
            }
        }
    }

    pub(super) fn close_if_read(&mut self, ticket: Ticket) {
        let Some(offer) = self.live_offer(ticket) else { return };
        let (outcome, lapses_at) = (offer.outcome, offer.lapses_at());
        if offer.claims.is_empty() && offer.readers.ended >= offer.readers.expected {
            self.close_offer(ticket, outcome);
        } else if let Some(due) = lapses_at {
            self.wake_at(due);
        }
    }

    pub(super) fn close_offers_for(&mut self, link: LinkId) {
        for ticket in self.offers_where(|offer| offer.only_for == Some(link)) {
            self.close_offer(ticket, Release::PeerLost);
        }
    }

    pub(super) fn expire_offers(&mut self, now: Time) {
        for ticket in self.offers_where(|offer| offer.lapses_at().is_some_and(|due| due <= now)) {
            self.close_offer(ticket, Release::Expired);
        }
        if let Some(due) = self.offers.open.values().filter_map(Offer::lapses_at).min() {
            self.wake_at(due);
        }
    }

    fn offers_where(&self, test: impl Fn(&Offer) -> bool) -> Vec<Ticket> {
        self.offers.open.iter().filter(|(_, offer)| test(offer)).map(|it| *it.0).collect()
    }

    fn close_offer(&mut self, ticket: Ticket, outcome: Release) {
        let Some(offer) = self.live_offer(ticket) else { return };
        (offer.closing, offer.outcome) = (true, outcome);
        let claims = std::mem::take(&mut offer.claims);
        self.outputs.push_back(Output::Retract(ticket));
        let why = match outcome {
            Release::Expired => Refusal::LeaseExpired,
            Release::Withdrawn => Refusal::Withdrawn,
            _ => Refusal::UnknownOffer,
        };
        for (link, id) in claims {
            self.refuse(link, id, why, outcome);
        }
        self.offers.released.insert(ticket, why);
        self.release_if_unused(ticket);
    }

    fn release_if_unused(&mut self, ticket: Ticket) {
        let offer = self.offers.open.get_mut(&ticket);
        let Some(offer) = offer.filter(|offer| offer.threads_inside == 0) else { return };
        if offer.closing {
            self.outputs.push_back(Output::Released(ticket, offer.outcome));
            self.offers.open.remove(&ticket);
        } else if std::mem::take(&mut offer.emptying) {
            self.outputs.push_back(Output::Emptied(ticket));
        }
    }

    pub(super) fn enter_offer(&mut self, job: JobId) -> bool {
        let claim = self.claim_mut(job.link, job.id).filter(|claim| claim.attached);
        let Some(ticket) = claim.map(|claim| claim.ticket) else { return false };
        let inside = self.offers.inside.entry(job).or_insert((ticket, 0));
        inside.1 += 1;
        self.offers.open.entry(inside.0).and_modify(|offer| offer.threads_inside += 1);
        true
    }

    pub(super) fn leave_offer(&mut self, job: JobId) {
        let Some((ticket, threads)) = self.offers.inside.remove(&job) else { return };
        if threads > 1 {
            self.offers.inside.insert(job, (ticket, threads - 1));
        }
        self.offers.open.entry(ticket).and_modify(|offer| offer.threads_inside -= 1);
        self.release_if_unused(ticket);
    }
}
