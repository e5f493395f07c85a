//! The receiver's half: claims, pulls and their deadlines.

use std::sync::{Arc, OnceLock};

use super::{
    Digest, JobId, LinkId, Machine, Message, Output, PullRequest, Queue, ReadBy, Refusal,
    RequestId, Time, Violation, Work,
    ranges::RangeSet,
    request::{LayerChecks, Pull, PullOrder, PullTimeline, Request},
    slice::Slicer,
};
use crate::{
    Cause, Error, Result, Ticket,
    layout::{PageMap, PageRun, Plan},
};

/// Heartbeats in one of the peer's leases: several may be late before it lapses.
const HEARTBEATS_PER_LEASE: u64 = 4;
/// How many of a link's ended claims are remembered.
const JUST_ENDED: usize = 64;

impl Machine {
    /// Asks the peer to keep an offer until this claim is pulled or cancelled.
    pub fn claim(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        readers: u32,
        wait: bool,
        now: Time,
    ) -> Result<RequestId> {
        let state = self.links.get_mut(&link);
        let state = state.ok_or_else(|| Cause::Other.peer_lost("the link is closed"))?;
        if self.requests.len() >= self.limits.max_requests {
            return Err(Error::Busy);
        }
        let due = now + state.terms.peer_lease / HEARTBEATS_PER_LEASE;
        state.next_heartbeat = due;
        self.wake_at(due);
        let id = self.next_request;
        self.next_request.0 += 1;
        self.requests
            .insert(id, Request { link, ticket, pull: None, failure: None, threads_inside: 0 });
        self.send(link, Message::Claim { id, ticket: ticket.0, readers, wait });
        Ok(id)
    }

    /// Starts the transfer of a claim. Does nothing if the claim has already ended.
    pub fn pull(&mut self, id: RequestId, order: PullOrder, now: Time) {
        let PullOrder { pages, selection, checksum, coding, deadline } = order;
        let Some(request) = self.requests.get_mut(&id).filter(|r| r.pull.is_none()) else { return };
        let (link, ticket, spans) = (request.link, request.ticket, pages.spans());
        let terms = &self.links[&link].terms;
        let Some(plan) = Plan::new(terms.inbound.clone(), &spans, &selection, coding.as_ref())
        else {
            return self.fail(id, Error::Invalid("the request is larger than any memory".into()));
        };
        let one_sided = terms.reads.is_some() && coding.is_none();
        // A checksum is the sender's to give, so such a pull has to ask anyway.
        let needs_no_answer = one_sided && !checksum && plan.pieces > 0;
        let job = JobId { link, id, sending: false };
        request.pull = Some(Pull {
            work: Arc::new(Work {
                job,
                plan: Arc::new(plan),
                pages,
                remote_pages: None,
                checksum,
                coding: coding.clone(),
                coder: OnceLock::new(),
            }),
            one_sided,
            slicer: None,
            published: None,
            cut_short: Vec::new(),
            layers: LayerChecks::default(),
            announced: RangeSet::default(),
            landed: RangeSet::default(),
            announced_bytes: 0,
            digest: Digest::default(),
            deadline,
            asked_at: now,
            first_seen_at: None,
            landed_at: None,
            sender_waited: None,
        });
        self.wake_at(deadline);
        let request = PullRequest { spans, selection, one_sided, checksum, coding };
        self.send(link, Message::Pull { id, request });
        if needs_no_answer {
            self.read_if_published(link, id, ticket);
        }
        self.verify_if_landed(link, id, now);
    }

    /// Ends a claim with `error` and tells the peer. Waits for nothing that the peer must do.
    pub fn fail(&mut self, id: RequestId, error: Error) {
        let Some(request) = self.requests.get_mut(&id).filter(|r| r.failure.is_none()) else {
            return;
        };
        request.failure = Some(error);
        let (link, ticket) = (request.link, request.ticket);
        if let Some(slicer) = request.pull.take().and_then(|pull| pull.slicer) {
            self.dequeue(&slicer);
        }
        self.send(link, Message::Cancel { id });
        self.remember_ended(link, ticket);
        self.report_if_unused(id);
    }

    pub(super) fn on_grant(
        &mut self,
        link: LinkId,
        id: RequestId,
        runs: Vec<PageRun>,
        layers: u32,
    ) -> std::result::Result<(), Violation> {
        if self.pull_on(link, id).is_none_or(|pull| pull.published.is_some()) {
            return Ok(());
        }
        self.begin_read(link, id, runs, layers)
            .ok_or(Violation("a grant that does not suit the pull"))
    }

    /// Starts a pull without waiting for its grant, if the sender has published the offer.
    fn read_if_published(&mut self, link: LinkId, id: RequestId, ticket: Ticket) -> Option<()> {
        let state = self.links.get(&link).filter(|it| !it.just_ended.contains(&ticket))?;
        let (generation, runs) = state.terms.directory.as_ref()?.find(ticket)?;
        self.begin_read(link, id, runs, u32::MAX)?;
        self.pull_on(link, id).map(|pull| pull.published = Some((ticket, generation)))
    }

