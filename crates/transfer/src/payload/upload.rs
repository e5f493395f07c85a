//! Takes a lane's slices from pinned buffers to the GPU, many with one launch. While one buffer is
//! being emptied, the next is filled from the wire.

use std::{io, ops::Range, sync::Arc};

use super::{Driver, PageGuard};
use crate::{
    Error,
    memory::cuda::{Device, Staging},
    protocol::{Digest, Slice},
};

/// Bounds how long a launch keeps pages on guard when slices are tiny.
const MOST_SLICES: usize = 64;

pub(super) struct Upload {
    device: Arc<Device>,
    filling: Option<Staging>,
    /// The whole slices in that buffer.
    arrived: Vec<Arrived>,
    /// Where in it the slice that is on its way goes. Between slices this is empty.
    reserved: Range<usize>,
    pending_copy: Option<PendingCopy>,
}

struct Arrived {
    slice: Slice,
    at: usize,
    /// The sum of its coded bytes, if it had a codec.
    digest: Option<Digest>,
}

struct PendingCopy {
    /// Dropped first, which ends the copy before the guards let go of its pages.
    staging: Staging,
    slices: Vec<(Arrived, PageGuard)>,
}

impl Upload {
    pub fn new(device: Arc<Device>) -> Self {
        Self { device, filling: None, arrived: Vec::new(), reserved: 0..0, pending_copy: None }
    }

    /// Makes room for the next slice.
    pub fn reserve(&mut self, bytes: usize, driver: &Driver) -> io::Result<()> {
        let is_full = |it: &mut Staging| {
            self.reserved.end + bytes > it.capacity() || self.arrived.len() == MOST_SLICES
        };
        if let Some(full) = self.filling.take_if(is_full) {
            self.launch(full, driver);
        }
        if self.filling.is_none() {
            (self.filling, self.reserved) = (Some(Staging::borrow(&self.device, bytes)?), 0..0);
        }
        self.reserved = self.reserved.end..self.reserved.end + bytes;
        Ok(())
    }

    pub fn room(&mut self) -> io::Result<&mut [u8]> {
        Ok(&mut self.filling.as_mut().expect("room is reserved").wait()?[self.reserved.clone()])
    }

    /// The room now holds this slice.
    pub fn push(&mut self, slice: Slice, digest: Option<Digest>) {
        self.arrived.push(Arrived { slice, at: self.reserved.start, digest });
        self.reserved.start = self.reserved.end;
    }

    /// Lands all whole slices, and lets go of their pages. Call this before waiting for the peer.
    pub fn flush(&mut self, driver: &Driver) {
        let Some(staging) = self.filling.take() else { return drop(self.finish(driver)) };
        self.launch(staging, driver);
        // An idle lane keeps no buffer.
        self.filling = self.finish(driver).filter(|_| !self.reserved.is_empty());
    }

    fn launch(&mut self, mut staging: Staging, driver: &Driver) {
        let wanted = |it: Arrived| driver.enter(it.slice.work.job).map(|guard| (it, guard));
        let mut slices: Vec<_> = self.arrived.drain(..).filter_map(wanted).collect();
        let (mut segments, mut own, mut runs) = (Vec::new(), Vec::new(), Vec::new());
        for (Arrived { slice, at, .. }, _) in &slices {
            slice.work.segments(slice.pieces.clone(), &mut own);
            segments.extend(&own);
            runs.push((*at, own.len()));
        }
        if let Some((_, guard)) = slices.first()
            && let Err(error) = staging.start_scatter(guard.pools(), &segments, &runs)
        {
            let _ = staging.wait();
            fail(std::mem::take(&mut slices), error, driver);
        }
        let started = PendingCopy { staging, slices };
        self.finish(driver);
        self.pending_copy = Some(started);
    }

    /// Waits for the last launch, reports its slices, and returns its buffer.
    fn finish(&mut self, driver: &Driver) -> Option<Staging> {
        let PendingCopy { mut staging, slices } = self.pending_copy.take()?;
        match staging.wait() {
            Ok(_) => slices.into_iter().for_each(|(it, guard)| match it.digest {
                Some(digest) => guard.finish_with(&it.slice, digest),
                None => guard.finish(&it.slice),
            }),
            Err(error) => fail(slices, error, driver),
        }
        Some(staging)
    }
}

fn fail(slices: Vec<(Arrived, PageGuard)>, cause: io::Error, driver: &Driver) {
    let error = Error::system("write pages on the GPU")(cause);
    for (Arrived { slice, .. }, _guard) in slices {
        driver.step(|machine, _| machine.fail(slice.work.job.id, error.clone()));
    }
}
