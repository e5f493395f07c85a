//! The protocol as a state machine: no I/O, no payload, no clock.
//!
//! The driver feeds a [`Machine`] with calls, messages and the time, and after each input drains
//! [`Machine::poll_output`]. It calls [`Machine::handle_timeout`] at [`Machine::next_timeout`].
//!
//! To move payload it takes a [`Slice`] from [`Machine::next_slice`] or from a lane,
//! touches the pool only between [`Machine::enter`] and [`Machine::leave`], and ends with
//! [`Machine::finish_slice`]. No request is reported over, and no offer released, while a thread
//! is between `enter` and `leave`; so those stretches must end whatever the peer does.

mod claims;
mod digest;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod ids;
mod lanes;
mod limits;
mod message;
mod offers;
mod parameters;
mod ranges;
mod readiness;
mod receiver;
mod recent;
mod request;
#[cfg(test)]
mod simulation;
mod slice;
mod state;
mod verification;
mod violation;

pub(crate) use digest::Digest;
pub(crate) use ids::{JobId, LaneId, LinkId, RequestId};
pub(crate) use message::{
    Message, PullRequest, Refusal, SliceHeader, frame_length, read_frame, write_frame,
};
pub(crate) use offers::OfferKind;
pub use offers::Release;
pub(crate) use parameters::{Generation, LinkParameters, OfferDirectory, ReadBy};
pub(crate) use readiness::Mark;
pub use readiness::StreamState;
pub(crate) use request::{PullOrder, PullTimeline};
pub(crate) use slice::{Class, Queue, SLICE_BYTES, Slice, Work};

use std::collections::{BTreeMap, VecDeque};

use crate::{Error, Ticket, layout::Plan, os::clock::Time};
pub(crate) use limits::Limits;
use limits::{EXPRESS_BACKLOG, EXPRESS_BYTES};
use state::Link;
pub(crate) use state::{Machine, Output, PagePermit};
pub(crate) use violation::{Violation, violation};

/// Timers fire at most this often, since each firing visits every open request.
const TIMER_GRAIN: Time = 1_000_000;

