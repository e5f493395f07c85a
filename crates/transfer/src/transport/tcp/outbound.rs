//! Sending slices on a data lane.
//!
//! The socket gets a copy of the pages. `vmsplice` would save that copy, but the kernel would then
//! read them at a time of the peer's choosing, also after their release.

use std::{
    io::{self, IoSlice, Write},
    os::fd::AsFd,
};

use socket2::SockRef;

use crate::{
    link::{BATCH_BYTES, Stream},
    memory::scatter,
    payload::{Buffers, Outgoing, Source},
    protocol::SliceHeader,
};

pub(super) struct Outbound {
    pub source: Source,
    header: [u8; SliceHeader::BYTES],
    header_sent: usize,
}

impl Outbound {
    pub fn new(source: Source) -> Self {
        Self { source, header: [0; SliceHeader::BYTES], header_sent: SliceHeader::BYTES }
    }

    /// Sends to the end of a slice, or fails with `WouldBlock` and goes on from there next time.
    /// False when no slice waits.
    pub fn step(&mut self, stream: &mut Stream, buffers: &mut Buffers) -> io::Result<bool> {
        if self.header_sent == SliceHeader::BYTES && self.source.left() == 0 {
            stream.flush()?;
            let Some(header) = self.source.next(buffers)? else { return Ok(false) };
            (self.header, self.header_sent) = (header.encode(), 0);
        }
        while self.header_sent < SliceHeader::BYTES {
            let rest = &self.header[self.header_sent..];
            self.header_sent += if stream.is_plain() {
                SockRef::from(&**stream.socket).send_with_flags(rest, libc::MSG_MORE)?
            } else {
                stream.write(rest)?
            };
        }
        while self.source.left() > 0 {
            self.source.write_with(buffers, |rest| write(stream, rest))?;
        }
        Ok(true)
    }
}

fn write(stream: &mut Stream, rest: Outgoing<'_>) -> io::Result<usize> {
    match rest {
        Outgoing::Staged(bytes) => stream.write(bytes),
        Outgoing::Pages(pools, from) if stream.is_plain() => {
            scatter::send(stream.socket.as_fd(), pools, from)
        }
        Outgoing::Pages(pools, from) => {
            scatter::view(pools, scatter::covering(from, BATCH_BYTES), |parts| {
                stream.write_vectored(&Vec::from_iter(parts.iter().map(|it| IoSlice::new(it))))
            })?
        }
    }
}
