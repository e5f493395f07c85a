//! The sender's half: offers, the claims on them, and their leases.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use kvferry_codecs::Coding;

use super::{
    Digest, JobId, LinkId, Machine, Message, Output, PullRequest, Queue, Refusal, RequestId, Time,
    Violation, Work,
    offers::{Claim, Offer, Pull, Release},
    ranges::RangeSet,
    slice::Slicer,
};
use crate::{
    Error, Result, Ticket,
    error::require,
    layout::{PageMap, Plan},
};

/// How many released tickets are remembered, to tell a late reader what became of them.
const REMEMBERED_RELEASES: usize = 4096;
/// Bounds the memory that one peer's pulls can take. Those with few token ranges need no count.
const MAX_SPANS_PER_LINK: usize = 1 << 18;
const FEW_SPANS: usize = 64;

impl Machine {
    /// Opens an offer whose layers below `layers` are ready. With `only_for`, tells that peer.
    pub fn offer(
        &mut self,
        ticket: Ticket,
        pages: Arc<PageMap>,
        layers: u32,
        only_for: Option<LinkId>,
        now: Time,
    ) -> Result<()> {
        require!(!self.offers.open.contains_key(&ticket), "{ticket:?} already names an open offer");
        if self.offers.open.len() >= self.limits.max_requests {
            return Err(Error::Busy);
        }
        if let Some(link) = only_for {
            self.send(link, Message::Notice { ticket: ticket.0, spans: pages.spans() });
        }
        if layers == u32::MAX {
            self.outputs.push_back(Output::Publish(ticket, pages.clone(), only_for));
        }
        let expires = now + self.limits.lease;
        self.wake_at(expires);
        let offer = Offer {
            pages,
            only_for,
            layers,
            expires,
            claims: BTreeSet::new(),
            readers: 1,
            ended: 0,
            outcome: Release::Delivered,
            closing: false,
            threads_inside: 0,
        };
        self.offers.open.insert(ticket, offer);
        let early = self.claims_where(|_, claim| claim.ticket == ticket && !claim.attached);
        // All attach before any starts, so that a refused one cannot release the others' offer.
        let attached: Vec<_> = early.into_iter().filter(|&(l, id)| self.attach(l, id)).collect();
        for (link, id) in attached {
            self.start(link, id);
        }
        Ok(())
    }

    /// The layers below `layers` are final. This also renews the offer's lease.
    pub fn mark_ready(&mut self, ticket: Ticket, layers: u32, now: Time) {
        let Some(offer) = self.offers.open.get_mut(&ticket) else { return };
        offer.expires = now + self.limits.lease;
        offer.layers = offer.layers.max(layers);
        for (link, id) in offer.claims.clone() {
            if self.pull_mut(link, id).is_some_and(|pull| pull.one_sided) {
                self.send(link, Message::Ready { id, layers });
            }
            self.open_layers(link, id, layers);
        }
    }

    pub fn withdraw(&mut self, ticket: Ticket) {
        self.close_offer(ticket, Release::Withdrawn);
    }

    pub(super) fn on_claim(
        &mut self,
        link: LinkId,
        id: RequestId,
        ticket: Ticket,
        readers: u32,
        wait: bool,
        now: Time,
    ) -> std::result::Result<(), Violation> {
        let Some(state) = self.links.get_mut(&link) else { return Ok(()) };
        let claim = Claim { ticket, readers, attached: false, pull: None };
        if state.claims.contains_key(&id) {
            return Err(Violation("a claim number that is in use"));
        }
        state.claims.insert(id, claim);
        if state.claims.len() > self.limits.max_requests {
            self.refuse(link, id, Refusal::Busy, Release::Cancelled);
            return Ok(());
        }
        self.wake_at(now + self.limits.lease);
        if self.offers.open.contains_key(&ticket) {
            self.attach(link, id);
        } else if let Some(why) = self.why_gone(ticket).or((!wait).then_some(Refusal::UnknownOffer))
        {
            self.refuse(link, id, why, Release::Cancelled);
        }
        Ok(())
    }

