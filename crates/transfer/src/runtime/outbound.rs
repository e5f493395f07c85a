//! Sending slices on a data lane, without a copy where the kernel allows it.

use std::{
    io::{self, Write},
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use socket2::SockRef;

use super::{
    Shared,
    digest::{coded_digest, digest},
    lane::Tools,
};
use crate::{
    net::Stream,
    protocol::{JobId, Queue, SLICE_BYTES, Slice, SliceHeader},
    sys::scatter::{self, Cursor},
};

/// Below this mean segment size, pinning pages costs more than copying them.
const MIN_LENT_SEGMENT: usize = 4096;
/// Pipes count against a per-user limit, so a worker keeps few and copies when it runs out.
const PIPES_PER_WORKER: usize = 4;

#[derive(Debug)]
pub(super) struct Outbound {
    queue: Queue,
    sending: Option<Sending>,
    cursor: Cursor,
}

#[derive(Debug)]
struct Sending {
    job: JobId,
    header: [u8; SliceHeader::BYTES],
    header_sent: usize,
    /// Payload that the socket has yet to take; `piped` of it already waits in the pipe.
    left: usize,
    piped: usize,
    pipe: Option<Pipe>,
    /// The payload, if it went through a codec.
    coded: Option<Vec<u8>>,
}

impl Outbound {
    pub fn new(queue: Queue) -> Self {
        Self { queue, sending: None, cursor: Cursor::default() }
    }

    /// Sends to the end of a slice, or fails with `WouldBlock` and goes on from there next time.
    /// False when no slice waits.
    pub fn step(
        &mut self,
        shared: &Shared,
        stream: &mut Stream,
        tools: &mut Tools,
    ) -> io::Result<bool> {
        if self.sending.is_none() {
            stream.flush()?;
            let taken = shared.step(|state, now| {
                let slice = state.machine.next_slice(self.queue, now)?;
                Some((state.machine.header_for(&slice), slice))
            });
            let Some((header, slice)) = taken else { return Ok(false) };
            self.sending = self.begin(shared, header, &slice, stream.is_plain(), tools)?;
        }
        let Some(sending) = &mut self.sending else { return Ok(true) };
        while sending.header_sent < SliceHeader::BYTES {
            let rest = &sending.header[sending.header_sent..];
            sending.header_sent += if stream.is_plain() {
                SockRef::from(&stream.socket).send_with_flags(rest, libc::MSG_MORE)?
            } else {
                stream.write(rest)?
            };
        }
        while sending.left > 0 {
            sending.advance(shared, stream, &mut self.cursor, tools)?;
        }
        if let Some(Sending { pipe, coded, .. }) = self.sending.take() {
            tools.pipes.spare.extend(pipe);
            coded.into_iter().for_each(|buffer| tools.coder.give_back(buffer));
        }
        Ok(true)
    }

    /// `None` if the offer ended before its pages could be coded.
    fn begin(
        &mut self,
        shared: &Shared,
        header: SliceHeader,
        slice: &Slice,
        plain: bool,
        tools: &mut Tools,
    ) -> io::Result<Option<Sending>> {
        let (left, digest, pipe, coded) = if let Some(coding) = &slice.work.coding {
            let Some(coded) = tools.coder.encode(shared, slice, coding)? else { return Ok(None) };
            (coded.len(), coded_digest(slice, &coded), None, Some(coded))
        } else {
            let left = self.cursor.refill(|list| slice.work.segments(slice.pieces.clone(), list));
            let lend = plain
                && shared.identity.device().is_none()
                && left >= self.cursor.rest().len() * MIN_LENT_SEGMENT;
            // Summed before it is sent, so that a page which changes meanwhile is caught.
            (left, digest(shared, slice), lend.then(|| tools.pipes.take()).flatten(), None)
        };
        shared.step(|state, now| state.machine.finish_slice(slice, digest, now));
        let (job, header) = (slice.work.job, SliceHeader { bytes: left as u64, ..header }.encode());
        Ok(Some(Sending { job, header, header_sent: 0, left, piped: 0, pipe, coded }))
    }
}

impl Sending {
    /// One system call's worth of payload.
    fn advance(
        &mut self,
        shared: &Shared,
        stream: &mut Stream,
        cursor: &mut Cursor,
        tools: &mut Tools,
    ) -> io::Result<()> {
        if let Some(coded) = &self.coded {
            self.left -= stream.write(&coded[coded.len() - self.left..])?;
            return Ok(());
        }
        if let Some(pipe) = self.pipe.as_ref().filter(|_| self.piped > 0) {
            let sent = splice(
                &pipe.output,
                None,
                &stream.socket,
                None,
                self.piped,
                SpliceFlags::NONBLOCK,
            )?;
            (self.piped, self.left) = (self.piped - sent, self.left - sent);
            return Ok(());
        }
        let (pools, from) = (&shared.identity.pools, cursor.rest());
        let taken = shared.touch(self.job, || match (&self.pipe, shared.identity.device()) {
            (Some(pipe), _) => scatter::lend(pipe.input.as_fd(), pools, from),
            (_, Some(device)) => device.send(pools, from, |pinned| stream.write(pinned)),
            _ if stream.is_plain() => scatter::send(stream.socket.as_fd(), pools, from),
            _ => {
                stream.flush()?;
                let gathered = scatter::gather(pools, from, &mut tools.buffer)?;
                stream.write(&tools.buffer[..gathered])
            }
        });
        match taken {
            Some(Ok(bytes)) => {
                cursor.advance(bytes);
                if self.pipe.is_some() { self.piped = bytes } else { self.left -= bytes }
            }
            Some(Err(error)) if self.pipe.is_some() => {
                tracing::warn!(%error, "vmsplice is not available; sending with a copy");
                (self.pipe, tools.pipes.usable) = (None, false);
            }
            Some(Err(error)) => return Err(error),
            // The offer is gone and its pages may hold something else: pad the promised length.
            None => {
                let room = self.left.min(tools.buffer.len());
                tools.buffer[..room].fill(0);
                self.left -= stream.write(&tools.buffer[..room])?;
            }
        }
        Ok(())
    }
}

#[derive(Debug)]
struct Pipe {
    output: OwnedFd,
    input: OwnedFd,
    /// Counts the worker's pipes, wherever they end up being dropped.
    _tally: Arc<()>,
}

/// A worker's pipes. A lane borrows one for a slice, and returns it empty.
#[derive(Debug)]
pub(super) struct Pipes {
    usable: bool,
    spare: Vec<Pipe>,
    tally: Arc<()>,
}

impl Pipes {
    pub fn new(usable: bool) -> Self {
        Self { usable, spare: Vec::new(), tally: Arc::default() }
    }

    /// Makes the first pipe ahead of the first request.
    pub fn warm(&mut self) {
        let pipe = self.take();
        self.spare.extend(pipe);
    }

    fn take(&mut self) -> Option<Pipe> {
        let may_open = Arc::strong_count(&self.tally) <= PIPES_PER_WORKER;
        if !self.usable || (self.spare.is_empty() && !may_open) {
            return None;
        }
        self.spare.pop().or_else(|| {
            let (output, input) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
            // A small pipe works too, with more calls.
            let _ = fcntl_setpipe_size(&input, SLICE_BYTES as usize);
            Some(Pipe { output, input, _tally: self.tally.clone() })
        })
    }
}