impl Machine {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            links: BTreeMap::new(),
            offers: Default::default(),
            requests: BTreeMap::new(),
            next_request: RequestId(0),
            queues: BTreeMap::new(),
            timer: None,
            outputs: VecDeque::new(),
        }
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub fn next_timeout(&self) -> Option<Time> {
        self.timer
    }

    /// Link ids are never used twice.
    pub fn open_link(&mut self, link: LinkId, terms: LinkParameters, now: Time) {
        let (claims, pulled_spans, lanes, just_ended) = Default::default();
        let state = Link {
            terms,
            last_heard: now,
            next_heartbeat: 0,
            claims,
            pulled_spans,
            lanes,
            just_ended,
        };
        self.links.insert(link, state);
    }

    pub fn has_link(&self, link: LinkId) -> bool {
        self.links.contains_key(&link)
    }

    /// Fails our requests on the link with `error`, and ends the peer's claims.
    pub fn close_link(&mut self, link: LinkId, error: &Error) {
        self.end_claims_of(link);
        self.close_offers_for(link);
        self.links.remove(&link);
        self.queues.retain(
            |queue, _| !matches!(queue, Queue::Wire(to, _) | Queue::Reader(to) if *to == link),
        );
        let on_link = self.requests.iter().filter(|(_, request)| request.link == link);
        for id in on_link.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.fail(id, error.clone());
        }
    }

    pub fn handle_message(
        &mut self,
        link: LinkId,
        message: Message,
        now: Time,
    ) -> std::result::Result<(), Violation> {
        let Some(state) = self.links.get_mut(&link) else { return Ok(()) };
        state.last_heard = now;
        match message {
            Message::Heartbeat | Message::Ping { .. } | Message::Pong { .. } | Message::Goodbye => {
            }
            Message::Claim { id, ticket, readers, wait } => {
                self.on_claim(link, id, Ticket(ticket), readers, wait, now)?;
            }
            Message::Pull { id, request } => self.on_pull(link, id, request, now)?,
            Message::Done { id } => self.on_done(link, id)?,
            Message::Cancel { id } => self.end_claim(link, id, Release::Cancelled),
            Message::Decline { id } => self.on_decline(link, id),
            Message::Grant { id, pages } => self.on_grant(link, id, pages)?,
            Message::Ready { id, mark } => self.on_ready(link, id, &mark)?,
            Message::Stream { id, state } => self.on_stream(link, id, state, now),
            Message::Restart { id } => self.on_restart(link, id, now),
            Message::Confirm { id, digest } => self.on_confirm(link, id, digest, now)?,
            Message::Refuse { id, why } => self.on_refuse(link, id, why),
            Message::Check { id, layers } => self.on_check(link, id, layers)?,
            Message::Checked { id, digest } => self.on_checked(link, id, digest)?,
            Message::LaneLost { lane, slices } => self.on_lane_lost(link, lane, slices)?,
            Message::Application(bytes) => self.outputs.push_back(Output::Message(link, bytes)),
            Message::Notice { ticket, spans } => {
                self.outputs.push_back(Output::Notice(link, Ticket(ticket), spans));
            }
        }
        Ok(())
    }

    pub fn handle_timeout(&mut self, now: Time) {
        if self.timer.is_some_and(|due| due <= now) {
            self.timer = None;
            self.expire_claims(now);
            self.expire_offers(now);
            self.expire_requests(now);
            self.timer = self.timer.map(|due| due.max(now + TIMER_GRAIN));
        }
    }

    /// The next slice of the queue. Its jobs take turns, so none starves.
    pub fn next_slice(&mut self, queue: Queue, now: Time) -> Option<Slice> {
        let limits = self.limits;
        loop {
            let job = self.queues.get_mut(&queue)?.pop_front()?;
            let slicer = if job.sending {
                self.sender_slicer(job, now)
            } else {
                self.reader_slicer(job, now)
            };
            let Some(slicer) = slicer.filter(|slicer| slicer.has_slice()) else { continue };
            let slice = slicer.cut(limits);
            if slicer.has_slice() {
                self.queues.entry(queue).or_default().push_back(job);
            }
            return Some(slice);
        }
    }

    /// Asks to touch the job's pages. `None` if it has ended; otherwise call `leave` soon.
    pub fn enter(&mut self, job: JobId) -> Option<PagePermit> {
        let open = if job.sending { self.enter_offer(job) } else { self.enter_request(job) };
        open.then_some(PagePermit(job))
    }

    pub fn leave(&mut self, PagePermit(job): PagePermit) {
        if job.sending { self.leave_offer(job) } else { self.leave_request(job.id) }
    }

    /// The slice has been sent, summed, or has landed.
    pub fn finish_slice(&mut self, slice: &Slice, digest: Digest, now: Time) {
        if slice.work.job.sending {
            self.finish_sent(slice, digest);
        } else {
            self.finish_landed(slice, digest, now);
        }
    }

    pub fn send_message(&mut self, link: LinkId, bytes: Vec<u8>) {
        self.send(link, Message::Application(bytes));
    }

    fn send(&mut self, link: LinkId, message: Message) {
        if self.links.contains_key(&link) {
            self.outputs.push_back(Output::Send(link, message));
        }
    }

    fn wake_at(&mut self, due: Time) {
        self.timer = Some(self.timer.map_or(due, |earlier| earlier.min(due)));
    }

    /// The express worker also serves the timers, so it takes no blocks, which can keep it long.
    fn choose_queue(&self, plan: &Plan, queue: impl Fn(Class) -> Queue) -> Queue {
        let backlog = self.queues.get(&queue(Class::Express)).map_or(0, VecDeque::len);
        let express = plan.bytes <= EXPRESS_BYTES && !plan.has_blocks && backlog < EXPRESS_BACKLOG;
        queue(if express { Class::Express } else { Class::Bulk })
    }

    fn enqueue(&mut self, queue: Queue, job: JobId) {
        self.queues.entry(queue).or_default().push_back(job);
        self.outputs.push_back(Output::Wake(queue));
    }

    /// Takes an ended job out of its queue, which a stalled link would otherwise let grow.
    fn dequeue(&mut self, slicer: &slice::Slicer) {
        if let Some(jobs) = self.queues.get_mut(&slicer.queue).filter(|_| slicer.has_slice()) {
            jobs.retain(|job| *job != slicer.work.job);
        }
    }
}
