//! The first bytes on every connection: the protocol's version, and proof of the shared secret.

use std::io;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::timed::Timed;
use crate::{Cause, Error, os::host};

const MAGIC: [u8; 8] = *b"kvferry\0";
/// The version of the wire protocol. Engines that differ in it refuse each other.
pub const PROTOCOL_VERSION: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Dialler = 0,
    Acceptor = 1,
}

/// A refusal travels as an [`Error`] inside the I/O error.
pub(super) fn greet(connection: &mut Timed, role: Role, secret: Option<&[u8]>) -> io::Result<()> {
    let nonce = host::random().to_le_bytes();
    connection.send_bytes(&[&MAGIC[..], &PROTOCOL_VERSION.to_le_bytes(), &nonce].concat())?;
    // The first byte alone gives TLS away, and an alert is shorter than the magic.
    if connection.receive_bytes::<1>()? != MAGIC[..1]
        || connection.receive_bytes::<7>()? != MAGIC[1..]
    {
        return Err(Cause::NotAnEngine.io_error(", or only one side uses TLS"));
    }
    let version = u32::from_le_bytes(connection.receive_bytes()?);
    if version != PROTOCOL_VERSION {
        return Err(io::Error::other(Error::mismatch(
            "protocol version",
            PROTOCOL_VERSION,
            version,
        )));
    }
    let theirs: [u8; 16] = connection.receive_bytes()?;
    let nonces = if role == Role::Dialler { [nonce, theirs] } else { [theirs, nonce] };
    let proof = |by: Role| {
        let mac = Hmac::<Sha256>::new_from_slice(secret.unwrap_or_default());
        mac.expect("HMAC takes any key")
            .chain_update([by as u8])
            .chain_update(nonces.as_flattened())
    };

    let genuine = if role == Role::Dialler {
        connection.send_bytes(&proof(Role::Dialler).finalize().into_bytes())?;
        proof(Role::Acceptor).verify_slice(&connection.receive_bytes::<32>()?).is_ok()
    } else {
        let genuine = proof(Role::Dialler).verify_slice(&connection.receive_bytes::<32>()?).is_ok();
        // A stranger gets nothing to guess the secret from.
        let reply =
            if genuine { proof(Role::Acceptor).finalize().into_bytes().into() } else { [0; 32] };
        connection.send_bytes(&reply)?;
        genuine
    };
    if genuine { Ok(()) } else { Err(io::Error::other(Error::Unauthorized)) }
}
