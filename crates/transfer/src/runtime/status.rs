//! What the handles of an offer and of a request can learn about it, by waiting or by being woken.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::Waker,
    time::Duration,
};

use crate::{
    Error, Release, Result, Ticket,
    os::{
        clock::{self, Time},
        fork::Process,
    },
    protocol::{PullTimeline, RequestId, StreamState},
    sync::Watch,
};

/// How to wait for news.
#[derive(Debug, Clone, Copy)]
pub(crate) enum WaitMode<'a> {
    /// Return at once.
    None,
    /// Block the thread until then.
    Until(Time),
    /// Block the thread.
    Forever,
    /// Return at once, and wake this at the next change.
    Wake(&'a Waker),
}

impl WaitMode<'_> {
    pub fn for_at_most(timeout: Duration) -> Self {
        match timeout {
            Duration::ZERO => Self::None,
            _ => clock::now().checked_add(clock::nanos(timeout)).map_or(Self::Forever, Self::Until),
        }
    }
}

/// A value that threads can block on and tasks can await.
#[derive(Debug)]
pub(crate) struct Signal<T> {
    process: Process,
    state: Watch<(T, Vec<Waker>)>,
}

impl<T: Default> Default for Signal<T> {
    fn default() -> Self {
        Self { process: Process::current(), state: Watch::default() }
    }
}

impl<T> Signal<T> {
    pub fn update(&self, change: impl FnOnce(&mut T)) {
        let wakers = self.state.update(|(value, wakers)| {
            change(value);
            std::mem::take(wakers)
        });
        // One executor's panic must not keep the others, or other requests, from their news.
        wakers.into_iter().for_each(|waker| _ = catch_unwind(AssertUnwindSafe(|| waker.wake())));
    }

    /// Wakes nobody, and so runs none of the application's code.
    fn update_quietly(&self, change: impl FnOnce(&mut T)) {
        self.state.update_quietly(|(value, _)| change(value));
    }

    /// In a forked child nothing will ever change, so the answer is `if_forked`.
    pub fn wait<R>(
        &self,
        patience: WaitMode<'_>,
        if_forked: R,
        mut ready: impl FnMut(&mut T) -> Option<R>,
    ) -> Option<R> {
        if !self.process.is_current() {
            return Some(if_forked);
        }
        let timeout = match patience {
            WaitMode::None | WaitMode::Wake(_) => Duration::ZERO,
            WaitMode::Until(deadline) => {
                Duration::from_nanos(deadline.saturating_sub(clock::now()))
            }
            WaitMode::Forever => Duration::MAX,
        };
        self.state.wait(timeout, |(value, wakers)| {
            let answer = ready(value);
            if let (None, WaitMode::Wake(waker)) = (&answer, patience)
                && !wakers.iter().any(|known| known.will_wake(waker))
            {
                wakers.push(waker.clone());
            }
            answer
        })
    }
}

#[derive(Debug)]
pub(crate) struct OfferStatus {
    pub ticket: Ticket,
    fate: Signal<Fate>,
}

#[derive(Debug, Default)]
struct Fate {
    /// A stream has restarted, and threads may still be inside its earlier pages.
    emptying: bool,
    release: Option<Release>,
}

impl OfferStatus {
    pub(super) fn new(ticket: Ticket) -> Self {
        Self { ticket, fate: Signal::default() }
    }

    pub(super) fn set_released(&self, why: Release) {
        self.fate.update(|fate| fate.release = Some(why));
    }

    pub fn wait(&self, patience: WaitMode<'_>) -> Option<Release> {
        self.fate.wait(patience, Release::Withdrawn, |fate| fate.release)
    }

    pub(super) fn begin_emptying(&self) {
        self.fate.update_quietly(|fate| fate.emptying = true);
    }

    pub(super) fn set_emptied(&self) {
        self.fate.update(|fate| fate.emptying = false);
    }

    pub(super) fn wait_until_emptied(&self) {
        let is_empty = |fate: &mut Fate| (!fate.emptying || fate.release.is_some()).then_some(());
        self.fate.wait(WaitMode::Forever, (), is_empty);
    }
}

#[derive(Debug)]
pub(crate) struct RequestStatus {
    pub(super) id: RequestId,
    watching_layers: AtomicBool,
    progress: Signal<Progress>,
}

#[derive(Debug, Default)]
struct Progress {
    /// The layers below this one have landed and are right.
    layers: u32,
    stream: Option<StreamState>,
    ended: Option<Result<PullTimeline>>,
}

impl RequestStatus {
    pub(super) fn new(id: RequestId) -> Self {
        Self { id, watching_layers: AtomicBool::new(false), progress: Signal::default() }
    }

    /// True the first time.
    pub(super) fn begin_watching_layers(&self) -> bool {
        !self.watching_layers.swap(true, Relaxed)
    }

    pub(super) fn set_landed(&self, layers: u32) {
        self.progress.update(|progress| progress.layers = progress.layers.max(layers));
    }

    /// Follow with [`RequestStatus::announce`].
    pub(super) fn store_stream_state(&self, state: StreamState) {
        self.progress.update_quietly(|progress| progress.stream = Some(state));
    }

    pub(super) fn announce(&self) {
        self.progress.update(|_| {});
    }

    /// The stream's state, and how the request has ended, once either differs from what is known.
    pub fn stream_news(
        &self,
        known: Option<StreamState>,
        patience: WaitMode<'_>,
    ) -> Option<(Option<StreamState>, Option<Result<()>>)> {
        self.progress.wait(
            patience,
            (None, Some(Err(Error::Forked))),
            |Progress { stream, ended, .. }| {
                (*stream != known || ended.is_some())
                    .then(|| (*stream, ended.clone().map(|it| it.map(drop))))
            },
        )
    }

    pub(super) fn set_ended(&self, result: Result<PullTimeline>) {
        self.progress.update(|progress| progress.ended = Some(result));
    }

    pub fn has_ended(&self) -> bool {
        self.wait(WaitMode::None).is_some()
    }

    pub fn wait(&self, patience: WaitMode<'_>) -> Option<Result<PullTimeline>> {
        self.progress.wait(patience, Err(Error::Forked), |progress| progress.ended.clone())
    }

    /// True once the layer has landed, and false if the request has failed.
    pub fn wait_for_layer(&self, layer: u32, patience: WaitMode<'_>) -> Option<bool> {
        self.progress.wait(patience, false, |progress| {
            progress.ended.as_ref().map(Result::is_ok).or((progress.layers > layer).then_some(true))
        })
    }
}
