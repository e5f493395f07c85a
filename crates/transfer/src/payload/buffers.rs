//! The staging memory that the lanes of one thread share.

use std::io;

use super::Driver;
use crate::{layout::Segment, os, protocol::Slice};

/// Padding and discarded payload pass through a buffer of this size.
const SCRATCH_BYTES: usize = 64 << 10;

pub(crate) struct Buffers {
    pub driver: Driver,
    pub(super) scratch: Vec<u8>,
    /// Where the slice that is being coded lies, and a copy of it.
    pub(super) segments: Vec<Segment>,
    pub(super) raw: Vec<u8>,
    /// For coded bytes. A lane takes it only while it has such a slice under way.
    pub(super) spare: Vec<u8>,
}

impl Buffers {
    pub fn new(driver: Driver) -> Self {
        let (segments, raw, spare) = Default::default();
        Self { driver, scratch: vec![0; SCRATCH_BYTES], segments, raw, spare }
    }

    /// Fits `segments` and `raw` to a slice.
    pub(super) fn fit(&mut self, slice: &Slice) -> io::Result<()> {
        slice.work.segments(slice.pieces.clone(), &mut self.segments);
        os::resize(&mut self.raw, Segment::total(&self.segments))
    }
}
