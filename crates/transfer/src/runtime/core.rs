//! The state under the engine's lock, and what becomes of the state machine's outputs.

use std::{
    any::Any,
    collections::{BTreeMap, HashMap},
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use super::{
    inbox::Inbox,
    link::Link,
    mailbox::{Command, Mailboxes},
    metrics::Metrics,
    peer::PeerInfo,
    status::{OfferStatus, RequestStatus},
};
use crate::{
    Cause, Error, Release, Result, Ticket,
    layout::Span,
    link::{Control, EngineContext},
    log::log,
    os::{
        clock::{self, Time},
        fork::Process,
        spin::Spinner,
    },
    payload::{Driver, Runtime},
    protocol::{
        LaneId, Limits, LinkId, Machine, Message, Output, PullTimeline, Queue, RequestId,
        SLICE_BYTES, Slice,
    },
    sync::Mutex,
    transport::{QueuedReader, Reader},
};

/// What all threads and handles of one engine share: the state machine, and who hears of its outputs.
pub(crate) struct Core {
    pub context: Arc<EngineContext>,
    pub notices: Inbox<(Ticket, Vec<Span>)>,
    pub messages: Inbox<Vec<u8>>,
    pub(super) process: Process,
    pub(super) metrics: Metrics,
    pub(super) spinner: Spinner,
    pub(super) mailboxes: Mailboxes,
    state: Mutex<State>,
}

pub(super) struct State {
    pub machine: Machine,
    pub offers: HashMap<Ticket, Arc<OfferStatus>>,
    pub requests: HashMap<RequestId, Request>,
    pub links: BTreeMap<LinkId, Arc<Link>>,
    /// Kept apart from the links, so that the control worker never holds the last reference to one.
    pub readers: HashMap<LinkId, Reader>,
    pub next_link: LinkId,
    pub shut_down: bool,
}

pub(super) struct Request {
    pub status: Arc<RequestStatus>,
    /// The parts of one gather, which fail together.
    pub siblings: Vec<RequestId>,
}

/// What to do once the lock is released: whatever makes a system call or wakes a thread.
#[derive(Default)]
struct Deferred {
    flush: Vec<(LinkId, Arc<Control>)>,
    landed: Vec<(Arc<RequestStatus>, u32)>,
    streamed: Vec<Arc<RequestStatus>>,
    emptied: Vec<Arc<OfferStatus>>,
    ended: Vec<(Arc<RequestStatus>, Result<PullTimeline>)>,
    released: Vec<(Arc<OfferStatus>, Release)>,
    readers: Vec<Arc<dyn QueuedReader>>,
    wake: bool,
}

impl Core {
    pub(super) fn new(context: Arc<EngineContext>, mailboxes: Mailboxes) -> Self {
        let limits = Limits {
            lease: clock::nanos(context.config.lease),
            max_requests: context.config.max_requests,
            layers: context.layout.layers(),
            slice_bytes: SLICE_BYTES,
            pools_on_gpu: context.device().is_some(),
        };
        let state = State {
            machine: Machine::new(limits),
            offers: HashMap::new(),
            requests: HashMap::new(),
            links: BTreeMap::new(),
            readers: HashMap::new(),
            next_link: LinkId::default(),
            shut_down: false,
        };
        Self {
            context,
            notices: Inbox::new(),
            messages: Inbox::new(),
            process: Process::current(),
            metrics: Metrics::new(),
            spinner: Spinner::default(),
            mailboxes,
            state: Mutex::new(state),
        }
    }

    /// In a forked child the lock may be held for good, so every call from a handle begins here.
    pub fn check_process(&self) -> Result<()> {
        if self.process.is_current() { Ok(()) } else { Err(Error::Forked) }
    }

    /// Gives the state machine an input, then carries out what it asks for.
    pub(super) fn step<T>(&self, input: impl FnOnce(&mut State, Time) -> T) -> T {
        let mut later = Deferred::default();
        let mut state = self.state.lock();
        let timer = state.machine.next_timeout();
        let answer = input(&mut state, clock::now());
        while let Some(output) = state.machine.poll_output() {
            self.route(&mut state, output, &mut later);
        }
        if state.machine.next_timeout().is_some_and(|due| timer.is_none_or(|was| due < was)) {
            self.mailboxes.control().post(Command::TimerChanged);
            later.wake = true;
        }
        drop(state);
        self.run_deferred(later);
        answer
    }

    pub(super) fn step_unless_forked(&self, input: impl FnOnce(&mut State, Time)) {
        if self.process.is_current() {
            self.step(input);
        }
    }

    fn route(&self, state: &mut State, output: Output, later: &mut Deferred) {
        match output {
            Output::Send(link, message) => {
                let Some(Link { control, .. }) = state.links.get(&link).map(Arc::as_ref) else {
                    return;
                };
                control.queue(&message);
                if later.flush.last().is_none_or(|last| last.0 != link) {
                    later.flush.push((link, control.clone()));
                }
            }
            Output::Wake(Queue::Wire(link, class))
                if state.links.get(&link).is_some_and(|it| !it.info.reader_carries_slices) =>
            {
                self.mailboxes.post(class, || Command::Send(link));
                later.wake = true;
            }
            Output::Wake(Queue::Local(class)) => {
                self.mailboxes.post(class, || Command::Copy);
                later.wake = true;
            }
            Output::Wake(Queue::Reader(link) | Queue::Wire(link, _)) => {
                if let Some(Reader::Queued(reader)) = state.readers.get(&link) {
                    later.readers.push(reader.clone());
                }
            }
            Output::Landed(id, layers) => {
                later.landed.extend(state.requests.get(&id).map(|it| (it.status.clone(), layers)));
            }
            Output::Streamed(id, stream) => {
                let Some(Request { status, .. }) = state.requests.get(&id) else { return };
                // Under the lock, so that two threads cannot store states out of order.
                status.store_stream_state(stream);
                later.streamed.push(status.clone());
            }
            Output::Emptied(ticket) => later.emptied.extend(state.offers.get(&ticket).cloned()),
            Output::Ended(id, result) => {
                let Some(Request { status, siblings }) = state.requests.remove(&id) else { return };
                if let Err(error) = &result {
                    siblings.into_iter().for_each(|id| state.machine.fail(id, error.clone()));
                }
                later.ended.push((status, result));
            }
            Output::Released(ticket, why) => {
                later.released.extend(state.offers.remove(&ticket).map(|status| (status, why)));
            }
            Output::Publish(ticket, pages, only_for) => {
                let only_for = only_for.map(|link| state.links[&link].info.token);
                self.context
                    .offer_table
                    .iter()
                    .for_each(|it| it.publish(ticket, &pages.read(), only_for));
            }
            Output::Retract(ticket) => {
                self.context.offer_table.iter().for_each(|it| it.retract(ticket))
            }
            Output::CloseLane(id, lane) => {
                self.mailboxes.all.iter().for_each(|it| it.post(Command::CloseLane(id, lane)));
                later.wake = true;
            }
            Output::Notice(link, ticket, spans) => {
                let bytes = size_of_val(&spans[..]);
                self.deliver(state, link, &self.notices, (ticket, spans), bytes);
            }
            Output::Message(link, message) => {
                let bytes = message.len();
                self.deliver(state, link, &self.messages, message, bytes);
            }
        }
    }

    fn deliver<T>(&self, state: &State, link: LinkId, inbox: &Inbox<T>, item: T, bytes: usize) {
        let Some(Link { info, .. }) = state.links.get(&link).map(Arc::as_ref) else { return };
        if !inbox.push(info, item, bytes, self.context.config.max_requests) {
            let peer = info.address;
            log!(self.context.log, WARN, %peer, "too many unread notices or messages; dropped one");
        }
    }

    pub fn send_message(&self, peer: &PeerInfo, bytes: Vec<u8>) -> crate::Result<()> {
        self.check_process()?;
        peer.check_open()?;
        self.step(|state, _| state.machine.send_message(peer.link, bytes));
        Ok(())
    }

    fn run_deferred(&self, later: Deferred) {
        for (status, layers) in later.landed {
            status.set_landed(layers);
        }
        later.streamed.iter().for_each(|status| status.announce());
        later.emptied.iter().for_each(|status| status.set_emptied());
        for (status, result) in later.ended {
            self.metrics.count_request(&result, &self.context.log);
            status.set_ended(result);
        }
        for (link, control) in later.flush {
            if let Err(error) = control.flush() {
                self.lose(link, error);
            }
        }
        if later.wake {
            self.mailboxes.wake();
        }
        later.readers.iter().for_each(|reader| reader.wake());
        for (status, why) in later.released {
            self.metrics.count_release(status.ticket, why, &self.context.log);
            status.set_released(why);
        }
    }

    pub(super) fn driver(self: &Arc<Self>) -> Driver {
        Driver(self.clone())
    }

    pub(super) fn link(&self, id: LinkId) -> Option<Arc<Link>> {
        self.step(|state, _| state.links.get(&id).cloned())
    }

    pub(super) fn links(&self) -> Vec<Arc<Link>> {
        self.step(|state, _| state.links.values().cloned().collect())
    }

    /// The open links, oldest first.
    pub fn peers(&self) -> Vec<Arc<PeerInfo>> {
        let links = if self.process.is_current() { self.links() } else { Vec::new() };
        links.iter().map(|link| link.info.clone()).collect()
    }

    pub fn disconnect(&self, peer: &PeerInfo) {
        if self.process.is_current() {
            self.close_link(peer.link, Cause::ClosedHere.peer_lost("this side closed the link"));
        }
    }

    pub(super) fn lose(&self, link: LinkId, cause: io::Error) {
        self.close_link(link, Error::PeerLost(cause.into()));
    }

    /// Catches a panic. What was under way may be half done, so every link is then closed, which
    /// fails the open requests. The engine keeps its port and its unclaimed offers.
    pub(super) fn catch_panic<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let recover = |payload: Box<dyn Any + Send>| {
            let error = Error::panicked(Some(&*payload));
            for peer in self.peers() {
                let _ =
                    catch_unwind(AssertUnwindSafe(|| self.close_link(peer.link, error.clone())));
            }
            log!(self.context.log, ERROR, %error, "closed every link");
        };
        catch_unwind(AssertUnwindSafe(work)).map_err(recover).ok()
    }

    /// Ends every request and offer, and stops the workers.
    pub(super) fn shut_down(&self) {
        self.step(|state, _| {
            state.shut_down = true;
            state.offers.keys().for_each(|&ticket| state.machine.withdraw(ticket));
        });
        for peer in self.peers() {
            self.close_link(peer.link, Error::ShutDown);
        }
        self.mailboxes.send_to_all(|| Command::Stop);
    }

    /// The engine's metrics as OpenMetrics text.
    pub fn render_metrics(&self) -> String {
        if !self.process.is_current() {
            return String::new();
        }
        self.metrics.render(self.step(|State { offers, requests, links, .. }, _| {
            [("offers", offers.len()), ("requests", requests.len()), ("links", links.len())]
        }))
    }
}

