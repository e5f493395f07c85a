//! Takes slices through a codec. They are staged, since a codec cannot work inside a socket.

use std::io;

use kvferry_codecs::{Coding, Damaged};

use crate::{
    Cause,
    layout::Segment,
    memory::scatter::{gather, scatter},
    os,
    protocol::Slice,
    transport::{Driver, PageGuard},
};

/// One worker's staging memory. A lane borrows a buffer only while it has a coded slice under way.
#[derive(Debug, Default)]
pub(super) struct Coder {
    segments: Vec<Segment>,
    raw: Vec<u8>,
    spare: Vec<u8>,
}

/// The most bytes that a slice can have after a codec.
pub(super) fn most_coded_bytes(Slice { work, pieces }: &Slice) -> usize {
    work.plan.shapes(pieces.clone()).map(|piece| piece.most_coded_bytes()).sum()
}

pub(super) fn damaged(error: Damaged) -> io::Error {
    Cause::ProtocolViolation.io_error(format_args!("it broke the protocol: {error}"))
}

impl Coder {
    pub fn borrow(&mut self, len: usize) -> io::Result<Vec<u8>> {
        os::resize(&mut self.spare, len).map(|()| std::mem::take(&mut self.spare))
    }

    pub fn give_back(&mut self, buffer: Vec<u8>) {
        self.spare = buffer;
    }

    /// Encodes a slice from its pages, and lets go of them as soon as they are copied.
    pub fn encode(
        &mut self,
        guard: PageGuard,
        slice: &Slice,
        coding: &Coding,
    ) -> io::Result<Vec<u8>> {
        self.stage(slice)?;
        gather(guard.pools(), &self.segments, &mut self.raw)?;
        drop(guard);
        let room = self.borrow(most_coded_bytes(slice))?;
        Ok(encode(slice, coding, &mut self.raw, room))
    }

    /// Decodes a slice into its pages, unless its request has ended.
    pub fn decode(&mut self, driver: &Driver, slice: &Slice, coded: &[u8]) -> io::Result<()> {
        self.stage(slice)?;
        decode(slice, coded, &mut self.raw)?;
        let Some(guard) = driver.enter(slice.work.job) else { return Ok(()) };
        scatter(guard.pools(), &self.segments, &self.raw).map(drop)
    }

    fn stage(&mut self, slice: &Slice) -> io::Result<()> {
        slice.work.segments(slice.pieces.clone(), &mut self.segments);
        os::resize(&mut self.raw, Segment::total(&self.segments))
    }
}

/// Fills `coded`, which has [`most_coded_bytes`], and cuts it to length. `raw` is spoilt.
pub(super) fn encode(
    slice: &Slice,
    coding: &Coding,
    mut raw: &mut [u8],
    mut coded: Vec<u8>,
) -> Vec<u8> {
    let mut written = 0;
    for piece in slice.work.plan.shapes(slice.pieces.clone()) {
        let (own, rest) = raw.split_at_mut(piece.raw_bytes());
        if *coding != Coding::Lossless {
            piece.mask_unwritten(slice.work.pages.written, own);
        }
        (raw, written) = (rest, written + piece.encode(coding, own, &mut coded[written..]));
    }
    coded.truncate(written);
    coded
}

pub(super) fn decode(slice: &Slice, mut coded: &[u8], mut raw: &mut [u8]) -> io::Result<()> {
    for piece in slice.work.plan.shapes(slice.pieces.clone()) {
        let (own, rest) = raw.split_at_mut(piece.raw_bytes());
        (coded, raw) = (&coded[piece.decode(coded, own).map_err(damaged)?..], rest);
    }
    if coded.is_empty() { Ok(()) } else { Err(damaged(Damaged)) }
}
