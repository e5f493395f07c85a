//! A worker's event loop.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    ops::ControlFlow,
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
    time::Duration,
};

use mio::{Events, Interest, Poll, Token, event::Event, unix::SourceFd};

use super::{
    Core,
    acceptor::{Acceptor, LISTENER},
    copying::copy_slice,
    liveness::Watchdog,
    mailbox::{Command, WorkerRole},
};
use crate::{
    Cause,
    link::Control,
    log::log,
    os::{
        clock::{self, Time},
        spin::SPIN,
    },
    payload::Runtime,
    protocol::{Class, LaneId, LinkId, Message},
    transport::{self, Lanes},
};

const CONTROL_READ_BYTES: usize = 64 << 10;

pub(super) struct Worker {
    core: Arc<Core>,
    index: usize,
    class: Class,
    serves_control: bool,
    poll: Poll,
    acceptor: Option<Acceptor>,
    watchdog: Watchdog,
    /// What each registered socket is: a lane, or else its link's control connection.
    sockets: HashMap<Token, (LinkId, Option<LaneId>)>,
    next_token: Token,
    controls: HashMap<LinkId, Arc<Control>>,
    /// The links whose control connections may be able to make progress.
    active: BTreeSet<LinkId>,
    buffer: Vec<u8>,
    lanes: Box<dyn Lanes>,
    has_copies: bool,
}

impl Worker {
    pub fn new(core: Arc<Core>, index: usize, poll: Poll, acceptor: Option<Acceptor>) -> Self {
        let WorkerRole { control, slices } = core.mailboxes.role_of(index);
        let class = slices.unwrap_or(Class::Express);
        Self {
            lanes: transport::lanes(core.driver(), class),
            core,
            index,
            class,
            serves_control: control,
            poll,
            acceptor,
            watchdog: Watchdog::default(),
            sockets: HashMap::new(),
            next_token: Token(0),
            controls: HashMap::new(),
            active: BTreeSet::new(),
            buffer: vec![0; if control { CONTROL_READ_BYTES } else { 0 }],
            has_copies: false,
        }
    }

