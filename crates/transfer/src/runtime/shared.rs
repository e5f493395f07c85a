//! The state that all threads of an engine share, and what becomes of the machine's outputs.

use std::{
    collections::{HashMap, VecDeque},
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    Watch,
    control::Control,
    mailbox::{Letter, Mailbox},
    metrics::Metrics,
    spin::Spinner,
};
use crate::{
    Error, Release, Result, Ticket, Transport,
    layout::{Route, Span},
    net::{Established, Identity, Remote},
    protocol::{
        Class, JobId, Landing, Limits, LinkId, Machine, Message, Output, Queue, RequestId,
        SLICE_BYTES, Time,
    },
    sys::{host, remote::RemotePools, ucx},
};

/// The most token ranges that unread notices may hold together.
const MAX_NOTICE_SPANS: usize = 1 << 18;

#[derive(Debug)]
pub(crate) struct Shared {
    pub identity: Identity,
    pub metrics: Metrics,
    pub notices: Watch<Notices>,
    pub spinner: Spinner,
    state: Mutex<State>,
    /// The express worker's, then the bulk workers'.
    pub(super) mailboxes: Vec<Mailbox>,
}

#[derive(Debug)]
pub(crate) struct State {
    pub machine: Machine,
    pub offers: HashMap<Ticket, Arc<Watch<Option<Release>>>>,
    pub requests: HashMap<RequestId, Arc<Watch<RequestStatus>>>,
    links: HashMap<LinkId, Link>,
    next_link: LinkId,
    pub shut_down: bool,
}

#[derive(Debug)]
struct Link {
    facts: Arc<PeerFacts>,
    control: Arc<Control>,
    remote: Option<Remote>,
}

/// What a handle knows of its peer. It outlives the link, and so holds none of its resources.
#[derive(Debug)]
pub(crate) struct PeerFacts {
    pub link: LinkId,
    pub id: u128,
    pub address: SocketAddr,
    pub transport: Transport,
    pub clock_origin: u64,
    pub inbound: Arc<Route>,
    pub closed: OnceLock<Error>,
}

#[derive(Debug, Default)]
pub(crate) struct RequestStatus {
    /// The layers below this one have landed.
    pub layers: u32,
    /// Whether anyone waits for single layers, and so is worth waking for each.
    pub watching_layers: bool,
    /// The parts of one gather, which fail together.
    pub siblings: Vec<RequestId>,
    pub ended: Option<Result<Landing>>,
}

#[derive(Debug, Default)]
pub(crate) struct Notices {
    unread: VecDeque<(Arc<PeerFacts>, Ticket, Vec<Span>)>,
    spans: usize,
}

impl Notices {
    pub fn pop(&mut self) -> Option<(Arc<PeerFacts>, Ticket, Vec<Span>)> {
        self.unread.pop_front().inspect(|notice| self.spans -= notice.2.len())
    }
}

/// What to do once the engine's lock is released, since it may wake a thread that wants the lock.
#[derive(Default)]
struct Deferred {
    flush: Vec<(LinkId, Arc<Control>)>,
    ended: Vec<(Arc<Watch<RequestStatus>>, Result<Landing>)>,
    released: Vec<(Arc<Watch<Option<Release>>>, Release)>,
    ring: bool,
    call_ucx: bool,
}

impl Shared {
    pub(super) fn new(identity: Identity, mailboxes: Vec<Mailbox>) -> Self {
        let (lease, max_requests) =
            (host::nanos(identity.config.lease), identity.config.max_requests);
        let state = State {
            machine: Machine::new(Limits { lease, max_requests, slice_bytes: SLICE_BYTES }),
            offers: HashMap::new(),
            requests: HashMap::new(),
            links: HashMap::new(),
            next_link: 0,
            shut_down: false,
        };
        let (metrics, notices) = (Metrics::new(), Watch::default());
        Self {
            identity,
            metrics,
            notices,
            spinner: Spinner::default(),
            state: Mutex::new(state),
            mailboxes,
        }
    }

