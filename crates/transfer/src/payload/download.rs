//! Brings a lane's slices from the GPU to pinned buffers, many at a time and coded on the way.
//! While one buffer is on the wire, the next is being filled.

use std::{collections::VecDeque, io, ops::Range, sync::Arc};

use super::{PageGuard, blocks, checksum::Sums, choice::Payload};
use crate::{
    memory::{
        Mode,
        cuda::{Device, SLICE_ALIGNMENT, STAGING_BYTES, Staging, Worklist},
    },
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
    /// One for each of the first slices, until the GPU has ended.
    under_way: Vec<UnderWay>,
    /// Those still to be sent, each with its place in the buffer.
    slices: VecDeque<(SliceHeader, Slice, Range<usize>)>,
}

struct UnderWay {
    guard: PageGuard,
    sums: Sums,
    /// Under a codec, the outcome that tells its length.
    length: Option<usize>,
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
        let Some(first) = take() else { return Ok(None) };
        let mut list = Worklist::new(first.2.pools(), Mode::Read);
        let (mut slices, mut under_way, mut segments) = (VecDeque::new(), Vec::new(), Vec::new());
        let (mut next, mut end) = (Some(first), 0usize);
        while let Some((header, slice, guard)) = next.take() {
            let (length, sums);
            let start = end.next_multiple_of(SLICE_ALIGNMENT);
            (length, sums, end) = match Payload::of(&slice) {
                // That coder reads the pages itself and takes long, so a lane takes few such slices ahead.
                Payload::Calibrated(_) => {
                    slices.push_back((header, slice, 0..0));
                    break;
                }
                Payload::Blocks(coding) => {
                    let (length, sums, end) =
                        blocks::list_encoding(&slice, coding, start, &mut list);
                    (Some(length), sums, end)
                }
                Payload::Raw => {
                    slice.work.segments(slice.pieces.clone(), &mut segments);
                    // The sums read the pages again, so one that changed meanwhile is caught.
                    (None, Sums::of_pages(&slice, &mut list), list.copy(&segments, start))
                }
            };
            slices.push_back((header, slice, start..end));
            under_way.push(UnderWay { guard, sums, length });
            if end + SLICE_BYTES as usize <= self.goal && slices.len() < MOST_SLICES {
                next = take();
            }
        }
        self.goal = STAGING_BYTES.min(2 * self.goal);
        let mut gathered =
            Gathered { staging: Staging::borrow(&self.device, end)?, under_way, slices };
        gathered.staging.start(&list)?;
        Ok(Some(gathered))
    }
}

impl Gathered {
    fn finish(&mut self) -> io::Result<()> {
        let outcomes = self.staging.outcomes()?;
        for (it, (_, slice, place)) in self.under_way.drain(..).zip(&mut self.slices) {
            place.end = it.length.map_or(place.end, |at| place.start + outcomes[at].bytes as usize);
            it.guard.finish_with(slice, it.sums.digest(outcomes));
        }
        Ok(())
    }
}
