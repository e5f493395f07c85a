//! A worker's event loop.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::TcpListener,
    ops::ControlFlow,
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use mio::{Events, Interest, Poll, Token, Waker, unix::SourceFd};

use super::{
    Shared,
    acceptor::Acceptor,
    control::Control,
    fabric,
    lane::{Lane, Tools},
    local::LocalWork,
    mailbox::{Letter, Mailbox},
    spin::SPIN,
};
use crate::{
    net::Identity,
    protocol::{Class, LinkId, Queue, Time},
    sys::{host, ucx},
};

const MAILBOX: Token = Token(usize::MAX);
const LISTENER: Token = Token(usize::MAX - 1);
/// A connection's token is its link's id, then this many bits that tell the link's sockets apart.
const SLOT_BITS: u32 = 8;

/// Starts the express worker, the bulk workers, and a thread for each UCX worker.
pub(crate) fn start(
    identity: Identity,
    listener: TcpListener,
) -> io::Result<(Arc<Shared>, Vec<JoinHandle<()>>)> {
    let bulk = identity.config.threads;
    let polls = (0..=bulk).map(|_| Poll::new()).collect::<io::Result<Vec<_>>>()?;
    polls[0].registry().register(
        &mut SourceFd(&listener.as_raw_fd()),
        LISTENER,
        Interest::READABLE,
    )?;
    let mailboxes = polls.iter().map(|poll| Waker::new(poll.registry(), MAILBOX).map(Mailbox::new));
    let shared = Arc::new(Shared::new(identity, mailboxes.collect::<io::Result<_>>()?));

    let mut acceptor = Some(Acceptor::new(listener));
    let spawn = |(index, poll)| {
        let worker = Worker::new(shared.clone(), index, poll, acceptor.take());
        let name = if index == 0 { "kvferry-express" } else { "kvferry-bulk" };
        thread::Builder::new().name(name.into()).spawn(move || {
            host::block_sigpipe();
            if index > 0 {
                host::pin_if_one_per_cpu(index - 1, bulk);
            } else {
                host::ask_for_short_turns();
            }
            worker.run();
        })
    };
    let fly = |(index, worker): (usize, &Arc<ucx::Worker>)| {
        let (shared, worker) = (shared.clone(), worker.clone());
        thread::Builder::new().name("kvferry-ucx".into()).spawn(move || {
            host::block_sigpipe();
            host::pin_if_one_per_cpu(index, bulk);
            fabric::run(&shared, index, &worker);
        })
    };
    let flying = shared.ucx_workers().iter().enumerate().map(fly);
    let threads = polls.into_iter().enumerate().map(spawn).chain(flying).collect::<io::Result<_>>();
    let threads = threads.inspect_err(|_| shared.shut_down())?;
    Ok((shared, threads))
}

enum Connection {
    Control(Arc<Control>),
    Lane(Box<Lane>),
}

struct Worker {
    shared: Arc<Shared>,
    index: usize,
    class: Class,
    poll: Poll,
    acceptor: Option<Acceptor>,
    connections: BTreeMap<Token, Connection>,
    /// The connections that may be able to make progress. They take turns, a slice at a time.
    active: BTreeSet<Token>,
    local: LocalWork,
    has_local_work: bool,
    tools: Tools,
}

impl Worker {
    fn new(shared: Arc<Shared>, index: usize, poll: Poll, acceptor: Option<Acceptor>) -> Self {
        Self {
            tools: Tools::new(shared.identity.config.zero_copy),
            shared,
            index,
            class: if index == 0 { Class::Express } else { Class::Bulk },
            poll,
            acceptor,
            connections: BTreeMap::new(),
            active: BTreeSet::new(),
            local: LocalWork::default(),
            has_local_work: false,
        }
    }

