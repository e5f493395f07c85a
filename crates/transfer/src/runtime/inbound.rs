//! Receiving slices from a data lane, straight into their pages.

use std::{
    io::{self, Read},
    os::fd::AsFd,
};

use super::{Shared, digest::digest};
use crate::{
    net::Stream,
    protocol::{LinkId, Slice, SliceHeader, Violation},
    sys::scatter::{self, Cursor},
};

#[derive(Debug, Default)]
pub(super) struct Inbound {
    header: [u8; SliceHeader::BYTES],
    header_read: usize,
    /// The payload still to come, and where it goes. Without a slice it is discarded.
    left: u64,
    slice: Option<Slice>,
    cursor: Cursor,
}

impl Inbound {
    /// Reads to the end of a slice, or fails with `WouldBlock` and goes on from there next time.
    pub fn step(
        &mut self,
        shared: &Shared,
        link: LinkId,
        stream: &mut Stream,
        buffer: &mut [u8],
    ) -> io::Result<()> {
        while self.header_read < SliceHeader::BYTES {
            self.header_read += stream.read(&mut self.header[self.header_read..])?;
            if self.header_read == SliceHeader::BYTES {
                self.begin(shared, link).map_err(io::Error::other)?;
            }
        }
        while self.left > 0 {
            let room = self.left.min(buffer.len() as u64) as usize;
            let job = self.slice.as_ref().map(|slice| slice.work.job);
            let landed = job.and_then(|job| {
                shared.touch(job, || self.land(shared, stream, &mut buffer[..room]))
            });
            let Some(landed) = landed else {
                self.slice = None;
                self.left -= stream.read(&mut buffer[..room])? as u64;
                // Back to the worker's loop, so that endless junk cannot hold the thread.
                return Ok(());
            };
            self.left -= landed? as u64;
        }
        self.header_read = 0;
        if let Some(slice) = self.slice.take() {
            let digest = digest(shared, &slice);
            shared.step(|state, now| state.machine.finish_slice(&slice, digest, now));
        }
        Ok(())
    }

    fn begin(&mut self, shared: &Shared, link: LinkId) -> Result<(), Violation> {
        let header = SliceHeader::decode(&self.header);
        self.left = header.bytes;
        self.slice = shared.step(|state, now| state.machine.accept_slice(link, &header, now))?;
        let Some(Slice { work, pieces }) = &self.slice else { return Ok(()) };
        let expected = self.cursor.refill(|list| work.segments(pieces.clone(), list));
        if expected as u64 == header.bytes {
            Ok(())
        } else {
            Err(Violation("a slice of the wrong size"))
        }
    }

    fn land(
        &mut self,
        shared: &Shared,
        stream: &mut Stream,
        buffer: &mut [u8],
    ) -> io::Result<usize> {
        let (pools, to) = (&shared.identity.pools, self.cursor.rest());
        let bytes = if stream.is_plain() {
            Stream::not_ended(scatter::receive(stream.socket.as_fd(), pools, to))?
        } else {
            let read = stream.read(buffer)?;
            scatter::scatter(pools, to, &buffer[..read])
        };
        self.cursor.advance(bytes);
        Ok(bytes)
    }
}
