//! A link's control connection.
//!
//! With failover it can move to a new socket and lose no frame: each side keeps what it has sent
//! until the other has counted it, and after a move sends again from the other's count.

use std::{
    collections::VecDeque,
    io::{self, Read, Write},
    net::Shutdown,
    time::{Duration, Instant},
};

use super::{Socket, Stream};
use crate::{
    Cause, Reason,
    os::unless_blocked,
    protocol::{Message, read_frame, violation, write_frame},
    sync::Mutex,
};

/// With more than this unread, a peer is cut off if it stops reading, or provokes as much again in
/// small answers. Page lists alone are no reason: a burst of requests may need any amount of them.
const MAX_BACKLOG: usize = 16 << 20;
/// What a buffer may keep after a burst.
const IDLE_CAPACITY: usize = 64 << 10;
/// With failover, the peer hears our count at least this often.
const REPORT_BYTES: u64 = 256 << 10;

/// Frames are queued under the engine's lock, which fixes their order, and written outside it.
#[derive(Debug)]
pub(crate) struct Control {
    resumable: bool,
    peer_timeout: Duration,
    queued: Mutex<Queued>,
    wire: Mutex<Wire>,
}

#[derive(Debug, Default)]
struct Queued {
    frames: Vec<u8>,
    /// How many of those bytes are not page lists.
    small: usize,
}

/// Since the backlog was last within its bound.
#[derive(Debug)]
struct Overflow {
    small: usize,
    /// When the peer last took bytes, and its count then.
    progress: (Instant, u64),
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
    overflow: Option<Overflow>,
    unparsed: Vec<u8>,
    received: u64,
    reported: u64,
}

impl Control {
    pub fn new(stream: Stream, received: u64, resumable: bool, peer_timeout: Duration) -> Self {
        let wire = Wire {
            stream,
            interruption: None,
            attempt: 0,
            outgoing: VecDeque::new(),
            forgotten: 0,
            written: 0,
            overflow: None,
            unparsed: Vec::new(),
            received,
            reported: received,
        };
        Self { resumable, peer_timeout, queued: Mutex::default(), wire: Mutex::new(wire) }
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
        let Queued { frames, small } = &mut *self.queued.lock();
        let before = frames.len();
        write_frame(message, frames);
        if !matches!(
            message,
            Message::Grant { .. }
                | Message::Notice { .. }
                | Message::Pull { .. }
                | Message::Application(_)
        ) {
            *small += frames.len() - before;
        }
    }

    /// Asks the peer for a sign of life.
    pub fn ping(&self) -> io::Result<()> {
        self.queue(&Message::Ping { received: self.received() });
        self.flush()
    }

    /// Writes what the socket takes. The express worker calls again when it takes more.
    pub fn flush(&self) -> io::Result<()> {
        let wire = &mut *self.wire.lock();
        let Queued { frames, small } = std::mem::take(&mut *self.queued.lock());
        wire.outgoing.extend(&frames);
        self.use_socket(wire, Wire::write)?;
        if !self.resumable {
            wire.forget_before(wire.forgotten + wire.written as u64)?;
        }
        wire.check_backlog(small, self.peer_timeout)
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

    fn check_backlog(&mut self, small: usize, patience: Duration) -> io::Result<()> {
        if self.outgoing.len() <= MAX_BACKLOG {
            self.overflow = None;
            return Ok(());
        }
        let now = (Instant::now(), self.forgotten);
        let overflow = self.overflow.get_or_insert(Overflow { small: 0, progress: now });
        overflow.small += small;
        if overflow.progress.1 != self.forgotten {
            overflow.progress = now;
        }
        let stuck = overflow.small > MAX_BACKLOG || overflow.progress.0.elapsed() > patience;
        if stuck { Err(Cause::Silent.io_error("it stopped reading")) } else { Ok(()) }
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

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;
    use crate::{
        Config,
        layout::{PageRun, Span},
        link::adopt,
        protocol::RequestId,
    };

    /// With the other end, which reads nothing.
    fn unread(patience: Duration) -> (Control, TcpStream) {
        let (listener, config) = (TcpListener::bind("127.0.0.1:0").unwrap(), Config::default());
        let peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let socket = adopt(listener.accept().unwrap().0, &config).unwrap();
        (Control::new(Stream::new(socket, None, &config).unwrap(), 0, false, patience), peer)
    }

    #[test]
    fn only_a_peer_that_stops_reading_or_provokes_answers_is_cut_off() {
        let pages = vec![PageRun { span: Span { group: 0, tokens: 0..1 }, ids: vec![0; 1 << 19] }];
        let grant = Message::Grant { id: RequestId(0), pages };
        let send = |control: &Control, message, times| {
            (0..times).for_each(|_| control.queue(message));
            control.flush()
        };
        let (patient, _peer) = unread(Duration::MAX);
        (0..4).for_each(|_| send(&patient, &grant, 8).unwrap());
        assert!(send(&patient, &Message::Pong { received: 0 }, MAX_BACKLOG / 8).is_err());

        let (impatient, _peer) = unread(Duration::from_millis(1));
        send(&impatient, &grant, 16).unwrap();
        let is_cut = || {
            std::thread::sleep(Duration::from_millis(5));
            impatient.flush().is_err()
        };
        assert!(std::iter::repeat_with(is_cut).take(1000).any(|cut| cut));
    }
}