    fn run(mut self) {
        let (mut events, mut letters) = (Events::with_capacity(256), Vec::new());
        let mut last_busy = 0;
        loop {
            let timeout = self.choose_timeout(last_busy);
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    tracing::error!(%error, "cannot poll; shutting the engine down");
                    return self.shared.shut_down();
                }
                _ => events.iter().for_each(|event| self.handle_event(event)),
            }
            self.shared.mailboxes[self.index].collect(&mut letters);
            let busy = !letters.is_empty() || self.has_work();
            if letters.drain(..).try_for_each(|letter| self.handle_letter(letter)).is_break() {
                return;
            }
            self.take_turns();
            if busy {
                last_busy = host::now();
            }
        }
    }

    fn has_work(&self) -> bool {
        self.has_local_work || !self.active.is_empty()
    }

    /// Also fires the timers: after reading, so that a pause of ours expires no live peer's lease.
    fn choose_timeout(&self, last_busy: Time) -> Option<Duration> {
        let mut timeout = None;
        if self.class == Class::Express {
            let (due, idle, now) = self.shared.step(|state, now| {
                state.machine.handle_timeout(now);
                (
                    state.machine.next_timeout(),
                    state.offers.is_empty() && state.requests.is_empty(),
                    now,
                )
            });
            if !idle && !self.has_work() && now < last_busy + SPIN && self.shared.spinner.pause(now)
            {
                return Some(Duration::ZERO);
            }
            timeout = due.map(|due| Duration::from_nanos(due.saturating_sub(now)));
        }
        let sleep = !self.has_work() && self.shared.mailboxes[self.index].try_sleep();
        if sleep { timeout } else { Some(Duration::ZERO) }
    }

    fn handle_event(&mut self, event: &mio::event::Event) {
        let token = event.token();
        match (self.connections.get_mut(&token), &self.acceptor) {
            (Some(Connection::Lane(lane)), _) => {
                lane.readable |= event.is_readable() || event.is_read_closed() || event.is_error();
                lane.writable |= event.is_writable();
            }
            (Some(Connection::Control(_)), _) => {}
            (None, Some(acceptor)) if token == LISTENER => {
                return acceptor.accept_all(&self.shared);
            }
            (None, _) => return,
        }
        self.active.insert(token);
    }

    fn handle_letter(&mut self, letter: Letter) -> ControlFlow<()> {
        match letter {
            Letter::AddControl(link, control) => {
                self.add(link, control.fd(), Connection::Control(control))
            }
            Letter::AddLane(link, stream) => {
                self.tools.pipes.warm();
                let fd = stream.socket.as_raw_fd();
                self.add(link, fd, Connection::Lane(Box::new(Lane::new(link, self.class, stream))));
            }
            Letter::Close(link) => self.connections.retain(|&token, _| link_of(token) != link),
            Letter::Work(Queue::Local(_)) => self.has_local_work = true,
            Letter::Work(Queue::Wire(link, _)) => {
                for (&token, connection) in self.connections.range_mut(tokens_of(link)) {
                    if let Connection::Lane(lane) = connection {
                        lane.has_work = true;
                        self.active.insert(token);
                    }
                }
            }
            Letter::LaneFailed(link, cause) => {
                for (_, connection) in self.connections.range(tokens_of(link)) {
                    if let Connection::Control(control) = connection {
                        let _ = step_control(&self.shared, link, control, &mut self.tools.buffer);
                    }
                }
                self.shared.lose(link, &cause);
            }
            Letter::Nudge | Letter::Work(Queue::Fabric(_)) => {}
            Letter::Stop => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    fn add(&mut self, link: LinkId, fd: RawFd, connection: Connection) {
        let tokens = tokens_of(link);
        let token = Token(tokens.start.0 + self.connections.range(tokens).count());
        let interest = Interest::READABLE | Interest::WRITABLE;
        match self.poll.registry().register(&mut SourceFd(&fd), token, interest) {
            Ok(()) => {
                self.connections.insert(token, connection);
                self.active.insert(token);
            }
            Err(error) => self.shared.lose(link, &error),
        }
    }

    fn take_turns(&mut self) {
        let Self { shared, connections, active, tools, .. } = self;
        active.retain(|token| {
            let link = link_of(*token);
            match connections.get_mut(token) {
                Some(Connection::Lane(lane)) => lane.step(shared, tools),
                Some(Connection::Control(control)) => {
                    let more = step_control(shared, link, control, &mut tools.buffer);
                    more.inspect_err(|error| shared.lose(link, error)).unwrap_or(false)
                }
                None => false,
            }
        });
        if self.has_local_work {
            self.has_local_work = self.local.step(&self.shared, self.class);
        }
    }
}

/// Handles one read's worth of messages. True if there may be more.
fn step_control(
    shared: &Shared,
    link: LinkId,
    control: &Control,
    buffer: &mut [u8],
) -> io::Result<bool> {
    let mut messages = Vec::new();
    let more = control.receive(buffer, &mut messages)?;
    let handled = shared.step(|state, now| {
        messages
            .into_iter()
            .try_for_each(|message| state.machine.handle_message(link, message, now))
    });
    handled.map_err(io::Error::other)?;
    control.flush().map(|()| more)
}

fn tokens_of(link: LinkId) -> std::ops::Range<Token> {
    Token((link as usize) << SLOT_BITS)..Token((link as usize + 1) << SLOT_BITS)
}

fn link_of(token: Token) -> LinkId {
    (token.0 >> SLOT_BITS) as LinkId
}
