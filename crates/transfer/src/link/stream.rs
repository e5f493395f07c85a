//! A non-blocking connection, encrypted or not.

use std::{
    fmt,
    io::{self, IoSlice, Read, Write},
};

use super::Socket;
use crate::{Cause, Config};

/// Encryption over a non-blocking socket.
pub(super) trait Session: Send + Sync {
    /// Shows `take` the next plaintext where it lies, and returns how much of it that took.
    fn read_with(&mut self, take: &mut dyn FnMut(&[u8]) -> io::Result<usize>) -> io::Result<usize>;

    /// Encrypts a batch at most.
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize>;

    fn flush(&mut self) -> io::Result<()>;

    /// Bytes that both ends of this session have, and no other session.
    fn channel_binding(&self) -> io::Result<Vec<u8>> {
        Ok(Vec::new())
    }
}

pub(crate) struct Stream {
    pub socket: Socket,
    session: Option<Box<dyn Session>>,
    /// Whether the session lasts beyond [`Self::begin_payload`].
    pub encrypts_payload: bool,
}

impl Stream {
    /// `dialled` is the address that we connected to, or `None` on the accepting side.
    pub(super) fn new(socket: Socket, dialled: Option<&str>, config: &Config) -> io::Result<Self> {
        super::socket::tune(&socket, dialled.is_none(), config)?;
        #[cfg(feature = "tls")]
        if let Some(tls) = &config.tls {
            let session = Box::new(super::tls::TlsSession::new(tls, &socket, dialled)?);
            return Ok(Self { socket, session: Some(session), encrypts_payload: true });
        }
        Ok(Self { socket, session: None, encrypts_payload: false })
    }

    /// Goes on within `session`, unless the stream is encrypted already.
    pub(super) fn encrypt(&mut self, session: Box<dyn Session>, payload_too: bool) {
        if self.is_plain() {
            (self.session, self.encrypts_payload) = (Some(session), payload_too);
        }
    }

    pub(super) fn channel_binding(&self) -> io::Result<Vec<u8>> {
        self.session.as_ref().map_or(Ok(Vec::new()), |session| session.channel_binding())
    }

    /// A lane's opening is over: all that either side said in it has been sent and read.
    pub(super) fn begin_payload(&mut self) {
        self.session.take_if(|_| !self.encrypts_payload);
    }

    /// Whether payload may go straight to the socket.
    pub fn is_plain(&self) -> bool {
        self.session.is_none()
    }

    /// Shows `take` decrypted bytes where they lie, and returns how many it took. `None` if the
    /// stream is not encrypted.
    pub fn read_decrypted(
        &mut self,
        mut take: impl FnMut(&[u8]) -> io::Result<usize>,
    ) -> Option<io::Result<usize>> {
        self.session.as_mut().map(|session| Self::not_ended(session.read_with(&mut take)))
    }

    /// The end of the stream is an error, since no peer stops while it is expected to speak.
    pub fn not_ended(read: io::Result<usize>) -> io::Result<usize> {
        match read? {
            0 => Err(Cause::ClosedByPeer.io_error("it closed the connection")),
            bytes => Ok(bytes),
        }
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_decrypted(|mut bytes| bytes.read(buffer))
            .unwrap_or_else(|| Self::not_ended((&**self.socket).read(buffer)))
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // Unlike `writev`, this raises no SIGPIPE on a caller's thread.
        if self.is_plain() {
            (&**self.socket).write(bytes)
        } else {
            self.write_vectored(&[IoSlice::new(bytes)])
        }
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match &mut self.session {
            Some(session) => session.write(parts),
            None => (&**self.socket).write_vectored(parts),
        }
    }

    /// Fails with `WouldBlock` while encrypted bytes are still waiting for the socket.
    fn flush(&mut self) -> io::Result<()> {
        self.session.as_mut().map_or(Ok(()), |session| session.flush())
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.fmt(f)
    }
}
