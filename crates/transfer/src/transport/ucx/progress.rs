//! The thread of one UCX worker: it starts the reads of each batch and sees them end.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use super::{
    endpoint::{Endpoint, Reads},
    worker::Worker,
};
use crate::{
    Cause,
    os::{
        clock::{self, Time},
        spin::{SPIN, Spinner},
    },
    sync::Mutex,
    transport::{Batch, Feed, QueuedReader},
};

/// Batches under way on one endpoint: enough to hide a round trip, and few to wait behind.
const WINDOW: usize = 2;
/// A read cannot be called back. If its request has ended and it takes this much longer, the peer
/// has stalled, and only closing the endpoint frees the pages.
const GRACE: Time = 1_000_000_000;
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// Reads one peer, on an endpoint of each worker.
pub(super) struct UcxReader {
    /// Each with the flag that tells its thread to look at the feed.
    threads: Vec<(Arc<Progress>, Arc<AtomicBool>)>,
    /// They pass to the threads at the start, since closing one can take a while.
    endpoints: Mutex<Vec<Arc<Endpoint>>>,
}

impl UcxReader {
    pub fn new(threads: &[Arc<Progress>], endpoints: Vec<Arc<Endpoint>>) -> Self {
        let threads = threads.iter().map(|thread| (thread.clone(), Arc::default())).collect();
        Self { threads, endpoints: Mutex::new(endpoints) }
    }
}

impl QueuedReader for UcxReader {
    fn start(&self, feed: Feed) {
        for ((thread, woken), endpoint) in self.threads.iter().zip(self.endpoints.lock().drain(..))
        {
            thread.arrivals.lock().push(Source {
                feed: feed.clone(),
                endpoint,
                woken: woken.clone(),
            });
        }
        self.wake();
    }

    fn wake(&self) {
        for (thread, woken) in &self.threads {
            woken.store(true, SeqCst);
            thread.worker.wake();
        }
    }
}

/// One link, as one thread sees it.
#[derive(Clone)]
struct Source {
    feed: Feed,
    endpoint: Arc<Endpoint>,
    /// Whether the feed may have a batch, or have closed.
    woken: Arc<AtomicBool>,
}

struct Pending {
    /// Dropped first, which ends the reads before the batch lets go of their pages.
    reads: Reads,
    batch: Batch,
    source: Source,
    /// When it was last known to be wanted.
    wanted_at: Time,
}

pub(super) struct Progress {
    worker: Arc<Worker>,
    arrivals: Mutex<Vec<Source>>,
    /// Only the thread itself locks this.
    sources: Mutex<Vec<Source>>,
    stopping: AtomicBool,
}

impl Progress {
    pub fn new(worker: Arc<Worker>) -> Self {
        let (arrivals, sources, stopping) = Default::default();
        Self { worker, arrivals, sources, stopping }
    }

    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.worker.wake();
    }

    pub fn run(&self) {
        let (mut sources, mut pending) = (self.sources.lock(), Vec::new());
        let (mut last_busy, mut next_check, spinner) = (0, 0, Spinner::default());
        while !(self.stopping.load(SeqCst) && pending.is_empty()) {
            let (called, moved) = (self.worker.was_woken(), self.worker.progress());
            let ended = finish_ended(&mut pending);
            if called || ended {
                sources.append(&mut self.arrivals.lock());
                sources.retain(|source| fill_window(source, &mut pending));
            }
            let now = clock::now();
            if now >= next_check && !pending.is_empty() {
                pending.iter_mut().for_each(|it| it.abort_if_stalled(now));
                next_check = now + clock::nanos(STALL_CHECK_INTERVAL);
            }
            if called || moved || ended {
                last_busy = now;
            } else if now >= last_busy + SPIN || !spinner.pause(now) {
                self.worker.sleep((!pending.is_empty()).then_some(STALL_CHECK_INTERVAL));
            }
        }
        // A feed keeps its engine alive.
        sources.clear();
        self.arrivals.lock().clear();
    }
}

/// Starts the reads of as many batches as the window has room for. False once the link has closed.
fn fill_window(source: &Source, pending: &mut Vec<Pending>) -> bool {
    if !source.woken.swap(false, SeqCst) {
        return true;
    }
    let ours = |it: &&Pending| Arc::ptr_eq(&it.source.endpoint, &source.endpoint);
    for _ in pending.iter().filter(ours).count()..WINDOW {
        let Some(mut batch) = source.feed.next_batch() else { return source.feed.is_open() };
        let (from, _, to) = batch.copies();
        let reads = source.endpoint.read(from, to);
        pending.push(Pending { reads, batch, source: source.clone(), wanted_at: clock::now() });
    }
    source.woken.store(true, SeqCst);
    true
}

/// True if any batch has ended.
fn finish_ended(pending: &mut Vec<Pending>) -> bool {
    let (before, mut index) = (pending.len(), 0);
    while let Some(candidate) = pending.get_mut(index) {
        match candidate.reads.poll() {
            Some(result) => pending.remove(index).finish(result),
            None => index += 1,
        }
    }
    pending.len() < before
}

impl Pending {
    fn finish(self, result: io::Result<()>) {
        if let Err(error) = &result {
            self.source.feed.close(
                Cause::Unreadable.peer_lost(format_args!("cannot read its memory: {error}")),
            );
        }
        self.batch.finish(result);
    }

    fn abort_if_stalled(&mut self, now: Time) {
        let feed = &self.source.feed;
        if self.batch.is_wanted() {
            self.wanted_at = now;
        } else if now >= self.wanted_at + GRACE || !feed.is_open() {
            feed.close(Cause::Silent.peer_lost("it stalled in the middle of a read"));
            self.source.endpoint.abort();
        }
    }
}