    /// `None` unless the pull waits for the sender's pages, and these cover it.
    fn begin_read(
        &mut self,
        link: LinkId,
        id: RequestId,
        runs: Vec<PageRun>,
        layers: u32,
    ) -> Option<()> {
        let remote = PageMap::from_runs(&self.links[&link].terms.inbound.source, runs).ok()?;
        let pull = self.pull_on(link, id).filter(|it| it.one_sided && it.slicer.is_none())?;
        let Work { job, plan, pages, checksum, .. } = &*pull.work;
        let (job, plan, pages, checksum) = (*job, plan.clone(), pages.clone(), *checksum);
        plan.covered_by(&remote).then_some(())?;
        let queue = match self.links[&link].terms.reads {
            Some(ReadBy::Reader) => Queue::Reader(link),
            _ => self.choose_queue(plan.bytes, Queue::Local),
        };
        let (remote_pages, coder) = (Some(remote), OnceLock::new());
        let work = Work { job, plan, pages, remote_pages, checksum, coding: None, coder };
        self.pull_on(link, id)?.slicer = Some(Slicer::new(work, queue));
        self.on_ready(link, id, layers);
        Some(())
    }

    pub(super) fn on_ready(&mut self, link: LinkId, id: RequestId, layers: u32) {
        if let Some(slicer) = self.pull_on(link, id).and_then(|pull| pull.slicer.as_mut())
            && slicer.open(layers)
        {
            let (queue, job) = (slicer.queue, slicer.work.job);
            self.enqueue(queue, job);
        }
    }

    pub(super) fn on_refuse(&mut self, link: LinkId, id: RequestId, why: Refusal) {
        if self.requests.get(&id).is_some_and(|request| request.link == link) {
            self.fail(id, why.into());
        }
    }

    /// A second pull of a ticket must fare as if the sender had heard of the first one's end.
    fn remember_ended(&mut self, link: LinkId, ticket: Ticket) {
        if let Some(state) = self.links.get_mut(&link).filter(|it| it.terms.directory.is_some()) {
            state.just_ended.truncate(JUST_ENDED - 1);
            state.just_ended.push_front(ticket);
        }
    }

    pub(super) fn succeed(&mut self, id: RequestId, landed: Time, confirmed: Time) {
        let Some(Request { link, ticket, pull: Some(pull), .. }) = self.requests.remove(&id) else {
            return;
        };
        self.remember_ended(link, ticket);
        let (asked, first_seen) = (pull.asked_at, pull.first_seen_at.unwrap_or(landed));
        // Between hosts only durations compare: the pull's flight, then the sender's wait.
        let started = match (&pull.sender_waited, self.links[&link].terms.one_way) {
            (None, _) => first_seen,
            (Some(waited), None) => waited.end,
            (Some(waited), Some(flight)) => {
                (asked + flight).saturating_add(waited.end.saturating_sub(waited.start))
            }
        };
        let timeline = PullTimeline {
            bytes: pull.work.plan.bytes,
            wire_bytes: if pull.work.coding.is_some() {
                pull.announced_bytes
            } else {
                pull.work.plan.bytes
            },
            asked,
            started: started.min(first_seen).max(asked),
            landed,
            confirmed,
            sender_started: pull.sender_waited.map(|waited| waited.end),
        };
        self.outputs.push_back(Output::Ended(id, Ok(timeline)));
    }

    pub(super) fn reader_slicer(&mut self, job: JobId, now: Time) -> Option<&mut Slicer> {
        let pull = self.pull_on(job.link, job.id)?;
        pull.first_seen_at.get_or_insert(now);
        pull.slicer.as_mut()
    }

    /// Fails overdue pulls, and renews the leases of the links that still have claims.
    pub(super) fn expire_requests(&mut self, now: Time) {
        let open = self.requests.iter().filter(|(_, request)| request.failure.is_none());
        let open = open.map(|(&id, r)| (id, r.link, r.pull.as_ref().map(|pull| pull.deadline)));
        for (id, link, deadline) in open.collect::<Vec<_>>() {
            match deadline {
                Some(deadline) if deadline <= now => {
                    self.fail(id, Error::DeadlineExceeded);
                    continue;
                }
                Some(deadline) => self.wake_at(deadline),
                None => {}
            }
            let Some(state) = self.links.get_mut(&link) else { continue };
            if state.next_heartbeat <= now {
                state.next_heartbeat = now + state.terms.peer_lease / HEARTBEATS_PER_LEASE;
                self.outputs.push_back(Output::Send(link, Message::Heartbeat));
            }
            let due = state.next_heartbeat;
            self.wake_at(due);
        }
    }

    /// Whether the request is open and has not failed.
    pub fn is_wanted(&self, id: RequestId) -> bool {
        self.requests.get(&id).is_some_and(|request| request.failure.is_none())
    }

    pub(super) fn enter_request(&mut self, id: RequestId) -> bool {
        let request = self.requests.get_mut(&id).filter(|request| request.failure.is_none());
        request.map(|request| request.threads_inside += 1).is_some()
    }

    pub(super) fn leave_request(&mut self, id: RequestId) {
        self.requests.entry(id).and_modify(|request| request.threads_inside -= 1);
        self.report_if_unused(id);
    }

    fn report_if_unused(&mut self, id: RequestId) {
        if let Some(Request { failure: Some(error), threads_inside: 0, .. }) =
            self.requests.get(&id)
        {
            self.outputs.push_back(Output::Ended(id, Err(error.clone())));
            self.requests.remove(&id);
        }
    }

    /// A live pull, if it belongs to the link that names it.
    pub(super) fn pull_on(&mut self, link: LinkId, id: RequestId) -> Option<&mut Pull> {
        self.requests.get_mut(&id).filter(|request| request.link == link)?.pull.as_mut()
    }
}