    /// Gives the state machine an input, then carries out what it asks for.
    pub fn step<T>(&self, input: impl FnOnce(&mut State, Time) -> T) -> T {
        let mut later = Deferred::default();
        let mut state = self.state.lock();
        let timer = state.machine.next_timeout();
        let answer = input(&mut state, host::now());
        while let Some(output) = state.machine.poll_output() {
            self.route(&mut state, output, &mut later);
        }
        if state.machine.next_timeout().is_some_and(|due| timer.is_none_or(|was| due < was)) {
            self.post(Class::Express, || Letter::Nudge, &mut later);
        }
        drop(state);

        for (status, result) in later.ended {
            status.update(|status| status.ended = Some(result));
        }
        for (link, control) in later.flush {
            if let Err(error) = control.flush() {
                self.lose(link, &error);
            }
        }
        if later.ring {
            self.mailboxes.iter().for_each(Mailbox::ring);
        }
        if later.call_ucx {
            self.call_ucx_workers();
        }
        for (status, why) in later.released {
            status.update(|status| *status = Some(why));
        }
        answer
    }

    fn route(&self, state: &mut State, output: Output, later: &mut Deferred) {
        match output {
            Output::Send(link, message) => {
                let Some(Link { control, .. }) = state.links.get(&link) else { return };
                control.queue(&message);
                if later.flush.last().is_none_or(|last| last.0 != link) {
                    later.flush.push((link, control.clone()));
                }
            }
            Output::Wake(queue @ (Queue::Wire(_, class) | Queue::Local(class))) => {
                self.post(class, || Letter::Work(queue), later);
            }
            Output::Wake(Queue::Fabric(_)) => later.call_ucx = true,
            Output::Landed(id, layers) => {
                let Some(status) = state.requests.get(&id) else { return };
                let watched = status.peek(|status| {
                    status.layers = layers;
                    status.watching_layers
                });
                if watched {
                    status.update(|_| ());
                }
            }
            Output::Ended(id, result) => {
                let Some(status) = state.requests.remove(&id) else { return };
                if let Err(error) = &result {
                    for sibling in status.peek(|status| std::mem::take(&mut status.siblings)) {
                        state.machine.fail(sibling, error.clone());
                    }
                }
                self.metrics.count_request(&result);
                later.ended.push((status, result));
            }
            Output::Released(ticket, why) => {
                self.metrics.count_release(ticket, why);
                later.released.extend(state.offers.remove(&ticket).map(|status| (status, why)));
            }
            Output::Notice(link, ticket, spans) => {
                let Some(Link { facts, .. }) = state.links.get(&link) else { return };
                self.notices.update(|notices| {
                    if notices.unread.len() >= self.identity.config.max_requests
                        || notices.spans + spans.len() > MAX_NOTICE_SPANS
                    {
                        return tracing::warn!(
                            ?ticket,
                            "too many unread notices; this offer will expire"
                        );
                    }
                    notices.spans += spans.len();
                    notices.unread.push_back((facts.clone(), ticket, spans));
                });
            }
        }
    }

    fn post(&self, class: Class, letter: impl Fn() -> Letter, later: &mut Deferred) {
        let (express, bulk) = self.mailboxes.split_at(1);
        let readers = if class == Class::Express { express } else { bulk };
        readers.iter().for_each(|mailbox| mailbox.post(letter()));
        later.ring = true;
    }

    /// Wakes the express worker while a request is in flight, so that it is up for the answer.
    pub fn expect_answer(&self) {
        self.mailboxes[0].post(Letter::Nudge);
        self.mailboxes[0].ring();
    }

    /// Runs `access` on a job's pages unless the job has ended. `access` must not block.
    pub(super) fn touch<T>(&self, job: JobId, access: impl FnOnce() -> T) -> Option<T> {
        let entered = self.state.lock().machine.enter(job);
        entered.then(|| {
            let answer = access();
            self.step(|state, _| state.machine.leave(job));
            answer
        })
    }

