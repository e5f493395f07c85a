//! The work that a one-sided transport is handed.

use std::io;

use crate::{
    Cause, Error, Pool,
    memory::Cursor,
    payload::{Buffers, Driver, PageGuard, Sink, Source},
    protocol::{Class, LaneId, LinkId, Queue, Slice},
};

/// The copies of one slice, with a guard on the pages that they write.
pub(crate) struct Batch {
    slice: Slice,
    guard: PageGuard,
    from: Cursor,
    to: Cursor,
}

impl Batch {
    pub fn new(slice: Slice, guard: PageGuard) -> Self {
        let (mut from, mut to) = (Cursor::default(), Cursor::default());
        from.refill(|list| slice.work.remote_segments(slice.pieces.clone(), list));
        to.refill(|list| slice.work.segments(slice.pieces.clone(), list));
        Self { slice, guard, from, to }
    }

    /// The bytes to read in the peer's pools, our pools, and where in them those bytes go.
    pub fn copies(&mut self) -> (&mut Cursor, &[Pool], &mut Cursor) {
        (&mut self.from, self.guard.pools(), &mut self.to)
    }

    /// Whether the bytes will be hashed once they have landed, and so had better stay in the cache.
    pub fn is_hashed(&self) -> bool {
        self.slice.work.checksum
    }

    /// False once the request has failed, and only waits for this batch to let go of its pages.
    pub fn is_wanted(&self) -> bool {
        self.guard.driver().step(|machine, _| machine.is_wanted(self.slice.work.job.id))
    }

    /// Call when nothing more will be written. An error fails the request.
    pub fn finish(self, result: io::Result<()>) {
        let Err(error) = result else { return self.guard.finish(&self.slice) };
        let error = Cause::Unreadable.peer_lost(format_args!("cannot read its memory: {error}"));
        self.guard.driver().step(|machine, _| machine.fail(self.slice.work.job.id, error));
    }
}

/// Where a [`QueuedReader`](super::QueuedReader) gets one link's batches, and its slices.
#[derive(Clone)]
pub(crate) struct Feed {
    driver: Driver,
    link: LinkId,
    address: u64,
}

impl Feed {
    /// The one lane of a link whose readers carry its slices.
    pub const LANE: LaneId = LaneId(0);

    /// The two sides of a link get different addresses, since they may be in one engine.
    pub fn new(driver: Driver, link: LinkId, token: u128, accepted: bool) -> Self {
        Self { driver, link, address: token as u64 ^ u64::from(accepted) }
    }

    /// What the peer calls this side of the link.
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn peer_address(&self) -> u64 {
        self.address ^ 1
    }

    pub fn buffers(&self) -> Buffers {
        Buffers::new(self.driver.clone())
    }

    pub fn source(&self, class: Class) -> Source {
        Source::new(self.link, Self::LANE, class, &self.driver)
    }

    pub fn sink(&self) -> Sink {
        Sink::new(self.link, Self::LANE, &self.driver)
    }

    pub fn next_batch(&self) -> Option<Batch> {
        let (slice, entry) = self.driver.step(|machine, now| {
            let slice = machine.next_slice(Queue::Reader(self.link), now)?;
            machine.enter(slice.work.job).map(|entry| (slice, entry))
        })?;
        Some(Batch::new(slice, PageGuard::new(&self.driver, entry)))
    }

    pub fn is_open(&self) -> bool {
        self.driver.step(|machine, _| machine.has_link(self.link))
    }

    pub fn close(&self, error: Error) {
        self.driver.0.close_link(self.link, error);
    }
}
