//! Learning of many ends in one call.

use std::{
    fmt,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Wake, Waker},
    time::Duration,
};

use rustix::event::{EventfdFlags, eventfd};

use super::{Offer, Receipt, Transfer};
use crate::{Error, Release, Result, os::fork::Process, runtime::WaitMode, sync::Watch};

/// Collects the ends of transfers, layers and offers, of any engines, for a serving loop.
///
/// Its descriptor is readable exactly while completions wait, so it fits into `poll` or an event
/// loop. Each thing that is watched completes once, even if it had ended before. The queue does not
/// hold the handles: one that is dropped completes as cancelled or withdrawn.
///
/// ```
/// # use kvferry_transfer::*;
/// # use std::time::Duration;
/// # let layout = PagedCache::new(1, 1, 256, 1).layout("my-model", "bf16")?;
/// # let pool = Pool::private(layout.pool_bytes(0))?;
/// # let engine = Engine::new(Config::default(), layout, [pool])?;
/// let queue = CompletionQueue::new()?;
/// let offer = engine.offer(Ticket::random(), [Pages::new([0])])?;
/// queue.watch_offer(&offer, 7);
/// offer.withdraw();
/// let ended = queue.wait(Duration::from_secs(1))?;
/// assert_eq!((ended[0].key, &ended[0].outcome), (7, &Outcome::Offer(Release::Withdrawn)));
/// # Ok::<(), Error>(())
/// ```
pub struct CompletionQueue(Arc<Queue>);

struct Queue {
    process: Process,
    /// Its count changes only under the lock of `ready`.
    event: OwnedFd,
    ready: Watch<Vec<Completion>>,
}

/// Something that was watched has ended.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The key that it was watched under.
    pub key: u64,
    /// How it ended.
    pub outcome: Outcome,
}

/// What the matching wait would have returned.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// See [`Transfer::wait`].
    Transfer(Result<Receipt>),
    /// See [`Transfer::wait_for_layer`], with this layer.
    Layer(u32, Result<()>),
    /// See [`Offer::wait`].
    Offer(Release),
}

impl CompletionQueue {
    /// An empty queue, which takes one descriptor and no thread.
    pub fn new() -> Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let event = event.map_err(Error::system("make a completion queue"))?;
        Ok(Self(Arc::new(Queue { process: Process::current(), event, ready: Watch::default() })))
    }

    /// Reports the transfer's end under `key`.
    pub fn watch_transfer(&self, transfer: &Transfer, key: u64) {
        let progress = transfer.progress.clone();
        self.watch(key, move |patience| progress.end(patience).map(Outcome::Transfer));
    }

    /// Reports under `key` when all layers up to and including `layer` are ready.
    pub fn watch_layer(&self, transfer: &Transfer, layer: u32, key: u64) {
        let progress = transfer.watch_layers().clone();
        self.watch(key, move |patience| {
            Some(Outcome::Layer(layer, progress.layer(layer, patience)?))
        });
    }

    /// Reports the offer's release under `key`.
    pub fn watch_offer(&self, offer: &Offer, key: u64) {
        let status = offer.open.status.clone();
        self.watch(key, move |patience| status.wait(patience).map(Outcome::Offer));
    }

    /// Takes all completions, oldest first, waiting up to `timeout` for one. A zero timeout polls.
    /// It fails only in a forked child.
    pub fn wait(&self, timeout: Duration) -> Result<Vec<Completion>> {
        let Queue { process, event, ready } = &*self.0;
        if !process.is_current() {
            return Err(Error::Forked);
        }
        let take = |ready: &mut Vec<_>| {
            (!ready.is_empty()).then(|| {
                let _ = rustix::io::read(event, &mut [0; 8]);
                std::mem::take(ready)
            })
        };
        Ok(ready.wait(timeout, take).unwrap_or_default())
    }

    fn watch(
        &self,
        key: u64,
        check: impl Fn(WaitMode<'_>) -> Option<Outcome> + Send + Sync + 'static,
    ) {
        if self.0.process.is_current() {
            let (queue, done) = (Arc::downgrade(&self.0), AtomicBool::new(false));
            Arc::new(Watcher { queue, key, check, done }).wake();
        }
    }
}

/// Looks whenever its subject changes, on the thread that changed it.
struct Watcher<F> {
    queue: Weak<Queue>,
    key: u64,
    check: F,
    done: AtomicBool,
}

impl<F: Fn(WaitMode<'_>) -> Option<Outcome> + Send + Sync + 'static> Wake for Watcher<F> {
    fn wake(self: Arc<Self>) {
        let Some(queue) = self.queue.upgrade() else { return };
        let outcome = (self.check)(WaitMode::Wake(&Waker::from(self.clone())));
        let Some(outcome) = outcome.filter(|_| !self.done.swap(true, SeqCst)) else { return };
        queue.ready.update(|ready| {
            if ready.is_empty() {
                // A count of 0 or 1 cannot overflow.
                let _ = rustix::io::write(&queue.event, &1u64.to_ne_bytes());
            }
            ready.push(Completion { key: self.key, outcome });
        });
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.event.as_fd()
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").finish_non_exhaustive()
    }
}
