//! The peers' claims on the sender's offers, their pulls, and their leases.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use kvferry_codecs::Coding;

use super::{
    Digest, JobId, LaneId, LinkId, Machine, Mark, Message, PullRequest, Queue, Refusal, Release,
    RequestId, Time, Violation, Work, offers::Readers, ranges::RangeSet, slice::Slicer,
};
use crate::{
    Ticket,
    layout::{Plan, TokenEnds},
};

/// Bounds the memory that one peer's pulls can take. Those with few token ranges are always served.
const MAX_SPANS_PER_LINK: usize = 1 << 18;
const FEW_SPANS: usize = 64;

#[derive(Debug)]
pub(super) struct Claim {
    id: RequestId,
    pub ticket: Ticket,
    readers: u32,
    /// False while it waits for its offer to be made.
    pub attached: bool,
    pub pull: Option<Pull>,
}

#[derive(Debug)]
pub(super) struct Pull {
    pub plan: Arc<Plan>,
    pub one_sided: bool,
    pub checksum: bool,
    coding: Option<Coding>,
    pub asked: Time,
    pub started: Option<Time>,
    /// Up to here the offer is known to have the pages that the pull needs.
    granted: TokenEnds,
    /// Absent when this side has nothing to do: the reader copies, and wants no checksum.
    pub slicer: Option<Slicer>,
    /// With failover, each slice that was sent: its lane, its number on that lane, and its pieces.
    pub sent: Vec<(LaneId, u64, Range<u64>)>,
    /// The pieces that this side has sent or summed.
    pub handled: RangeSet,
    pub digest: Digest,
    /// The layers that the reader has asked about, until it is answered.
    pub check: Option<u32>,
    pub done: bool,
    pub confirmed: bool,
}

impl Machine {
    pub(super) fn on_claim(
        &mut self,
        link: LinkId,
        id: RequestId,
        ticket: Ticket,
        readers: u32,
        wait: bool,
        now: Time,
    ) -> Result<(), Violation> {
        let Some(state) = self.links.get_mut(&link) else { return Ok(()) };
        if id != id.claim() || state.claims.contains_key(&id) {
            return Err(Violation("a claim number that is in use"));
        }
        state.claims.insert(id, Claim { id, ticket, readers, attached: false, pull: None });
        if state.claims.len() > self.limits.max_requests {
            self.refuse(link, id, Refusal::Busy, Release::Cancelled);
            return Ok(());
        }
        self.wake_at(now + self.limits.lease);
        let is_known =
            self.offers.open.contains_key(&ticket) || self.offers.released.get(ticket).is_some();
        if wait && !is_known {
            self.offers.waiting.insert((ticket, link, id));
        } else {
            self.attach(link, id);
        }
        Ok(())
    }

    pub(super) fn on_pull(
        &mut self,
        link: LinkId,
        id: RequestId,
        PullRequest { spans, selection, one_sided, checksum, coding }: PullRequest,
        now: Time,
    ) -> Result<(), Violation> {
        let Some(state) = self.links.get_mut(&link) else { return Ok(()) };
        let claim = state.claims.get_mut(&id.claim());
        let Some(claim) = claim.filter(|claim| claim.id == id) else { return Ok(()) };
        if spans.len() > FEW_SPANS && state.pulled_spans > MAX_SPANS_PER_LINK {
            self.refuse(link, id, Refusal::Busy, Release::Cancelled);
            return Ok(());
        }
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
        state.pulled_spans += plan.span_count();
        claim.pull = Some(Pull {
            plan: Arc::new(plan),
            one_sided,
            checksum,
            coding,
            asked: now,
            started: None,
            granted: TokenEnds::new(),
            slicer: None,
            sent: Vec::new(),
            handled: RangeSet::default(),
            digest: Digest::default(),
            check: None,
            done: false,
            confirmed: false,
        });
        self.start(link, id);
        Ok(())
    }