    pub(super) fn on_pull(
        &mut self,
        link: LinkId,
        id: RequestId,
        PullRequest { spans, selection, one_sided, checksum, coding }: PullRequest,
        now: Time,
    ) -> std::result::Result<(), Violation> {
        let Some(state) = self.links.get_mut(&link) else { return Ok(()) };
        if spans.len() > FEW_SPANS {
            let pulls = state.claims.values().filter_map(|claim| claim.pull.as_ref());
            if pulls.map(|pull| pull.plan.span_count()).sum::<usize>() > MAX_SPANS_PER_LINK {
                self.refuse(link, id, Refusal::Busy, Release::Cancelled);
                return Ok(());
            }
        }
        let Some(claim) = state.claims.get_mut(&id) else { return Ok(()) };
        let ours = &state.terms.outbound.source;
        let codable =
            coding.as_ref().is_none_or(|it| !one_sided && ours.codec_conflict(it).is_none());
        let needs_codebook = coding.as_ref().is_some_and(Coding::needs_codebook);
        if !codable || (needs_codebook && !state.terms.shares_codebook) {
            self.refuse(link, id, Refusal::Uncodable, Release::Cancelled);
            return Ok(());
        }
        let plan = Plan::new(state.terms.outbound.clone(), &spans, &selection, coding.as_ref())
            .filter(|_| claim.pull.is_none() && (state.terms.peer_reads || !one_sided))
            .ok_or(Violation("a pull that does not suit the link"))?;
        claim.pull = Some(Pull {
            plan: Arc::new(plan),
            one_sided,
            checksum,
            coding,
            asked: now,
            started: None,
            slicer: None,
            sent: Vec::new(),
            summed: RangeSet::default(),
            digest: Digest::default(),
            check: None,
            done: false,
        });
        self.start(link, id);
        Ok(())
    }

    /// Binds a claim to its open offer, or refuses it.
    fn attach(&mut self, link: LinkId, id: RequestId) -> bool {
        let claim = self.links.get_mut(&link).and_then(|state| state.claims.get_mut(&id));
        let Some(claim) = claim else { return false };
        let ticket = claim.ticket;
        let offer = self.offers.open.get_mut(&ticket);
        let Some(offer) = offer.filter(|o| !o.closing && o.only_for.is_none_or(|to| to == link))
        else {
            let why = self.why_gone(ticket).unwrap_or(Refusal::UnknownOffer);
            self.refuse(link, id, why, Release::Cancelled);
            return false;
        };
        claim.attached = true;
        offer.readers = offer.readers.max(claim.readers);
        offer.claims.insert((link, id));
        true
    }

    /// Begins to serve a claim, once it has both its offer and its pull.
    fn start(&mut self, link: LinkId, id: RequestId) {
        let Some(claim) = self.claim_mut(link, id).filter(|claim| claim.attached) else { return };
        let Some(pull) = &claim.pull else { return };
        let (plan, one_sided, checksum) = (pull.plan.clone(), pull.one_sided, pull.checksum);
        let (ticket, coding) = (claim.ticket, pull.coding.clone());
        let Offer { pages, layers, .. } = &self.offers.open[&ticket];
        let (pages, layers) = (pages.clone(), *layers);
        if !plan.covered_by(&pages) {
            return self.refuse(link, id, Refusal::NotOffered, Release::Cancelled);
        }
        if one_sided {
            self.send(link, Message::Grant { id, pages: pages.runs().to_vec(), layers });
        }
        if checksum || !one_sided {
            let queue = self.choose_queue(plan.bytes, |class| {
                if one_sided { Queue::Local(class) } else { Queue::Wire(link, class) }
            });
            let job = JobId { link, id, sending: true };
            let (remote_pages, coder) = (None, OnceLock::new());
            let work = Work { job, plan, pages, remote_pages, checksum, coding, coder };
            if let Some(pull) = self.pull_mut(link, id) {
                pull.slicer = Some(Slicer::new(work, queue));
            }
            self.open_layers(link, id, layers);
        }
        // A pull of nothing may have said `Done` or `Check` before its offer was made.
        self.confirm_if_due(link, id);
    }

    fn open_layers(&mut self, link: LinkId, id: RequestId, layers: u32) {
        if let Some(slicer) = self.pull_mut(link, id).and_then(|pull| pull.slicer.as_mut())
            && slicer.open(layers)
        {
            let (queue, job) = (slicer.queue, slicer.work.job);
            self.enqueue(queue, job);
        }
    }

    pub(super) fn sender_slicer(&mut self, job: JobId, now: Time) -> Option<&mut Slicer> {
        let pull = self.pull_mut(job.link, job.id)?;
        pull.started.get_or_insert(now);
        pull.slicer.as_mut()
    }

    fn refuse(&mut self, link: LinkId, id: RequestId, why: Refusal, outcome: Release) {
        self.send(link, Message::Refuse { id, why });
        self.end_claim(link, id, outcome);
    }

