//! Slices that the sender prepares, as under a codec. Each travels as one active message.

use std::{io, sync::Arc};

use super::{
    endpoint::Endpoint,
    ffi::{Handle, Received, Status},
    messages::{ID_BYTES, open},
};
use crate::{
    layout::Segment,
    memory::scatter::{gather, scatter},
    payload::{Buffers, Outgoing, Room, Sink, Source},
    protocol::{Class, SliceHeader, violation},
    sync::Mutex,
    transport::Feed,
};

/// Messages under way on one endpoint. A receiver that falls behind thus holds its sender up.
const WINDOW: usize = 2;

/// The messages that have come to one worker, each with its link's address.
#[derive(Default)]
pub(super) struct Inbox(pub Mutex<Vec<(u64, Vec<u8>)>>);

pub(super) unsafe extern "C" fn on_slice(
    inbox: Handle,
    header: *const u8,
    header_len: usize,
    body: *const u8,
    len: usize,
    received: &Received,
) -> Status {
    // SAFETY: the worker registered its own inbox, which outlives it, and these are its arguments.
    let (inbox, message) =
        unsafe { (&*inbox.cast::<Inbox>(), open((header, header_len), (body, len), received)) };
    inbox
        .0
        .lock()
        .extend(message.map(|(address, body)| (u64::from_le_bytes(address), body.to_vec())));
    0
}

/// One thread's share of one link's slices, both ways.
pub(super) struct SliceLane {
    buffers: Buffers,
    /// The express queue's comes first.
    sources: [Source; 2],
    sink: Sink,
    peer_address: u64,
    /// Each message that is under way holds a clone, which counts them.
    tally: Arc<()>,
}

impl SliceLane {
    pub fn new(feed: &Feed) -> Self {
        Self {
            buffers: feed.buffers(),
            sources: [Class::Express, Class::Bulk].map(|class| feed.source(class)),
            sink: feed.sink(),
            peer_address: feed.peer_address(),
            tally: Arc::default(),
        }
    }

    /// Sends one slice. `None` if the window is full, and false if none waits.
    pub fn send(&mut self, endpoint: &Endpoint) -> io::Result<Option<bool>> {
        let Self { buffers, sources, peer_address, tally, .. } = self;
        if Arc::strong_count(tally) > WINDOW {
            return sources.iter_mut().try_for_each(Source::pause).map(|()| None);
        }
        for source in sources {
            let Some(header) = source.next(buffers)? else { continue };
            let mut message = endpoint.message(*peer_address, SliceHeader::BYTES + source.left());
            message[ID_BYTES..][..SliceHeader::BYTES].copy_from_slice(&header.encode());
            while source.left() > 0 {
                let at = message.len() - source.left();
                source.write_with(buffers, |rest| copy_out(rest, &mut message[at..]))?;
            }
            source.pause()?;
            return endpoint.send_slice(message, tally.clone()).map(|()| Some(true));
        }
        Ok(Some(false))
    }

    pub fn receive(&mut self, message: &[u8]) -> io::Result<()> {
        let parts =
            message.split_first_chunk().map(|(header, bytes)| (SliceHeader::decode(header), bytes));
        let whole = parts.filter(|(header, bytes)| header.bytes == bytes.len() as u64);
        let (header, bytes) = whole.ok_or_else(|| violation("a slice of the wrong size"))?;
        self.sink.begin(&header, &mut self.buffers)?;
        while self.sink.left() > 0 {
            let rest = &bytes[bytes.len() - self.sink.left() as usize..];
            self.sink.read_with(&mut self.buffers, |room| match room {
                Room::Pages(pools, to) => scatter(pools, to, rest),
                Room::Staged(room) => Ok(copy(rest, room)),
            })?;
        }
        self.sink.pause(&self.buffers.driver);
        Ok(())
    }
}

fn copy_out(rest: Outgoing<'_>, room: &mut [u8]) -> io::Result<usize> {
    match rest {
        Outgoing::Pages(pools, from) => gather(pools, from, room).map(|_| Segment::total(from)),
        Outgoing::Staged(bytes) => Ok(copy(bytes, room)),
    }
}

fn copy(from: &[u8], to: &mut [u8]) -> usize {
    let bytes = from.len().min(to.len());
    to[..bytes].copy_from_slice(&from[..bytes]);
    bytes
}
