//! A non-blocking connection, encrypted or not.

use std::{
    fmt,
    io::{self, IoSlice, Read, Write},
};

use super::Socket;
#[cfg(feature = "tls")]
use super::tls::Session;
use crate::{Cause, Config};

pub(crate) struct Stream {
    pub socket: Socket,
    #[cfg(feature = "tls")]
    session: Option<Session>,
}

impl Stream {
    /// `dialled` is the address that we connected to, or `None` on the accepting side.
    pub(super) fn new(socket: Socket, dialled: Option<&str>, config: &Config) -> io::Result<Self> {
        super::socket::tune(&socket, dialled.is_none(), config)?;
        Ok(Self {
            #[cfg(feature = "tls")]
            session: config
                .tls
                .as_ref()
                .map(|tls| Session::new(tls, &socket, dialled))
                .transpose()?,
            socket,
        })
    }

    /// Whether payload may go straight to the socket.
    pub fn is_plain(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.session.is_none();
        #[cfg(not(feature = "tls"))]
        true
    }

    /// Shows `take` decrypted bytes where they lie, and returns how many it took. `None` if the
    /// stream is not encrypted.
    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    pub fn read_decrypted(
        &mut self,
        take: impl FnOnce(&[u8]) -> io::Result<usize>,
    ) -> Option<io::Result<usize>> {
        #[cfg(feature = "tls")]
        return self.session.as_mut().map(|session| Self::not_ended(session.read_with(take)));
        #[cfg(not(feature = "tls"))]
        None
    }

    /// The end of the stream is an error, since no peer stops while it is expected to speak.
    pub fn not_ended(read: io::Result<usize>) -> io::Result<usize> {
        match read? {
            0 => Err(Cause::ClosedByPeer.io_error("")),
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
        #[cfg(feature = "tls")]
        if let Some(session) = &mut self.session {
            return session.write(parts);
        }
        (&**self.socket).write_vectored(parts)
    }

    /// Fails with `WouldBlock` while encrypted bytes are still waiting for the socket.
    fn flush(&mut self) -> io::Result<()> {
        #[cfg(feature = "tls")]
        if let Some(session) = &mut self.session {
            return session.flush();
        }
        Ok(())
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.fmt(f)
    }
}
