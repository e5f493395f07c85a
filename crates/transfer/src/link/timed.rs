//! Blocking reads and writes with a deadline, for the handshake.

use std::{
    io::{self, Read, Write},
    time::{Duration, Instant},
};

use borsh::{BorshDeserialize, BorshSerialize};
use rustix::event::{PollFd, PollFlags, poll};

use super::Stream;
use crate::{
    Cause,
    protocol::{frame_length, write_frame},
};

pub(super) struct Timed {
    pub stream: Stream,
    timeout: Duration,
    deadline: Instant,
}

impl Timed {
    pub fn new(stream: Stream, timeout: Duration) -> Self {
        Self { stream, timeout, deadline: Instant::now() + timeout }
    }

    /// Grants a whole timeout again, after a step that is slow by nature.
    pub fn restart_clock(&mut self) {
        self.deadline = Instant::now() + self.timeout;
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
        self.restart_clock();
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes)?;
        self.flush()
    }

    pub fn send(&mut self, value: &impl BorshSerialize) -> io::Result<()> {
        let mut frame = Vec::new();
        write_frame(value, &mut frame);
        self.send_bytes(&frame)
    }

    pub fn receive_bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).map(|()| bytes)
    }

    /// Reads exactly one frame, leaving whatever follows it in the stream.
    pub fn receive<T: BorshDeserialize>(&mut self) -> io::Result<T> {
        let length = frame_length(self.receive_bytes()?)?;
        // Memory follows the bytes that arrive, not the length that was announced.
        let mut body = Vec::new();
        self.take(length as u64).read_to_end(&mut body)?;
        borsh::from_slice(&body)
    }

    fn retry<T>(
        &mut self,
        until: PollFlags,
        mut call: impl FnMut(&mut Stream) -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            let Some(left) = self.deadline.checked_duration_since(Instant::now()) else {
                let reason =
                    Cause::Silent.reason(format_args!("no answer within {:?}", self.timeout));
                return Err(io::Error::new(io::ErrorKind::TimedOut, reason));
            };
            match call(&mut self.stream) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
            let left = left.try_into().map_err(io::Error::other)?;
            match poll(&mut [PollFd::new(&**self.stream.socket, until)], Some(&left)) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(PollFlags::IN, |stream| stream.read(buffer))
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(PollFlags::OUT, |stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.retry(PollFlags::OUT, Stream::flush)
    }
}
