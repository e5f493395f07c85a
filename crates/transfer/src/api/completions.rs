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

use super::{Claim, Offer, Receipt, Transfer};
use crate::{
    Error, Release, Result, StreamState,
    os::fork::Process,
    runtime::{RequestStatus, WaitMode},
    sync::{Mutex, Watch},
};

/// Collects the ends of transfers, layers and offers, and the news of streams, for a serving loop.
///
/// Its descriptor is readable exactly while completions wait, so it fits into `poll` or an event
/// loop. It serves any engines, and reports each end once, even if that came first. The queue does not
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
    ready: Watch<Ready>,
}

#[derive(Default)]
struct Ready {
    completions: Vec<Completion>,
    /// How often they have been taken.
    round: u64,
}

/// Where a completion waits: its round, and its index in that.
type Place = (u64, usize);

impl Queue {
    /// It replaces the completion at `stale`, if that still waits.
    fn push(&self, completion: Completion, stale: Option<Place>) -> Place {
        self.ready.update(|Ready { completions, round }| {
            if let Some(place) = stale.filter(|place| place.0 == *round) {
                completions[place.1] = completion;
                return place;
            }
            if completions.is_empty() {
                // A count of 0 or 1 cannot overflow.
                let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
            }
            completions.push(completion);
            (*round, completions.len() - 1)
        })
    }
}

/// Something that was watched has ended, or advanced.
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
    /// A claimed stream has come this far. More may follow.
    Stream(StreamState),
    /// The claim on a watched stream is over: its pull has ended so, or it was refused or given up.
    StreamEnded(Result<()>),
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

    /// Reports under `key` when the claimed stream is opened, whenever it advances or restarts, and
    /// at last the claim's end. That goes on while the claim is pulled.
    ///
    /// Only a stream's latest state waits in the queue. An offer that is no stream has no states.
    pub fn watch_stream(&self, claim: &Claim, key: u64) {
        if self.0.process.is_current() {
            let (queue, status) = (Arc::downgrade(&self.0), claim.0.status.clone());
            Arc::new(StreamWatcher { queue, key, status, told: Mutex::default() }).wake();
        }
    }

    /// Takes all completions, oldest first, waiting up to `timeout` for one. A zero timeout polls.
    /// It fails only in a forked child.
    pub fn wait(&self, timeout: Duration) -> Result<Vec<Completion>> {
        let Queue { process, event, ready } = &*self.0;
        if !process.is_current() {
            return Err(Error::Forked);
        }
        let take = |ready: &mut Ready| {
            (!ready.completions.is_empty()).then(|| {
                let _ = rustix::io::read(event, &mut [0; 8]);
                ready.round += 1;
                std::mem::take(&mut ready.completions)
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
        queue.push(Completion { key: self.key, outcome }, None);
    }
}

struct StreamWatcher {
    queue: Weak<Queue>,
    key: u64,
    status: Arc<RequestStatus>,
    told: Mutex<Told>,
}

#[derive(Default)]
struct Told {
    state: Option<StreamState>,
    place: Option<Place>,
    end: bool,
}

impl Wake for StreamWatcher {
    fn wake(self: Arc<Self>) {
        let Some(queue) = self.queue.upgrade() else { return };
        let (waker, key, mut told) = (Waker::from(self.clone()), self.key, self.told.lock());
        while !told.end
            && let Some((state, end)) = self.status.stream_news(told.state, WaitMode::Wake(&waker))
        {
            if let Some(state) = state.filter(|_| state != told.state) {
                let completion = Completion { key, outcome: Outcome::Stream(state) };
                (told.state, told.place) = (Some(state), Some(queue.push(completion, told.place)));
            }
            if let Some(end) = end {
                queue.push(Completion { key, outcome: Outcome::StreamEnded(end) }, None);
                told.end = true;
            }
        }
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
