//! The unit of work that the protocol hands to transports.

use std::{
    any::Any,
    collections::VecDeque,
    ops::Range,
    sync::{Arc, OnceLock},
};

use kvferry_codecs::Coding;

use super::{EXPRESS_BYTES, JobId, Limits, LinkId, Mark};
use crate::layout::{Plan, Segment, SharedPages, Side};

/// A slice takes about 100 µs at memory speed, so nothing waits long behind one.
pub(crate) const SLICE_BYTES: u64 = 1 << 20;

/// Small requests have a connection and a thread of their own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Class {
    Express,
    Bulk,
}

/// Where slices wait for whoever can move them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Queue {
    /// To be sent on a data lane of this link.
    Wire(LinkId, Class),
    /// For the engine's workers: to be read from the peer's memory or, for a sender, only summed.
    Local(Class),
    /// To be read from this link's peer, by a reader that has threads of its own.
    Reader(LinkId),
}

/// What all slices of a job share.
#[derive(Debug)]
pub(crate) struct Work {
    pub job: JobId,
    pub plan: Arc<Plan>,
    pub pages: SharedPages,
    /// The sender's pages, in a one-sided read.
    pub remote_pages: Option<SharedPages>,
    pub checksum: bool,
    pub coding: Option<Coding>,
    /// What the slices of a `coding` share. The payload stage makes it for the first slice.
    pub coder: OnceLock<Box<dyn Any + Send + Sync>>,
}

#[derive(Debug, Clone)]
pub(crate) struct Slice {
    pub work: Arc<Work>,
    pub pieces: Range<u64>,
}

impl Work {
    /// Replaces `out` with where these pieces lie in this engine's pools.
    pub fn segments(&self, pieces: Range<u64>, out: &mut Vec<Segment>) {
        self.plan.segments(self.side(), &self.pages.read(), pieces, out);
    }

    pub fn side(&self) -> Side {
        if self.job.sending { Side::Source } else { Side::Target }
    }

    /// Replaces `out` with where these pieces of a one-sided read lie in the sender's pools.
    pub fn remote_segments(&self, pieces: Range<u64>, out: &mut Vec<Segment>) {
        let pages = self.remote_pages.as_ref().expect("only granted reads have remote pages");
        self.plan.segments(Side::Source, &pages.read(), pieces, out);
    }
}

/// Cuts a job into slices, as far as its pages are ready.
#[derive(Debug)]
pub(super) struct Slicer {
    pub work: Arc<Work>,
    pub queue: Queue,
    /// For each region: where its pieces end that have become ready.
    opened: Vec<u64>,
    /// Ready, and yet to be cut.
    ready: VecDeque<Range<u64>>,
    /// Slices that were lost with a lane. They go again exactly as they were cut.
    lost: Vec<Range<u64>>,
}

impl Slicer {
    pub fn new(work: Arc<Work>, queue: Queue) -> Self {
        Self { work, queue, opened: Vec::new(), ready: VecDeque::new(), lost: Vec::new() }
    }

    pub fn has_slice(&self) -> bool {
        !self.ready.is_empty() || !self.lost.is_empty()
    }

    /// True if the job had run dry and must be queued again.
    pub fn open(&mut self, Mark { layers, ends }: &Mark) -> bool {
        let was_dry = !self.has_slice();
        for (region, pieces) in self.work.plan.ready_pieces(*layers, ends.as_ref()).enumerate() {
            if region == self.opened.len() {
                self.opened.push(pieces.start);
            }
            let new = self.opened[region]..pieces.end;
            if new.is_empty() {
                continue;
            }
            self.opened[region] = new.end;
            match self.ready.back_mut() {
                Some(last) if last.end == new.start => last.end = new.end,
                _ => self.ready.push_back(new),
            }
        }
        was_dry && self.has_slice()
    }

    /// Like [`Slicer::open`], for slices to send again.
    pub fn repeat(&mut self, slices: impl DoubleEndedIterator<Item = Range<u64>>) -> bool {
        let was_dry = !self.has_slice();
        self.lost.extend(slices.rev());
        was_dry && self.has_slice()
    }

    fn slice_bytes(&self, Limits { slice_bytes, pools_on_gpu, .. }: Limits) -> u64 {
        let Work { plan, remote_pages, coding, checksum, .. } = &*self.work;
        // Finer slices let threads share a small read, and keep the work of a codec or a checksum
        // in the cache.
        let fine = coding.is_some()
            || *checksum
            || (remote_pages.is_some() && plan.bytes <= EXPRESS_BYTES);
        match (pools_on_gpu, self.queue) {
            // These never cross a lane.
            (true, Queue::Local(_)) => 16 * slice_bytes,
            (false, _) if fine => slice_bytes / 4,
            _ => slice_bytes,
        }
    }

    pub fn cut(&mut self, limits: Limits) -> Slice {
        let bytes = self.slice_bytes(limits);
        let pieces = self.lost.pop().unwrap_or_else(|| {
            let ready = self.ready.pop_front().expect("it has a slice");
            let end = self.work.plan.slice_end(ready.start, bytes).min(ready.end);
            if end < ready.end {
                self.ready.push_front(end..ready.end);
            }
            ready.start..end
        });
        Slice { work: self.work.clone(), pieces }
    }
}
