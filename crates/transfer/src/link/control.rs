//! A link's control connection.
//!
//! With failover it can move to a new socket and lose no frame: each side keeps what it has sent
//! until the other has counted it, and after a move sends again from the other's count.

use std::{
    collections::VecDeque,
    io::{self, Read, Write},
    net::Shutdown,
};

use super::{Socket, Stream};
use crate::{
    Cause, Reason,
    os::unless_blocked,
    protocol::{Message, read_frame, violation, write_frame},
    sync::Mutex,
};

/// A peer that leaves this much unread is cut off, rather than let the heap grow.
const MAX_BACKLOG: usize = 16 << 20;
/// What a buffer may keep after a burst.
const IDLE_CAPACITY: usize = 64 << 10;
/// With failover, the peer hears our count at least this often.
const REPORT_BYTES: u64 = 256 << 10;

/// Frames are queued under the engine's lock, which fixes their order, and written outside it.
#[derive(Debug)]
pub(crate) struct Control {
    resumable: bool,
    queued: Mutex<Vec<u8>>,
    wire: Mutex<Wire>,
}

#[derive(Debug)]
struct Wire {
    stream: Stream,
    /// Why the socket is not in use, while the link waits for another.
    interruption: Option<Reason>,
    /// The number of the latest attempt to move.
    attempt: u32,
    /// What the peer may yet need. It starts at byte `forgotten` of all that we have had to say,
    /// and the socket has taken the first `written` of it.
    outgoing: VecDeque<u8>,
    forgotten: u64,
    written: usize,
    unparsed: Vec<u8>,
    received: u64,
    reported: u64,
}

impl Control {
    pub fn new(stream: Stream, received: u64, resumable: bool) -> Self {
        let wire = Wire {
            stream,
            interruption: None,
            attempt: 0,
            outgoing: VecDeque::new(),
            forgotten: 0,
            written: 0,
            unparsed: Vec::new(),
            received,
            reported: received,
        };
        Self { resumable, queued: Mutex::default(), wire: Mutex::new(wire) }
    }

    pub fn socket(&self) -> Socket {
        self.wire.lock().stream.socket.clone()
    }

    /// The bytes of frames that have arrived.
    pub fn received(&self) -> u64 {
        self.wire.lock().received
    }

    /// Why no frame can pass just now, on a link with failover.
    pub fn interruption(&self) -> Option<Reason> {
        self.wire.lock().interruption.clone()
    }

    pub fn queue(&self, message: &Message) {
        write_frame(message, &mut self.queued.lock());
    }

    /// Asks the peer for a sign of life.
    pub fn ping(&self) -> io::Result<()> {
        self.queue(&Message::Ping { received: self.received() });
        self.flush()
    }

    /// Writes what the socket takes. The express worker calls again when it takes more.
    pub fn flush(&self) -> io::Result<()> {
        let wire = &mut *self.wire.lock();
        wire.outgoing.extend(&std::mem::take(&mut *self.queued.lock()));
        self.use_socket(wire, Wire::write)?;
        if !self.resumable {
            wire.forget_before(wire.forgotten + wire.written as u64)?;
        }
        let flooded = wire.outgoing.len() > MAX_BACKLOG;
        if flooded { Err(Cause::Silent.io_error("it stopped reading")) } else { Ok(()) }
    }

    /// Reads once and appends the complete messages. False when the socket had nothing.
    pub fn receive(&self, buffer: &mut [u8], messages: &mut Vec<Message>) -> io::Result<bool> {
        let wire = &mut *self.wire.lock();
        let Some(read) = self.use_socket(wire, |wire| wire.stream.read(buffer))? else {
            return Ok(false);
        };
        wire.received += read as u64;
        wire.unparsed.extend(&buffer[..read]);
        let (mut rest, mut counted) = (&wire.unparsed[..], 0);
        let mut report = self.resumable && wire.received >= wire.reported + REPORT_BYTES;
        while let Some(message) = read_frame(&mut rest)? {
            if let Message::Ping { received } | Message::Pong { received } = message {
                counted = received;
                report |= matches!(message, Message::Ping { .. });
            }
            messages.push(message);
        }
        wire.unparsed.drain(..wire.unparsed.len() - rest.len());
        if wire.unparsed.is_empty() {
            wire.unparsed.shrink_to(IDLE_CAPACITY);
        }
        if report {
            wire.reported = wire.received;
            self.queue(&Message::Pong { received: wire.received });
        }
        wire.forget_before(counted).map(|()| true)
    }

    /// `None` if the call cannot be made now. With failover, an error only interrupts the link.
    fn use_socket<T>(
        &self,
        wire: &mut Wire,
        call: impl FnOnce(&mut Wire) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        if wire.interruption.is_some() {
            return Ok(None);
        }
        unless_blocked(call(wire)).or_else(|error| {
            if !self.resumable {
                return Err(error);
            }
            wire.interruption = Some(error.into());
            Ok(None)
        })
    }

    /// Stops using the socket, and returns the final count of what came from it. `None` if a later
    /// attempt has begun. The socket stays open, so the peer does not take the link for closed.
    pub(super) fn suspend(&self, attempt: u32) -> Option<u64> {
        let wire = &mut *self.wire.lock();
        (self.resumable && attempt > wire.attempt).then(|| {
            wire.attempt = attempt;
            wire.interruption
                .get_or_insert_with(|| Cause::Silent.reason("no answer on any address"));
            wire.received
        })
    }

    /// Goes on over `stream`, from the peer's count.
    pub(super) fn resume(&self, attempt: u32, stream: Stream, counted: u64) -> io::Result<()> {
        let wire = &mut *self.wire.lock();
        if attempt != wire.attempt || counted < wire.forgotten {
            return Err(io::Error::other("a later attempt has moved the control connection"));
        }
        wire.forget_before(counted)?;
        (wire.stream, wire.written, wire.interruption) = (stream, 0, None);
        Ok(())
    }

    /// Tells the peer at once, though other threads may still hold this connection.
    pub fn shut_down(&self) {
        let wire = &mut *self.wire.lock();
        wire.attempt = u32::MAX;
        let _ = wire.stream.socket.shutdown(Shutdown::Both);
    }
}

impl Wire {
    fn write(&mut self) -> io::Result<()> {
        while self.written < self.outgoing.len() {
            let (front, back) = self.outgoing.as_slices();
            let rest = self
                .written
                .checked_sub(front.len())
                .map_or_else(|| &front[self.written..], |at| &back[at..]);
            self.written += self.stream.write(rest)?;
        }
        self.stream.flush()
    }

    /// Drops the bytes that the peer has counted.
    fn forget_before(&mut self, counted: u64) -> io::Result<()> {
        let bytes = counted.saturating_sub(self.forgotten) as usize;
        let unwritten = || violation("a count of bytes that were never sent");
        self.written = self.written.checked_sub(bytes).ok_or_else(unwritten)?;
        self.forgotten += bytes as u64;
        self.outgoing.drain(..bytes);
        if self.outgoing.is_empty() {
            self.outgoing.shrink_to(IDLE_CAPACITY);
        }
        Ok(())
    }
}
