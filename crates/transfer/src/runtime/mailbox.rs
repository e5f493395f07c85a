//! How other threads reach a worker.

use std::sync::Arc;

use parking_lot::Mutex;

use super::control::Control;
use crate::{
    net::Stream,
    protocol::{LinkId, Queue},
};

#[derive(Debug)]
pub(super) enum Letter {
    AddControl(LinkId, Arc<Control>),
    AddLane(LinkId, Stream),
    LaneFailed(LinkId, std::io::Error),
    /// Drop this link's connections.
    Close(LinkId),
    /// This queue has slices.
    Work(Queue),
    /// A timer moved, or an answer is about to arrive.
    Nudge,
    Stop,
}

#[derive(Debug)]
pub(super) struct Mailbox {
    state: Mutex<State>,
    waker: mio::Waker,
}

#[derive(Debug, Default)]
struct State {
    letters: Vec<Letter>,
    asleep: bool,
}

impl Mailbox {
    pub fn new(waker: mio::Waker) -> Self {
        Self { state: Mutex::default(), waker }
    }

    /// Letters are read in the order of posting. Follow with [`Mailbox::ring`].
    pub fn post(&self, letter: Letter) {
        self.state.lock().letters.push(letter);
    }

    /// Costs a system call only if the worker sleeps on unread letters.
    pub fn ring(&self) {
        let mut state = self.state.lock();
        if state.asleep && !state.letters.is_empty() {
            state.asleep = false;
            drop(state);
            let _ = self.waker.wake(); // Fails only when the worker is gone.
        }
    }

    /// Whether the worker may sleep. If so, the next letter wakes it.
    pub fn try_sleep(&self) -> bool {
        let mut state = self.state.lock();
        state.asleep = state.letters.is_empty();
        state.asleep
    }

    pub fn collect(&self, into: &mut Vec<Letter>) {
        let mut state = self.state.lock();
        state.asleep = false;
        into.append(&mut state.letters);
    }
}
