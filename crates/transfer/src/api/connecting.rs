//! Connecting without blocking the caller.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    thread,
    time::Duration,
};

use super::Peer;
use crate::{
    Error, Result,
    runtime::{Signal, WaitMode},
};

/// A link that is being set up, and a future of it. If it is dropped before it has given its
/// [`Peer`], the link is closed.
#[derive(Debug)]
#[must_use = "dropping it gives the link up"]
pub struct Connecting(Arc<Signal<State>>);

#[derive(Debug, Default)]
struct State {
    result: Option<Result<Peer>>,
    delivered: bool,
}

impl Connecting {
    pub(super) fn start(connect: impl FnOnce() -> Result<Peer> + Send + 'static) -> Result<Self> {
        let attempt = Arc::<Signal<State>>::default();
        let theirs = attempt.clone();
        let run = move || {
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(connect));
            let result = result.unwrap_or_else(|payload| Err(Error::panicked(Some(&*payload))));
            theirs.update(|state| state.result = Some(result));
        };
        let spawned = thread::Builder::new().name("kvferry-connect".into()).spawn(run);
        spawned.map(|_| Self(attempt)).map_err(Error::system("start a thread to connect on"))
    }

    /// Waits up to `timeout` for the outcome. A zero timeout polls.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<Peer>> {
        self.outcome(WaitMode::for_at_most(timeout))
    }

    fn outcome(&self, patience: WaitMode<'_>) -> Option<Result<Peer>> {
        self.0.wait(patience, Err(Error::Forked), |state| {
            state.result.clone().inspect(|_| state.delivered = true)
        })
    }
}

impl Future for Connecting {
    type Output = Result<Peer>;

    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        self.outcome(WaitMode::Wake(task.waker())).map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        if let (Some(Ok(peer)), false) = (&self.result, self.delivered) {
            peer.close();
        }
    }
}
