//! Receiving slices from a data lane: straight into their pages, unless they are coded.

use std::{
    io::{self, Read},
    os::fd::AsFd,
};

use super::{
    Shared,
    coder::most_coded_bytes,
    digest::{coded_digest, digest},
    lane::Tools,
};
use crate::{
    net::Stream,
    protocol::{LinkId, Slice, SliceHeader, Violation},
    sys::scatter::{self, Cursor},
};

#[derive(Debug)]
pub(super) struct Inbound {
    header: [u8; SliceHeader::BYTES],
    header_read: usize,
    /// The payload still to come, and where it goes. Without a slice it is discarded.
    left: u64,
    slice: Option<Slice>,
    cursor: Cursor,
    coded: Option<Vec<u8>>,
}

impl Inbound {
    pub fn new() -> Self {
        let (header, cursor) = ([0; SliceHeader::BYTES], Cursor::default());
        Self { header, header_read: 0, left: 0, slice: None, cursor, coded: None }
    }

    /// Reads to the end of a slice, or fails with `WouldBlock` and goes on from there next time.
    pub fn step(
        &mut self,
        shared: &Shared,
        link: LinkId,
        stream: &mut Stream,
        tools: &mut Tools,
    ) -> io::Result<()> {
        while self.header_read < SliceHeader::BYTES {
            self.header_read += stream.read(&mut self.header[self.header_read..])?;
            if self.header_read == SliceHeader::BYTES {
                self.begin(shared, link, tools).map_err(io::Error::other)?;
            }
        }
        while self.left > 0 {
            if let Some(coded) = &mut self.coded {
                let filled = coded.len() - self.left as usize;
                self.left -= stream.read(&mut coded[filled..])? as u64;
                continue;
            }
            let room = self.left.min(tools.buffer.len() as u64) as usize;
            let buffer = &mut tools.buffer[..room];
            let job = self.slice.as_ref().map(|slice| slice.work.job);
            let landed =
                job.and_then(|job| shared.touch(job, || self.land(shared, stream, buffer)));
            let Some(landed) = landed else {
                self.slice = None;
                self.left -= stream.read(buffer)? as u64;
                // Back to the worker's loop, so that endless junk cannot hold the thread.
                return Ok(());
            };
            self.left -= landed? as u64;
        }
        self.header_read = 0;
        let Some(slice) = self.slice.take() else { return Ok(()) };
        let digest = match self.coded.take() {
            None => digest(shared, &slice),
            Some(coded) => {
                tools.coder.decode(shared, &slice, &coded)?;
                let digest = coded_digest(&slice, &coded);
                tools.coder.give_back(coded);
                digest
            }
        };
        shared.step(|state, now| state.machine.finish_slice(&slice, digest, now));
        Ok(())
    }

    fn begin(&mut self, shared: &Shared, link: LinkId, tools: &mut Tools) -> Result<(), Violation> {
        let header = SliceHeader::decode(&self.header);
        self.left = header.bytes;
        self.slice = shared.step(|state, now| state.machine.accept_slice(link, &header, now))?;
        let Some(slice @ Slice { work, pieces }) = &self.slice else { return Ok(()) };
        if work.coding.is_some() {
            if header.bytes <= most_coded_bytes(slice) as u64 {
                self.coded = Some(tools.coder.borrow(header.bytes as usize));
                return Ok(());
            }
        } else if self.cursor.refill(|list| work.segments(pieces.clone(), list)) as u64
            == header.bytes
        {
            return Ok(());
        }
        Err(Violation("a slice of the wrong size"))
    }

    fn land(
        &mut self,
        shared: &Shared,
        stream: &mut Stream,
        buffer: &mut [u8],
    ) -> io::Result<usize> {
        let (pools, to) = (&shared.identity.pools, self.cursor.rest());
        let bytes = if let Some(device) = shared.identity.device() {
            device.receive(pools, to, |pinned| stream.read(pinned))?
        } else if stream.is_plain() {
            Stream::not_ended(scatter::receive(stream.socket.as_fd(), pools, to))?
        } else {
            let read = stream.read(buffer)?;
            scatter::scatter(pools, to, &buffer[..read])?
        };
        self.cursor.advance(bytes);
        Ok(bytes)
    }
}