    pub(super) fn end_claim(&mut self, link: LinkId, id: RequestId, outcome: Release) {
        let Some(state) = self.links.get_mut(&link) else { return };
        let Some(claim) = state.claims.remove(&id) else { return };
        let renewed_until = state.last_heard + self.limits.lease;
        if let Some(slicer) = claim.pull.and_then(|pull| pull.slicer) {
            self.dequeue(&slicer);
        }
        let offer = self.offers.open.get_mut(&claim.ticket);
        let Some(offer) = offer.filter(|offer| claim.attached && !offer.closing) else { return };
        offer.claims.remove(&(link, id));
        offer.ended += 1;
        offer.expires = offer.expires.max(renewed_until);
        if offer.outcome == Release::Delivered {
            offer.outcome = outcome;
        }
        let (outcome, expires) = (offer.outcome, offer.expires);
        if offer.claims.is_empty() && offer.ended >= offer.readers {
            self.close_offer(claim.ticket, outcome);
        } else {
            self.wake_at(expires);
        }
    }

    /// Ends the claims of a link that has closed, and the offers that only it could have read.
    pub(super) fn drop_claims_of(&mut self, link: LinkId) {
        for (link, id) in self.claims_where(|on, _| on == link) {
            self.end_claim(link, id, Release::PeerLost);
        }
        for ticket in self.offers_where(|offer| offer.only_for == Some(link)) {
            self.close_offer(ticket, Release::PeerLost);
        }
    }

    pub(super) fn expire_leases(&mut self, now: Time) {
        let lease = self.limits.lease;
        let lapses = |machine: &Self, link| machine.links[&link].last_heard + lease;
        for (link, id) in self.claims_where(|link, _| lapses(self, link) <= now) {
            self.refuse(link, id, Refusal::LeaseExpired, Release::Expired);
        }
        for ticket in self.offers_where(|offer| offer.claims.is_empty() && offer.expires <= now) {
            self.close_offer(ticket, Release::Expired);
        }
        let claimed = self.links.values().filter(|link| !link.claims.is_empty());
        let unclaimed = self.offers.open.values().filter(|o| o.claims.is_empty() && !o.closing);
        let due = claimed.map(|link| link.last_heard + lease).chain(unclaimed.map(|o| o.expires));
        if let Some(due) = due.min() {
            self.wake_at(due);
        }
    }

    fn close_offer(&mut self, ticket: Ticket, outcome: Release) {
        let Some(offer) = self.offers.open.get_mut(&ticket).filter(|o| !o.closing) else { return };
        (offer.closing, offer.outcome) = (true, outcome);
        self.outputs.push_back(Output::Retract(ticket));
        let why = match outcome {
            Release::Expired => Refusal::LeaseExpired,
            Release::Withdrawn => Refusal::Withdrawn,
            _ => Refusal::UnknownOffer,
        };
        for (link, id) in std::mem::take(&mut offer.claims) {
            self.refuse(link, id, why, outcome);
        }
        if self.offers.released.len() == REMEMBERED_RELEASES {
            self.offers.released.pop_front();
        }
        self.offers.released.push_back((ticket, why));
        self.release_if_unused(ticket);
    }

    fn release_if_unused(&mut self, ticket: Ticket) {
        if let Some(&Offer { closing: true, threads_inside: 0, outcome, .. }) =
            self.offers.open.get(&ticket)
        {
            self.offers.open.remove(&ticket);
            self.outputs.push_back(Output::Released(ticket, outcome));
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

    fn why_gone(&self, ticket: Ticket) -> Option<Refusal> {
        self.offers.released.iter().rfind(|gone| gone.0 == ticket).map(|gone| gone.1)
    }

    pub(super) fn claim_mut(&mut self, link: LinkId, id: RequestId) -> Option<&mut Claim> {
        self.links.get_mut(&link)?.claims.get_mut(&id)
    }

    pub(super) fn pull_mut(&mut self, link: LinkId, id: RequestId) -> Option<&mut Pull> {
        self.claim_mut(link, id)?.pull.as_mut()
    }

    fn claims_where(&self, test: impl Fn(LinkId, &Claim) -> bool) -> Vec<(LinkId, RequestId)> {
        let all = self.links.iter().flat_map(|(&link, l)| l.claims.iter().map(move |c| (link, c)));
        all.filter(|(link, claim)| test(*link, claim.1))
            .map(|(link, claim)| (link, *claim.0))
            .collect()
    }

    fn offers_where(&self, test: impl Fn(&Offer) -> bool) -> Vec<Ticket> {
        self.offers
            .open
            .iter()
            .filter(|(_, offer)| test(offer))
            .map(|(&ticket, _)| ticket)
            .collect()
    }
}