    pub(super) fn on_decline(&mut self, link: LinkId, id: RequestId) {
        let claim = self.claim_mut(link, id).filter(|claim| !claim.attached);
        if let Some(&mut Claim { ticket, readers, .. }) = claim {
            let Readers { expected, ended } =
                self.offers.declined.remove(ticket).unwrap_or_default();
            let readers =
                Readers { expected: expected.max(readers), ended: ended.saturating_add(1) };
            self.offers.declined.insert(ticket, readers);
        }
        self.end_claim(link, id, Release::Cancelled);
    }

    pub(super) fn attach_waiting(&mut self, ticket: Ticket) {
        let all =
            (ticket, LinkId(0), RequestId(0))..=(ticket, LinkId(u64::MAX), RequestId(u64::MAX));
        let waiting: Vec<_> = self.offers.waiting.extract_if(all, |_| true).collect();
        // All attach before any starts, so that a refused one cannot release the others' offer.
        let attached: Vec<_> = waiting.into_iter().filter(|it| self.attach(it.1, it.2)).collect();
        attached.into_iter().for_each(|(_, link, id)| self.start(link, id));
    }

    /// Binds a claim to its open offer, or refuses it.
    fn attach(&mut self, link: LinkId, id: RequestId) -> bool {
        let claim = self.links.get_mut(&link).and_then(|state| state.claims.get_mut(&id));
        let Some(claim) = claim else { return false };
        let offer = self.offers.open.get_mut(&claim.ticket);
        let Some(offer) = offer.filter(|o| !o.closing && o.only_for.is_none_or(|to| to == link))
        else {
            let why = self.offers.released.get(claim.ticket).copied();
            self.refuse(link, id, why.unwrap_or(Refusal::UnknownOffer), Release::Cancelled);
            return false;
        };
        claim.attached = true;
        offer.readers.expected = offer.readers.expected.max(claim.readers);
        offer.claims.insert((link, id));
        if let Some(state) = offer.stream {
            self.send(link, Message::Stream { id, state });
        }
        true
    }

    /// Begins to serve a claim, once it has both its offer and its pull.
    fn start(&mut self, link: LinkId, id: RequestId) {
        self.grant(link, id);
        let Some(claim) = self.claim_mut(link, id).filter(|claim| claim.attached) else { return };
        let Some(pull) = &claim.pull else { return };
        let (plan, one_sided, checksum) = (pull.plan.clone(), pull.one_sided, pull.checksum);
        let (ticket, coding) = (claim.ticket, pull.coding.clone());
        let offer = &self.offers.open[&ticket];
        let (pages, marks) = (offer.pages.clone(), offer.readiness.marks().to_vec());
        if checksum || !one_sided {
            let queue = self.choose_queue(&plan, |class| {
                if one_sided { Queue::Local(class) } else { Queue::Wire(link, class) }
            });
            let job = JobId { link, id, sending: true };
            let (remote_pages, coder) = (None, OnceLock::new());
            let work = Work { job, plan, pages, remote_pages, checksum, coding, coder };
            if let Some(pull) = self.pull_mut(link, id) {
                pull.slicer = Some(Slicer::new(Arc::new(work), queue));
            }
        }
        marks.iter().for_each(|mark| self.open_pages(link, id, mark));
        // A pull of nothing may have said `Done` or `Check` before its offer was made.
        self.confirm_if_due(link, id);
    }

    /// Refuses the pull unless the offer's new pages have the tokens that it needs among them. Tells
    /// a reader that copies where they are.
    pub(super) fn grant(&mut self, link: LinkId, id: RequestId) {
        let Some(state) = self.links.get_mut(&link) else { return };
        let claim = state.claims.get_mut(&id.claim()).filter(|claim| claim.attached);
        let Some(Claim { ticket, pull: Some(pull), .. }) = claim else { return };
        let offer = &self.offers.open[ticket];
        let (ends, pages) = (offer.ends(), offer.pages.read());
        let needed = pull.plan.spans_between(&pull.granted, ends.as_ref());
        let is_covered = needed.iter().all(|span| pages.covers(span));
        let runs = pull.one_sided.then(|| pages.around(&state.terms.outbound.source, &needed));
        pull.granted.extend(ends.into_iter().flatten());
        drop(pages);
        if !is_covered {
            self.refuse(link, id, Refusal::NotOffered, Release::Cancelled);
        } else if let Some(pages) = runs.filter(|runs| !runs.is_empty()) {
            self.send(link, Message::Grant { id, pages });
        }
    }

