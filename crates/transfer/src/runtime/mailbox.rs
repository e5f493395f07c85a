//! How other threads reach a worker.

use std::{any::Any, io, sync::Arc};

use mio::{Poll, Token, Waker};

use crate::{
    Error,
    link::{Control, Stream},
    protocol::{Class, LaneId, LinkId},
    sync::Mutex,
};

const TOKEN: Token = Token(usize::MAX);

#[derive(Debug)]
pub(super) enum Command {
    /// A new link, or a new socket for its control connection.
    AddControl(LinkId, Arc<Control>),
    AddLane(LinkId, LaneId, Stream),
    /// Close the link, whose lane has failed.
    LaneFailed(LinkId, Error),
    /// Give up one lane of a link with failover.
    CloseLane(LinkId, LaneId),
    /// Drop this link's connections.
    Close(LinkId),
    /// Drop this, which may take too long for the thread that serves the timers.
    Dispose(Box<dyn Any + Send>),
    /// This link has slices for its lanes.
    Send(LinkId),
    /// There are slices to copy or to sum.
    Copy,
    /// A timer moved, or an answer is about to arrive.
    TimerChanged,
    Stop,
}

/// What a worker serves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct WorkerRole {
    /// The control connections, the timers and the listener.
    pub control: bool,
    pub slices: Option<Class>,
}

/// The control worker's comes first, and the bulk workers' last.
#[derive(Debug)]
pub(super) struct Mailboxes {
    pub all: Vec<Mailbox>,
    express: usize,
}

impl Mailboxes {
    /// On the host one worker serves both control and small requests, which then cross no thread.
    /// A GPU can keep a thread waiting for any length of time, so there each has its own.
    pub fn new(bulk_workers: usize, on_gpu: bool) -> io::Result<(Self, Vec<Poll>)> {
        let express = usize::from(on_gpu);
        let polls = (0..=express + bulk_workers).map(|_| Poll::new());
        let polls = polls.collect::<io::Result<Vec<_>>>()?;
        let mailbox = |poll: &Poll| {
            Ok(Mailbox { state: Mutex::default(), waker: Waker::new(poll.registry(), TOKEN)? })
        };
        let all = polls.iter().map(mailbox).collect::<io::Result<_>>()?;
        Ok((Self { all, express }, polls))
    }

    pub fn role_of(&self, worker: usize) -> WorkerRole {
        let class = if worker == self.express { Class::Express } else { Class::Bulk };
        WorkerRole { control: worker == 0, slices: (worker >= self.express).then_some(class) }
    }

    pub fn control(&self) -> &Mailbox {
        &self.all[0]
    }

    fn of(&self, class: Class) -> &[Mailbox] {
        let (express, bulk) = self.all[self.express..].split_at(1);
        if class == Class::Express { express } else { bulk }
    }

    /// Who serves a link's lane. Both peers start at the same bulk worker, so on one host a lane's
    /// two ends share a CPU.
    pub fn for_lane(&self, token: u128, slot: usize) -> &Mailbox {
        let bulk = self.of(Class::Bulk);
        let first = (token % bulk.len() as u128) as usize;
        slot.checked_sub(1).map_or(&self.all[self.express], |it| &bulk[(first + it) % bulk.len()])
    }

    /// Posts to each worker of a class. Follow with [`Mailboxes::wake`].
    pub fn post(&self, class: Class, command: impl Fn() -> Command) {
        self.of(class).iter().for_each(|mailbox| mailbox.post(command()));
    }

    pub fn wake(&self) {
        self.all.iter().for_each(Mailbox::wake);
    }

    pub fn send_to_control(&self, command: Command) {
        self.control().post(command);
        self.wake();
    }

    /// Wakes the workers that a small request needs, so that they are up for its answer.
    pub fn wake_express(&self) {
        self.all[..=self.express].iter().for_each(|mailbox| mailbox.post(Command::TimerChanged));
        self.wake();
    }

    pub fn send_to_all(&self, command: impl Fn() -> Command) {
        self.all.iter().for_each(|mailbox| mailbox.post(command()));
        self.wake();
    }
}

#[derive(Debug)]
pub(super) struct Mailbox {
    state: Mutex<State>,
    waker: Waker,
}

#[derive(Debug, Default)]
struct State {
    commands: Vec<Command>,
    asleep: bool,
}

impl Mailbox {
    /// Commands are read in the order of posting. Follow with [`Mailboxes::wake`].
    pub fn post(&self, command: Command) {
        self.state.lock().commands.push(command);
    }

    /// Costs a system call only if the worker sleeps on unread commands.
    fn wake(&self) {
        let mut state = self.state.lock();
        if state.asleep && !state.commands.is_empty() {
            state.asleep = false;
            drop(state);
            let _ = self.waker.wake(); // Fails only when the worker is gone.
        }
    }

    /// Whether the worker may sleep. If so, the next command wakes it.
    pub fn try_sleep(&self) -> bool {
        let mut state = self.state.lock();
        state.asleep = state.commands.is_empty();
        state.asleep
    }

    pub fn collect(&self, into: &mut Vec<Command>) {
        let mut state = self.state.lock();
        state.asleep = false;
        into.append(&mut state.commands);
    }
}
