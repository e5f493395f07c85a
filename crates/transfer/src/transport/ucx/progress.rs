//! The thread of one UCX worker: it starts the reads of each batch and sees them end, and it sends
//! and takes slices.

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
    slices::SliceLane,
    worker::Worker,
};
use crate::{
    Cause, Error,
    os::{
        clock::{self, Time},
        spin::{SPIN, Spinner},
    },
    protocol::OfferDirectory,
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
    offers: Option<Arc<dyn OfferDirectory>>,
}

impl UcxReader {
    pub fn new(
        threads: &[Arc<Progress>],
        endpoints: Vec<Arc<Endpoint>>,
        offers: Option<Arc<dyn OfferDirectory>>,
    ) -> Self {
        let threads = threads.iter().map(|thread| (thread.clone(), Arc::default())).collect();
        Self { threads, endpoints: Mutex::new(endpoints), offers }
    }
}

impl QueuedReader for UcxReader {
    fn start(&self, feed: Feed) {
        for ((thread, woken), endpoint) in self.threads.iter().zip(self.endpoints.lock().drain(..))
        {
            thread.arrivals.lock().push(Peer {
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

    fn carries_slices(&self) -> bool {
        true
    }

    fn directory(&self) -> Option<Arc<dyn OfferDirectory>> {
        self.offers.clone()
    }
}

/// One link, as one thread sees it.
#[derive(Clone)]
struct Peer {
    feed: Feed,
    endpoint: Arc<Endpoint>,
    /// Whether the feed may have a batch or a slice, or have closed.
    woken: Arc<AtomicBool>,
}

struct Served {
    peer: Peer,
    lane: SliceLane,
    /// Whether a slice may wait to be sent.
    has_slices: bool,
}

impl Served {
    fn new(peer: Peer) -> Self {
        Self { lane: SliceLane::new(&peer.feed), peer, has_slices: false }
    }

    /// False once the link has closed.
    fn look_at_feed(&mut self, pending: &mut Vec<Pending>) -> bool {
        let woken = self.peer.woken.swap(false, SeqCst);
        self.has_slices |= woken;
        !woken || fill_window(&self.peer, pending)
    }

    /// True if a slice has left.
    fn send(&mut self) -> bool {
        if !self.has_slices {
            return false;
        }
        let sent = self.lane.send(&self.peer.endpoint).unwrap_or_else(|error| {
            self.peer.feed.close(Error::PeerLost(error.into()));
            Some(false)
        });
        self.has_slices = sent != Some(false);
        sent == Some(true)
    }

    fn receive(&mut self, message: &[u8]) {
        if let Err(error) = self.lane.receive(message) {
            self.peer.feed.close(Error::PeerLost(error.into()));
        }
    }
}

struct Pending {
    /// Dropped first, which ends the reads before the batch lets go of their pages.
    reads: Reads,
    batch: Batch,
    peer: Peer,
    /// When it was last known to be wanted.
    wanted_at: Time,
}

pub(super) struct Progress {
    worker: Arc<Worker>,
    arrivals: Mutex<Vec<Peer>>,
    /// Only the thread itself locks this.
    peers: Mutex<Vec<Served>>,
    stopping: AtomicBool,
}

impl Progress {
    pub fn new(worker: Arc<Worker>) -> Self {
        let (arrivals, peers, stopping) = Default::default();
        Self { worker, arrivals, peers, stopping }
    }

    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.worker.wake();
    }

    pub fn run(&self) {
        let (mut peers, mut pending) = (self.peers.lock(), Vec::new());
        let (mut last_busy, mut next_check, spinner) = (0, 0, Spinner::default());
        while !(self.stopping.load(SeqCst) && pending.is_empty()) {
            let (called, moved) = (self.worker.was_woken(), self.worker.progress());
            let ended = finish_ended(&mut pending);
            let messages = std::mem::take(&mut *self.worker.inbox.0.lock());
            if called || ended || !messages.is_empty() {
                peers.extend(
                    std::mem::take(&mut *self.arrivals.lock()).into_iter().map(Served::new),
                );
                peers.retain_mut(|it| it.look_at_feed(&mut pending));
            }
            for (address, message) in &messages {
                let link = peers.iter_mut().find(|it| it.peer.feed.address() == *address);
                link.into_iter().for_each(|it| it.receive(message));
            }
            let sent = peers.iter_mut().fold(false, |any, it| it.send() | any);
            let now = clock::now();
            if now >= next_check && !pending.is_empty() {
                pending.iter_mut().for_each(|it| it.abort_if_stalled(now));
                next_check = now + clock::nanos(STALL_CHECK_INTERVAL);
            }
            if called || moved || ended || sent {
                last_busy = now;
            } else if now >= last_busy + SPIN || !spinner.pause(now) {
                let is_waiting = !pending.is_empty() || peers.iter().any(|it| it.has_slices);
                self.worker.sleep(is_waiting.then_some(STALL_CHECK_INTERVAL));
            }
        }
        // A feed keeps its engine alive.
        peers.clear();
        self.arrivals.lock().clear();
    }
}

/// Starts the reads of as many batches as the window has room for. False once the link has closed.
fn fill_window(peer: &Peer, pending: &mut Vec<Pending>) -> bool {
    let ours = |it: &&Pending| Arc::ptr_eq(&it.peer.endpoint, &peer.endpoint);
    for _ in pending.iter().filter(ours).count()..WINDOW {
        let Some(mut batch) = peer.feed.next_batch() else { return peer.feed.is_open() };
        let (from, _, to) = batch.copies();
        let reads = peer.endpoint.read(from, to);
        pending.push(Pending { reads, batch, peer: peer.clone(), wanted_at: clock::now() });
    }
    peer.woken.store(true, SeqCst);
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
            self.peer.feed.close(
                Cause::Unreadable.peer_lost(format_args!("cannot read its memory: {error}")),
            );
        }
        self.batch.finish(result);
    }

    fn abort_if_stalled(&mut self, now: Time) {
        let feed = &self.peer.feed;
        if self.batch.is_wanted() {
            self.wanted_at = now;
        } else if now >= self.wanted_at + GRACE || !feed.is_open() {
            feed.close(Cause::Silent.peer_lost("it stalled in the middle of a read"));
            self.peer.endpoint.abort();
        }
    }
}
