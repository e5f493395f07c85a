//! Takes a lane's slices from pinned buffers to the GPU, many at a time and decoded on the
//! way. While one buffer is being emptied, the next is filled from the wire.

use std::{io, ops::Range, sync::Arc};

use super::{Driver, PageGuard, blocks, checksum::Sums, choice::Payload};
use crate::{
    Error,
    memory::{
        Mode,
        cuda::{CheckedCode, Device, SLICE_ALIGNMENT, Staging, Worklist},
    },
    protocol::Slice,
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
    code: Option<CheckedCode>,
}

struct PendingCopy {
    /// Dropped first, which ends the copy before the guards let go of its pages.
    staging: Staging,
    slices: Vec<(Slice, Sums, PageGuard)>,
}

impl Upload {
    pub fn new(device: Arc<Device>) -> Self {
        Self { device, filling: None, arrived: Vec::new(), reserved: 0..0, pending_copy: None }
    }

    /// Makes room for the next slice.
    pub fn reserve(&mut self, bytes: usize, driver: &Driver) -> io::Result<()> {
        self.reserved.end = self.reserved.end.next_multiple_of(SLICE_ALIGNMENT);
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
    pub fn push(&mut self, slice: Slice) -> io::Result<()> {
        let code = match Payload::of(&slice) {
            Payload::Blocks(_) => Some(blocks::check(&slice, self.room()?)?),
            _ => None,
        };
        self.arrived.push(Arrived { slice, at: self.reserved.start, code });
        self.reserved.start = self.reserved.end;
        Ok(())
    }

    /// Lands all whole slices, and lets go of their pages. Call this before waiting for the peer.
    pub fn flush(&mut self, driver: &Driver) {
        let Some(staging) = self.filling.take() else { return drop(self.finish(driver)) };
        self.launch(staging, driver);
        // An idle lane keeps no buffer.
        self.filling = self.finish(driver).filter(|_| !self.reserved.is_empty());
    }

    fn launch(&mut self, mut staging: Staging, driver: &Driver) {
        let mut list = Worklist::new(&driver.0.context().pools, Mode::Write);
        let (mut slices, mut segments) = (Vec::new(), Vec::new());
        for Arrived { slice, at, code } in self.arrived.drain(..) {
            let Some(guard) = driver.enter(slice.work.job) else { continue };
            let sums = if let (Payload::Blocks(coding), Some(code)) = (Payload::of(&slice), code) {
                blocks::list_decoding(&slice, coding, &code, at, &mut list)
            } else {
                slice.work.segments(slice.pieces.clone(), &mut segments);
                list.copy(&segments, at);
                Sums::of_pages(&slice, &mut list)
            };
            slices.push((slice, sums, guard));
        }
        if !slices.is_empty()
            && let Err(error) = staging.start(&list)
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
        match staging.outcomes() {
            Ok(outcomes) => slices
                .into_iter()
                .for_each(|(slice, sums, guard)| guard.finish_with(&slice, sums.digest(outcomes))),
            Err(error) => fail(slices, error, driver),
        }
        Some(staging)
    }
}

fn fail(slices: Vec<(Slice, Sums, PageGuard)>, cause: io::Error, driver: &Driver) {
    let error = Error::system("write pages on the GPU")(cause);
    for (slice, _, _guard) in slices {
        driver.step(|machine, _| machine.fail(slice.work.job.id, error.clone()));
    }
}