impl Runtime for Core {
    fn context(&self) -> &EngineContext {
        &self.context
    }

    fn with_machine(&self, input: &mut dyn FnMut(&mut Machine, Time)) {
        self.step(|state, now| input(&mut state.machine, now));
    }

    fn close_link(&self, link: LinkId, error: Error) {
        let closed = self.step(|state, _| {
            let closed = state.links.remove(&link)?;
            closed.info.closed.get_or_init(|| error.clone());
            state.machine.close_link(link, &error);
            Some((closed, state.readers.remove(&link)))
        });
        let Some((closed, reader)) = closed else { return };
        closed.control.queue(&Message::Goodbye);
        let _ = closed.control.flush();
        closed.control.shut_down();
        closed.lanes.lock().clear();
        self.mailboxes.send_to_all(|| Command::Close(link));
        if let Some(Reader::Queued(reader)) = &reader {
            reader.wake();
        }
        let peer = closed.info.address;
        log!(self.context.log, INFO, %peer, %error, "disconnected");
        // Unmapping many gigabytes takes a while, and closing a GPU's handle waits for the GPU.
        self.mailboxes.for_lane(0, 1).post(Command::Dispose(Box::new(reader)));
        self.mailboxes.wake();
    }

    fn lane_failed(&self, id: LinkId, lane: LaneId, unfinished: Option<Slice>, cause: io::Error) {
        let Some(link) = self.link(id) else { return };
        let error = Error::PeerLost(cause.into());
        if link.has_failover
            && !matches!(error.root_cause(), Cause::ProtocolViolation | Cause::Other)
        {
            link.abandon_lane(self, lane, error);
            self.step(|state, _| state.machine.lose_lane(id, lane, unfinished.as_ref()));
        } else {
            // The control worker closes the link, after reading what the peer said before it left.
            self.mailboxes.send_to_control(Command::LaneFailed(id, error));
        }
    }
}
