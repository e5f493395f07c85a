//! Brings a lane's slices from the GPU to pinned buffers, many with one launch. While one buffer is
//! on the wire, the next is being filled.

use std::{collections::VecDeque, io, ops::Range, sync::Arc};

use super::{PageGuard, choice::coder_of};
use crate::{
    layout::Segment,
    memory::cuda::{Device, STAGING_BYTES, Staging},
    protocol::{SLICE_BYTES, Slice, SliceHeader},
};

/// Bounds how long a launch keeps pages on guard when slices are tiny.
const MOST_SLICES: usize = 64;

pub(super) type Taken = (SliceHeader, Slice, PageGuard);

pub(super) struct Download {
    device: Arc<Device>,
    sending: Option<Gathered>,
    coming: Option<Gathered>,
    /// What the next launch aims for. It starts small, so that the first bytes leave soon and the
    /// other lanes get their share of a short request.
    goal: usize,
}

/// The slices of one launch.
struct Gathered {
    /// Dropped first, which ends the copy before the guards let go of its pages.
    staging: Staging,
    guards: Vec<PageGuard>,
    /// Those still to be sent, each with its place in the buffer.
    slices: VecDeque<(SliceHeader, Slice, Range<usize>)>,
}

impl Download {
    pub fn new(device: Arc<Device>) -> Self {
        Self { device, sending: None, coming: None, goal: SLICE_BYTES as usize }
    }

    /// The next slice to send, and where it lies in [`Download::buffer`].
    pub fn next(
        &mut self,
        mut take: impl FnMut() -> Option<Taken>,
    ) -> io::Result<Option<(SliceHeader, Slice, Range<usize>)>> {
        if self.sending.as_ref().is_none_or(|it| it.slices.is_empty()) {
            self.sending = self.coming.take();
            if self.sending.is_none() {
                self.goal = SLICE_BYTES as usize;
                self.sending = self.start(&mut take)?;
            }
            if self.sending.is_some() {
                self.coming = self.start(&mut take)?;
            }
        }
        let Some(sending) = &mut self.sending else { return Ok(None) };
        sending.finish()?;
        Ok(sending.slices.pop_front())
    }

    pub fn buffer(&mut self) -> io::Result<&mut [u8]> {
        self.sending.as_mut().expect("a slice is being sent").staging.wait()
    }

    /// Lets go of all pages. Call this before waiting for the peer.
    pub fn finish_copies(&mut self) -> io::Result<()> {
        self.coming.as_mut().map_or(Ok(()), Gathered::finish)
    }

    fn start(&mut self, take: &mut impl FnMut() -> Option<Taken>) -> io::Result<Option<Gathered>> {
        let (mut slices, mut guards, mut bytes) = (VecDeque::new(), Vec::new(), 0);
        let (mut segments, mut own) = (Vec::new(), Vec::new());
        while bytes + SLICE_BYTES as usize <= self.goal
            && slices.len() < MOST_SLICES
            && let Some((header, slice, guard)) = take()
        {
            // A coder that reads the pages itself takes long, so a lane takes few such slices ahead.
            if coder_of(&slice.work).is_some_and(|coder| !coder.is_staged(&slice)) {
                slices.push_back((header, slice, 0..0));
                guards.push(guard);
                break;
            }
            slice.work.segments(slice.pieces.clone(), &mut own);
            segments.extend(&own);
            let place = bytes..bytes + Segment::total(&own);
            bytes = place.end;
            slices.push_back((header, slice, place));
            guards.push(guard);
        }
        if guards.is_empty() {
            return Ok(None);
        }
        self.goal = STAGING_BYTES.min(2 * self.goal);
        let mut staging = Staging::borrow(&self.device, bytes)?;
        staging.start_gather(guards[0].pools(), &segments)?;
        Ok(Some(Gathered { staging, guards, slices }))
    }
}

impl Gathered {
    fn finish(&mut self) -> io::Result<()> {
        self.staging.wait()?;
        for (guard, (_, slice, _)) in self.guards.drain(..).zip(&self.slices) {
            // A checksum reads the pages again, so one that changed meanwhile is caught. A coded
            // slice is summed when it is encoded.
            if slice.work.coding.is_none() {
                guard.finish(slice);
            }
        }
        Ok(())
    }
}
