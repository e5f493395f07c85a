//! Mutual TLS over a non-blocking socket.

use std::io::{self, BufRead, BufReader, ErrorKind::WouldBlock, IoSlice, Read, Write};

use rustls::{ClientConnection, Connection, ServerConnection, pki_types::ServerName};

use super::{Socket, socket::BATCH_BYTES, stream::Session};
use crate::{Cause, config::Tls, os::unless_blocked};

pub(super) struct TlsSession {
    connection: Box<Connection>,
    /// On its own, rustls would make a system call for every record or less.
    incoming: BufReader<Incoming>,
}

struct Incoming(Socket);

impl Read for Incoming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&**self.0).read(buffer)
    }
}

impl TlsSession {
    pub fn new(tls: &Tls, socket: &Socket, dialled: Option<&str>) -> io::Result<Self> {
        let connection = match dialled {
            None => ServerConnection::new(tls.server.clone()).map(Connection::from),
            Some(address) => {
                let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
                let host = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
                ClientConnection::new(tls.client.clone(), host.map_err(io::Error::other)?)
                    .map(Connection::from)
            }
        };
        let mut connection = Box::new(connection.map_err(io::Error::other)?);
        connection.set_buffer_limit(Some(BATCH_BYTES));
        Ok(Self {
            connection,
            incoming: BufReader::with_capacity(BATCH_BYTES, Incoming(socket.clone())),
        })
    }
}

impl Session for TlsSession {
    fn read_with(&mut self, take: &mut dyn FnMut(&[u8]) -> io::Result<usize>) -> io::Result<usize> {
        loop {
            let mut reader = self.connection.reader();
            match reader.fill_buf() {
                Err(error) if error.kind() == WouldBlock => {}
                plain => return take(plain?).inspect(|&taken| reader.consume(taken)),
            }
            if self.connection.read_tls(&mut self.incoming)? == 0 {
                return Ok(0);
            }
            let processed = self.connection.process_new_packets();
            // Handshake replies and alerts go out even when the packets were bad.
            let flushed = unless_blocked(self.flush());
            processed.map_err(|error| Cause::Tls.io_error(format_args!("TLS: {error}")))?;
            flushed?;
        }
    }

    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.flush()?;
        let taken = self.connection.writer().write_vectored(parts)?;
        unless_blocked(self.flush()).map(|_| taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.connection.wants_write() {
            self.connection.write_tls(&mut &**self.incoming.get_ref().0)?;
        }
        Ok(())
    }

    /// As RFC 9266 defines it.
    fn channel_binding(&self) -> io::Result<Vec<u8>> {
        let label = b"EXPORTER-Channel-Binding";
        self.connection.export_keying_material(vec![0; 32], label, None).map_err(io::Error::other)
    }
}
