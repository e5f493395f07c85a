//! The receiver's half: claims, pulls and their deadlines.

use std::sync::{Arc, OnceLock};

use super::{
    Digest, JobId, LinkId, Machine, Mark, Message, Output, PullRequest, Queue, ReadBy, Refusal,
    RequestId, StreamState, Time, Violation, Work,
    ranges::RangeSet,
    request::{LayerChecks, Pull, PullOrder, PullTimeline, Request},
    slice::Slicer,
};
use crate::{
    Cause, Error, Result, Ticket,
    layout::{PageMap, PageRun, Plan, SharedPages, TokenEnds},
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
        let request = Request {
            id,
            link,
            ticket,
            order: None,
            pull: None,
            progress_at: now,
            finished_at: None,
            watches_layers: false,
            failure: None,
            threads_inside: 0,
        };
        self.requests.insert(id, request);
        self.send(link, Message::Claim { id, ticket: ticket.0, readers, wait });
        Ok(id)
    }

    /// Starts the transfer of a claim. Does nothing if the claim has already ended.
    pub fn pull(&mut self, id: RequestId, order: PullOrder, now: Time) {
        let Some(request) = self.requests.get_mut(&id).filter(|r| r.order.is_none()) else {
            return;
        };
        (request.order, request.progress_at) = (Some((order, now)), now);
        request.due().into_iter().for_each(|due| self.wake_at(due));
        self.send_pull_if_due(id);
    }

    /// What a thread still writes for an earlier pull must not land on top of this one's bytes.
    fn send_pull_if_due(&mut self, id: RequestId) {
        let Some(request) = self.requests.get(&id.claim()) else { return };
        let Request {
            id,
            link,
            ticket,
            order: Some((ref order, _)),
            pull: None,
            failure: None,
            threads_inside: 0,
            progress_at,
            ..
        } = *request
        else {
            return;
        };
        let (pages, selection, coding) =
            (order.pages.clone(), order.selection.clone(), order.coding.clone());
        let (terms, spans, checksum) =
            (&self.links[&link].terms, pages.read().spans(), order.checksum);
        let Some(plan) = Plan::new(terms.inbound.clone(), &spans, &selection, coding.as_ref())
        else {
            return self.fail(id, Error::Invalid("the request is larger than any memory".into()));
        };
        let reads = terms.reads.filter(|_| coding.is_none());
        let queue = reads.map(|by| match by {
            ReadBy::Reader => Queue::Reader(link),
            ReadBy::Workers => self.choose_queue(&plan, Queue::Local),
        });
        // A checksum is the sender's to give, so such a pull has to ask anyway.
        let needs_no_answer = reads.is_some() && !checksum && plan.pieces > 0;
        let work = Arc::new(Work {
            job: JobId { link, id, sending: false },
            plan: Arc::new(plan),
            pages,
            remote_pages: reads.map(|_| SharedPages::default()),
            checksum,
            coding: coding.clone(),
            coder: OnceLock::new(),
        });
        let pull = Pull {
            slicer: queue.map(|queue| Slicer::new(work.clone(), queue)),
            work,
            covered: TokenEnds::new(),
            published: None,
            cut_short: Vec::new(),
            layers: LayerChecks::default(),
            announced: RangeSet::default(),
            landed: RangeSet::default(),
            announced_bytes: 0,
            digest: Digest::default(),
            confirmation: None,
            first_seen_at: None,
            landed_at: None,
            sender_waited: None,
        };
        self.requests.entry(id.claim()).and_modify(|request| request.pull = Some(pull));
        let request =
            PullRequest { spans, selection, one_sided: reads.is_some(), checksum, coding };
        self.send(link, Message::Pull { id, request });
        if needs_no_answer {
            self.read_if_published(link, id, ticket);
        }
        self.verify_if_landed(link, id, progress_at);
    }

    /// Ends a claim with `error` and tells the peer. Waits for nothing that the peer must do.
    pub fn fail(&mut self, id: RequestId, error: Error) {
        self.end_request(id, error, Message::Cancel { id });
    }

    /// Cancels a claim so that it counts as one of its offer's readers, even if that comes later.
    pub fn decline(&mut self, id: RequestId) {
        self.end_request(id, Error::Cancelled, Message::Decline { id });
    }

    fn end_request(&mut self, id: RequestId, error: Error, message: Message) {
        let Some(request) = self.requests.get_mut(&id.claim()).filter(|r| r.failure.is_none())
        else {
            return;
        };
        request.failure = Some(error);
        let (link, ticket) = (request.link, request.ticket);
        if let Some(slicer) = request.pull.take().and_then(|pull| pull.slicer) {
            self.dequeue(&slicer);
        }
        self.send(link, message);
        self.remember_ended(link, ticket);
        self.report_if_unused(id.claim());
    }

    pub(super) fn on_grant(
        &mut self,
        link: LinkId,
        id: RequestId,
        runs: Vec<PageRun>,
    ) -> std::result::Result<(), Violation> {
        let theirs = self.links[&link].terms.inbound.source.clone();
        let Some(pull) = self.pull_on(link, id).filter(|it| it.published.is_none()) else {
            return Ok(());
        };
        let add = |pages: &SharedPages| {
            pages.write().append(&theirs, PageMap::from_runs(&theirs, runs).ok()?).ok()
        };
        pull.work
            .remote_pages
            .as_ref()
            .and_then(add)
            .ok_or(Violation("a grant that does not suit the pull"))
    }

    pub(super) fn on_ready(
        &mut self,
        link: LinkId,
        id: RequestId,
        mark: &Mark,
    ) -> std::result::Result<(), Violation> {
        let Some(pull) = self.pull_on(link, id).filter(|it| it.published.is_none()) else {
            return Ok(());
        };
        let needed = pull.work.plan.spans_between(&pull.covered, mark.ends.as_ref());
        let pages = pull.work.remote_pages.as_ref();
        if !pages.is_some_and(|pages| needed.iter().all(|span| pages.read().covers(span))) {
            return Err(Violation("pages that are ready, and were not granted"));
        }
        pull.covered.extend(needed.iter().map(|span| (span.group, span.tokens.end)));
        self.open_for_reading(link, id, mark);
        Ok(())
    }

    /// Starts a pull without waiting for its grant, if the sender has published the offer.
    fn read_if_published(&mut self, link: LinkId, id: RequestId, ticket: Ticket) -> Option<()> {
        let state = self.links.get(&link).filter(|it| !it.just_ended.contains(&ticket))?;
        let (generation, runs) = state.terms.directory.as_ref()?.find(ticket)?;
        let pages = PageMap::from_runs(&state.terms.inbound.source, runs).ok()?;
        let pull = self.pull_on(link, id)?;
        let needed = pull.work.plan.spans_between(&TokenEnds::new(), None);
        needed.iter().all(|span| pages.covers(span)).then_some(())?;
        *pull.work.remote_pages.as_ref()?.write() = pages;
        pull.published = Some((ticket, generation));
        self.open_for_reading(link, id, &Mark::EVERYTHING);
        Some(())
    }

    fn open_for_reading(&mut self, link: LinkId, id: RequestId, mark: &Mark) {
        if let Some(slicer) = self.pull_on(link, id).and_then(|pull| pull.slicer.as_mut())
            && slicer.open(mark)
        {
            let (queue, job) = (slicer.queue, slicer.work.job);
            self.enqueue(queue, job);
        }
    }

    pub(super) fn on_stream(&mut self, link: LinkId, id: RequestId, state: StreamState, now: Time) {
        if let Some(request) = self.request_on(link, id) {
            (request.progress_at, request.finished_at) = (now, state.finished.then_some(now));
            self.outputs.push_back(Output::Streamed(id.claim(), state));
        }
    }

    pub(super) fn on_restart(&mut self, link: LinkId, id: RequestId, now: Time) {
        // If the pull has just succeeded, its `Done` came too late to end the claim.
        let Some(request) = self.request_on(link, id) else {
            return self.send(link, Message::Done { id: id.restarted() });
        };
        // Layers that were reported as right must not be written again.
        if request.pull.as_ref().is_some_and(|pull| pull.layers.verified > 0) {
            return self.fail(id, Error::Withdrawn);
        }
        request.id = id.restarted();
        if let Some(slicer) = request.pull.take().and_then(|pull| pull.slicer) {
            self.dequeue(&slicer);
        }
        self.on_stream(link, id.restarted(), StreamState::default(), now);
        self.send_pull_if_due(id);
    }

    pub(super) fn on_refuse(&mut self, link: LinkId, id: RequestId, why: Refusal) {
        if self.requests.get(&id.claim()).is_some_and(|request| request.link == link) {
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
        let Some(Request {
            link,
            ticket,
            order: Some((_, asked)),
            pull: Some(pull),
            finished_at,
            ..
        }) = self.requests.remove(&id.claim())
        else {
            return;
        };
        self.remember_ended(link, ticket);
        let first_seen = pull.first_seen_at.unwrap_or(landed);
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
            finished: finished_at.unwrap_or(asked).clamp(asked, confirmed),
            sender_started: pull.sender_waited.map(|waited| waited.end),
        };
        self.outputs.push_back(Output::Ended(id.claim(), Ok(timeline)));
    }

    pub(super) fn reader_slicer(&mut self, job: JobId, now: Time) -> Option<&mut Slicer> {
        let pull = self.pull_on(job.link, job.id)?;
        pull.first_seen_at.get_or_insert(now);
        pull.slicer.as_mut()
    }

    /// Fails overdue pulls, and renews the leases of the links that still have claims.
    pub(super) fn expire_requests(&mut self, now: Time) {
        let open = self.requests.iter().filter(|(_, request)| request.failure.is_none());
        let open = open.map(|(&id, r)| (id, r.link, r.due()));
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

    /// Whether the request is open, and has neither failed nor restarted.
    pub fn is_wanted(&self, id: RequestId) -> bool {
        self.requests.get(&id.claim()).is_some_and(|it| it.id == id && it.failure.is_none())
    }

    pub(super) fn enter_request(&mut self, job: JobId) -> bool {
        self.request_on(job.link, job.id).map(|request| request.threads_inside += 1).is_some()
    }

    pub(super) fn leave_request(&mut self, id: RequestId) {
        self.requests.entry(id.claim()).and_modify(|request| request.threads_inside -= 1);
        self.report_if_unused(id.claim());
        self.send_pull_if_due(id);
    }

    fn report_if_unused(&mut self, id: RequestId) {
        if let Some(Request { failure: Some(error), threads_inside: 0, .. }) =
            self.requests.get(&id)
        {
            self.outputs.push_back(Output::Ended(id, Err(error.clone())));
            self.requests.remove(&id);
        }
    }

    /// A live request, if it belongs to the link that names it and has not restarted since.
    pub(super) fn request_on(&mut self, link: LinkId, id: RequestId) -> Option<&mut Request> {
        let request = self.requests.get_mut(&id.claim());
        request.filter(|it| (it.link, it.id) == (link, id) && it.failure.is_none())
    }

    pub(super) fn pull_on(&mut self, link: LinkId, id: RequestId) -> Option<&mut Pull> {
        self.request_on(link, id)?.pull.as_mut()
    }
}