    pub(super) fn open_pages(&mut self, link: LinkId, id: RequestId, mark: &Mark) {
        let Some(pull) = self.pull_mut(link, id) else { return };
        let woken =
            pull.slicer.as_mut().and_then(|it| it.open(mark).then_some((it.queue, it.work.job)));
        if pull.one_sided {
            self.send(link, Message::Ready { id, mark: mark.clone() });
        }
        woken.into_iter().for_each(|(queue, job)| self.enqueue(queue, job));
    }

    pub(super) fn sender_slicer(&mut self, job: JobId, now: Time) -> Option<&mut Slicer> {
        let pull = self.pull_mut(job.link, job.id)?;
        pull.started.get_or_insert(now);
        pull.slicer.as_mut()
    }

    pub(super) fn restart_claim(&mut self, link: LinkId, id: RequestId) {
        let Some(claim) = self.claim_mut(link, id) else { return };
        claim.id = id.restarted();
        let pull = claim.pull.take();
        self.end_pull(link, pull);
        self.send(link, Message::Restart { id });
    }

    pub(super) fn refuse(&mut self, link: LinkId, id: RequestId, why: Refusal, outcome: Release) {
        self.send(link, Message::Refuse { id, why });
        self.end_claim(link, id, outcome);
    }

    /// Whether or not its reader has heard of a restart.
    pub(super) fn end_claim(&mut self, link: LinkId, id: RequestId, outcome: Release) {
        let Some(state) = self.links.get_mut(&link) else { return };
        let Some(Claim { id, ticket, attached, pull, .. }) = state.claims.remove(&id.claim())
        else {
            return;
        };
        let renewed_until = state.last_heard + self.limits.lease;
        self.end_pull(link, pull);
        self.offers.waiting.remove(&(ticket, link, id));
        let offer = self.offers.open.get_mut(&ticket);
        let Some(offer) = offer.filter(|offer| attached && !offer.closing) else { return };
        offer.claims.remove(&(link, id));
        offer.readers.ended = offer.readers.ended.saturating_add(1);
        offer.expires = offer.expires.max(renewed_until);
        if offer.outcome == Release::Delivered {
            offer.outcome = outcome;
        }
        self.close_if_read(ticket);
    }

    fn end_pull(&mut self, link: LinkId, pull: Option<Pull>) {
        let Some(Pull { plan, slicer, .. }) = pull else { return };
        self.links.entry(link).and_modify(|state| state.pulled_spans -= plan.span_count());
        slicer.iter().for_each(|slicer| self.dequeue(slicer));
    }

    pub(super) fn end_claims_of(&mut self, link: LinkId) {
        self.claims_of(link).into_iter().for_each(|id| self.end_claim(link, id, Release::PeerLost));
    }

    /// A claim lapses when its link has been silent for a lease.
    pub(super) fn expire_claims(&mut self, now: Time) {
        let claimed = self.links.iter().filter(|(_, state)| !state.claims.is_empty());
        let lapses = claimed.map(|(&link, state)| (link, state.last_heard + self.limits.lease));
        for (link, due) in Vec::from_iter(lapses) {
            if now < due {
                self.wake_at(due);
                continue;
            }
            for id in self.claims_of(link) {
                self.refuse(link, id, Refusal::LeaseExpired, Release::Expired);
            }
        }
    }

    fn claims_of(&self, link: LinkId) -> Vec<RequestId> {
        self.links.get(&link).iter().flat_map(|state| state.claims.keys()).copied().collect()
    }

    /// `None` too if `id` is from before a restart.
    pub(super) fn claim_mut(&mut self, link: LinkId, id: RequestId) -> Option<&mut Claim> {
        self.links.get_mut(&link)?.claims.get_mut(&id.claim()).filter(|claim| claim.id == id)
    }

    pub(super) fn pull_mut(&mut self, link: LinkId, id: RequestId) -> Option<&mut Pull> {
        self.claim_mut(link, id)?.pull.as_mut()
    }
}
