//! Receiving slices from a data lane.

use std::{
    io::{self, Read},
    os::fd::AsFd,
};

use crate::{
    link::Stream,
    memory::scatter::{receive, scatter},
    payload::{Buffers, Room, Sink},
    protocol::SliceHeader,
};

pub(super) struct Inbound {
    pub sink: Sink,
    header: [u8; SliceHeader::BYTES],
    header_read: usize,
}

impl Inbound {
    pub fn new(sink: Sink) -> Self {
        Self { sink, header: [0; SliceHeader::BYTES], header_read: 0 }
    }

    /// Reads to the end of a slice, or fails with `WouldBlock` and goes on from there next time.
    pub fn step(&mut self, stream: &mut Stream, buffers: &mut Buffers) -> io::Result<()> {
        if self.sink.left() == 0 {
            while self.header_read < SliceHeader::BYTES {
                self.header_read += stream.read(&mut self.header[self.header_read..])?;
            }
            self.header_read = 0;
            self.sink.begin(&SliceHeader::decode(&self.header), buffers)?;
        }
        while self.sink.left() > 0 {
            self.sink.read_with(buffers, |room| read(stream, room))?;
            if self.sink.is_discarding() {
                break; // Back to the worker's loop, so that endless junk cannot hold the thread.
            }
        }
        Ok(())
    }
}

fn read(stream: &mut Stream, room: Room<'_>) -> io::Result<usize> {
    match room {
        Room::Staged(room) => stream.read(room),
        Room::Pages(pools, to) => stream
            .read_decrypted(|bytes| scatter(pools, to, bytes))
            .unwrap_or_else(|| Stream::not_ended(receive(stream.socket.as_fd(), pools, to))),
    }
}