    /// Starts serving a link. The accepting side tells the dialling one so.
    pub fn install(&self, link: Established, accepted: bool) -> Result<Arc<PeerFacts>> {
        let Established {
            peer_id,
            address,
            peer_clock_origin,
            terms,
            remote,
            control,
            lanes,
            token,
        } = link;
        let transport = remote.as_ref().map_or(Transport::Tcp, Remote::transport);
        let control = Arc::new(Control::new(control));
        if accepted {
            control.queue(&Message::Heartbeat);
        }
        let facts = self.step(|state, now| {
            if state.shut_down {
                return Err(Error::ShutDown);
            }
            let link = state.next_link;
            state.next_link += 1;
            let facts = Arc::new(PeerFacts {
                link,
                id: peer_id,
                address,
                transport,
                clock_origin: peer_clock_origin,
                inbound: terms.inbound.clone(),
                closed: OnceLock::new(),
            });
            state.machine.open_link(link, terms, now);
            let (express, bulk) = self.mailboxes.split_at(1);
            // Both peers start at the same worker, so on one host a lane's two ends share a CPU.
            let bulk = bulk.iter().cycle().skip((token % bulk.len() as u128) as usize);
            for (mailbox, lane) in express.iter().chain(bulk).zip(lanes) {
                mailbox.post(Letter::AddLane(link, lane));
            }
            express[0].post(Letter::AddControl(link, control.clone()));
            state.links.insert(link, Link { facts: facts.clone(), control, remote });
            Ok(facts)
        })?;
        self.mailboxes.iter().for_each(Mailbox::ring);
        self.metrics.count_link();
        tracing::info!(peer = %address, id = %format_args!("{peer_id:032x}"), %transport, "connected");
        Ok(facts)
    }

    pub(super) fn lose(&self, link: LinkId, cause: &dyn std::fmt::Display) {
        self.close(link, Error::PeerLost(cause.to_string()));
    }

    /// The express worker closes the link, after reading what the peer said before it left.
    pub(super) fn lose_lane(&self, link: LinkId, cause: std::io::Error) {
        self.mailboxes[0].post(Letter::LaneFailed(link, cause));
        self.mailboxes[0].ring();
    }

    pub fn close(&self, link: LinkId, error: Error) {
        let closed = self.step(|state, _| {
            let closed = state.links.remove(&link)?;
            closed.facts.closed.get_or_init(|| error.clone());
            state.machine.close_link(link, &error);
            Some(closed)
        });
        let Some(closed) = closed else { return };
        let _ = closed.control.flush(); // The last `Done` may still be queued.
        closed.control.shut_down();
        self.tell_all(|| Letter::Close(link));
        tracing::info!(peer = %closed.facts.address, %error, "disconnected");
    }

    /// Ends every request and offer, and stops the workers.
    pub fn shut_down(&self) {
        self.step(|state, _| {
            state.shut_down = true;
            state.offers.keys().for_each(|&ticket| state.machine.withdraw(ticket));
        });
        for peer in self.peers() {
            self.close(peer.link, Error::ShutDown);
        }
        // An offer that was being read is released when its hold ends.
        while self.step(|state, now| {
            state.machine.handle_timeout(now);
            !state.offers.is_empty()
        }) {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.tell_all(|| Letter::Stop);
        self.call_ucx_workers();
    }

    pub(super) fn ucx_workers(&self) -> &[Arc<ucx::Worker>] {
        self.identity.fabric.as_ref().map_or(&[], |fabric| &fabric.workers)
    }

    fn call_ucx_workers(&self) {
        self.ucx_workers().iter().for_each(|worker| worker.call());
    }

    fn tell_all(&self, letter: impl Fn() -> Letter) {
        for mailbox in &self.mailboxes {
            mailbox.post(letter());
            mailbox.ring();
        }
    }

    pub fn peers(&self) -> Vec<Arc<PeerFacts>> {
        let mut peers: Vec<_> = self.state.lock().links.values().map(|l| l.facts.clone()).collect();
        peers.sort_by_key(|peer| peer.link);
        peers
    }
}

impl State {
    pub(super) fn remote_pools(&self, link: LinkId) -> Option<Arc<RemotePools>> {
        match &self.links.get(&link)?.remote {
            Some(Remote::OnHost(pools)) => Some(pools.clone()),
            _ => None,
        }
    }

    /// One UCX worker's endpoint on each link that has any.
    pub(super) fn endpoints(&self, worker: usize) -> Vec<(LinkId, Arc<ucx::Endpoint>)> {
        let endpoint = |(&id, link): (&LinkId, &Link)| match &link.remote {
            Some(Remote::Ucx(endpoints)) => Some((id, endpoints[worker].clone())),
            _ => None,
        };
        self.links.iter().filter_map(endpoint).collect()
    }

    pub(super) fn has_link(&self, link: LinkId) -> bool {
        self.links.contains_key(&link)
    }

    pub fn open_links(&self) -> usize {
        self.links.len()
    }
}