    pub fn run(&mut self) {
        let (mut events, mut commands) = (Events::with_capacity(256), Vec::new());
        let mut last_busy = 0;
        loop {
            let timeout = self.choose_timeout(last_busy);
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    log!(self.core.context.log, ERROR, %error, "cannot poll; shutting the engine down");
                    return self.core.shut_down();
                }
                _ => events.iter().for_each(|event| self.handle_event(event)),
            }
            self.core.mailboxes.all[self.index].collect(&mut commands);
            let busy = !commands.is_empty() || self.has_work();
            if commands.drain(..).try_for_each(|command| self.handle_command(command)).is_break() {
                return;
            }
            self.take_turns();
            if busy {
                last_busy = clock::now();
            }
        }
    }

    fn has_work(&self) -> bool {
        self.has_copies || !self.active.is_empty() || self.lanes.has_work()
    }

    /// Also fires the timers: after reading, so that a pause of ours expires no live peer's lease.
    fn choose_timeout(&mut self, last_busy: Time) -> Option<Duration> {
        let mut timeout = None;
        let stays_awake =
            |now| !self.has_work() && now < last_busy + SPIN && self.core.spinner.pause(now);
        if self.serves_control {
            let (due, idle, now) = self.core.step(|state, now| {
                state.machine.handle_timeout(now);
                let idle = state.offers.is_empty() && state.requests.is_empty();
                (state.machine.next_timeout(), idle, now)
            });
            if !idle && stays_awake(now) {
                return Some(Duration::ZERO);
            }
            let retry = self.acceptor.as_mut().and_then(|it| it.retry(now));
            let due = [due, retry, self.watchdog.tick(&self.core, now)].into_iter().flatten().min();
            timeout = due.map(|due| Duration::from_nanos(due.saturating_sub(now)));
        } else if self.class == Class::Express && stays_awake(clock::now()) {
            return Some(Duration::ZERO);
        }
        let sleep = !self.has_work() && self.core.mailboxes.all[self.index].try_sleep();
        if sleep { timeout } else { Some(Duration::ZERO) }
    }

    fn handle_event(&mut self, event: &Event) {
        match (self.sockets.get(&event.token()), &mut self.acceptor) {
            (Some(&(link, Some(lane))), _) => {
                let readable = event.is_readable() || event.is_read_closed() || event.is_error();
                self.lanes.socket_ready(link, lane, readable, event.is_writable());
            }
            (Some(&(link, None)), _) => _ = self.active.insert(link),
            (None, Some(acceptor)) if event.token() == LISTENER => {
                acceptor.accept_all();
            }
            (None, _) => {}
        }
    }

    fn handle_command(&mut self, command: Command) -> ControlFlow<()> {
        match command {
            // The link may have closed while its control connection was being moved.
            Command::AddControl(link, _) if self.core.link(link).is_none() => {}
            Command::AddControl(link, control) => {
                self.sockets.retain(|_, socket| *socket != (link, None));
                self.register(control.socket().as_raw_fd(), link, None);
                self.watchdog.tick_now();
                self.controls.insert(link, control);
                self.active.insert(link);
            }
            Command::AddLane(link, lane, stream) => {
                self.register(stream.socket.as_raw_fd(), link, Some(lane));
                self.lanes.add(link, lane, stream);
            }
            Command::Close(link) => {
                self.sockets.retain(|_, socket| socket.0 != link);
                self.controls.remove(&link);
                self.lanes.remove(link);
            }
            Command::CloseLane(link, lane) => {
                self.sockets.retain(|_, socket| *socket != (link, Some(lane)));
                self.lanes.close(link, lane);
            }
            Command::Dispose(remains) => drop(remains),
            Command::Copy => self.has_copies = true,
            Command::Send(link) => self.lanes.wake(link),
            Command::LaneFailed(link, error) => {
                if let Some(control) = self.controls.get(&link) {
                    let _ = step_control(&self.core, link, control, &mut self.buffer);
                }
                self.core.close_link(link, error);
            }
            Command::TimerChanged => {}
            Command::Stop => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    fn register(&mut self, fd: RawFd, link: LinkId, lane: Option<LaneId>) {
        self.next_token.0 += 1;
        self.sockets.insert(self.next_token, (link, lane));
        let (registry, interest) = (self.poll.registry(), Interest::READABLE | Interest::WRITABLE);
        let (source, token) = (&mut SourceFd(&fd), self.next_token);
        // Two moves in quick succession announce the same socket.
        let registered =
            registry.register(source, token, interest).or_else(|error| match error.kind() {
                io::ErrorKind::AlreadyExists => registry.reregister(source, token, interest),
                _ => Err(error),
            });
        if let Err(error) = registered {
            self.core.lose(link, error);
        }
    }

    fn take_turns(&mut self) {
        let Self { core, controls, active, buffer, .. } = self;
        self.lanes.take_turns();
        active.retain(|&link| {
            let Some(control) = controls.get(&link) else { return false };
            let more = step_control(core, link, control, buffer);
            more.map_err(|error| core.lose(link, error)).unwrap_or(false)
        });
        if self.has_copies {
            self.has_copies = copy_slice(&self.core, self.class);
        }
    }
}

/// Handles one read's worth of messages. True if there may be more.
fn step_control(
    core: &Core,
    link: LinkId,
    control: &Control,
    buffer: &mut [u8],
) -> io::Result<bool> {
    let mut messages = Vec::new();
    let more = control.receive(buffer, &mut messages)?;
    let has_left = messages.contains(&Message::Goodbye);
    let handled = core.step(|state, now| {
        messages.into_iter().try_for_each(|it| state.machine.handle_message(link, it, now))
    });
    handled?;
    if has_left {
        return Err(Cause::ClosedByPeer.io_error("it closed the connection"));
    }
    control.flush().map(|()| more)
}
