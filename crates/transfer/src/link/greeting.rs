//! The first bytes on every connection: the protocol's version, and proof of the shared secret.

use std::io;

use super::{noise, timed::Timed};
use crate::{Cause, Error};

const MAGIC: [u8; 8] = *b"kvferry\0";
/// The version of the wire protocol. Engines that differ in it refuse each other.
pub const PROTOCOL_VERSION: u32 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Dialler,
    Acceptor,
}

/// A refusal travels as an [`Error`] inside the I/O error.
pub(super) fn greet(connection: &mut Timed, role: Role, secret: Option<&[u8]>) -> io::Result<()> {
    let has_secret = [u8::from(secret.is_some())];
    let greeting = [&MAGIC[..], &PROTOCOL_VERSION.to_le_bytes(), &has_secret].concat();
    connection.send_bytes(&greeting)?;
    // The first byte alone gives TLS away, and an alert is shorter than the magic.
    if connection.receive_bytes::<1>()? != MAGIC[..1]
        || connection.receive_bytes::<7>()? != MAGIC[1..]
    {
        return Err(
            Cause::NotAnEngine.io_error("it is no kvferry engine, or only one side uses TLS")
        );
    }
    let version = u32::from_le_bytes(connection.receive_bytes()?);
    if version != PROTOCOL_VERSION {
        let mismatch = Error::mismatch("protocol version", PROTOCOL_VERSION, version);
        return Err(io::Error::other(mismatch));
    }
    if connection.receive_bytes()? != has_secret {
        return Err(io::Error::other(Error::Unauthorized));
    }
    secret.map_or(Ok(()), |secret| noise::authenticate(connection, role, secret, &greeting))
}
