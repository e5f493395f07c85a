//! Proof of the shared secret by the Noise protocol, and the encryption that follows from it.
//!
//! Whoever passes the handshake on between two engines learns no key, so it can neither read nor
//! write what follows.

use std::{
    io::{self, IoSlice, Read, Write},
    net::SocketAddr,
};

use sha2::{Digest, Sha256};
use snow::{HandshakeState, TransportState};

use super::{Socket, greeting::Role, stream::Session, timed::Timed};
use crate::{Error, os::unless_blocked, protocol::violation};

const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// A record is a length of two bytes, and a Noise message.
const PREFIX_BYTES: usize = 2;
const TAG_BYTES: usize = 16;
const MAX_PLAINTEXT: usize = u16::MAX as usize - TAG_BYTES;
/// Room for a key, an address as text and a tag.
const MAX_HANDSHAKE_BYTES: usize = 128;

/// Both ends prove the secret, and say which address they take to be the acceptor's. If they
/// differ in that, something stands between them, and payload is encrypted too.
pub(super) fn authenticate(
    connection: &mut Timed,
    role: Role,
    secret: &[u8],
    greeting: &[u8],
) -> io::Result<()> {
    let key: [u8; 32] = Sha256::digest(secret).into();
    let prologue = [greeting, &connection.stream.channel_binding()?].concat();
    let builder = snow::Builder::new(PATTERN.parse().map_err(failure)?);
    let builder = builder.psk(0, &key).and_then(|it| it.prologue(&prologue)).map_err(failure)?;
    let socket = connection.stream.socket.clone();
    let (state, address) = match role {
        Role::Dialler => (builder.build_initiator(), socket.peer_addr()?),
        Role::Acceptor => (builder.build_responder(), socket.local_addr()?),
    };
    let mut state = state.map_err(failure)?;
    let ours = SocketAddr::new(address.ip().to_canonical(), address.port()).to_string();

    if role == Role::Dialler {
        send(connection, &mut state, &ours)?;
    }
    let Some(theirs) = receive(connection, &mut state)? else {
        // An empty record tells a stranger why, and gives it nothing to guess the secret from.
        let _ = connection.send_bytes(&[0; PREFIX_BYTES]);
        return Err(io::Error::other(Error::Unauthorized));
    };
    if role == Role::Acceptor {
        send(connection, &mut state, &ours)?;
    }
    let session = NoiseSession::new(state.into_transport_mode().map_err(failure)?, socket);
    connection.stream.encrypt(Box::new(session), theirs != ours.as_bytes());
    Ok(())
}

fn send(connection: &mut Timed, state: &mut HandshakeState, address: &str) -> io::Result<()> {
    let mut message = [0; MAX_HANDSHAKE_BYTES];
    let length = state.write_message(address.as_bytes(), &mut message).map_err(failure)?;
    connection.send_bytes(&[&(length as u16).to_le_bytes(), &message[..length]].concat())
}

/// `None` unless the message was made with our secret, for this connection.
fn receive(connection: &mut Timed, state: &mut HandshakeState) -> io::Result<Option<Vec<u8>>> {
    let mut message = vec![0; u16::from_le_bytes(connection.receive_bytes()?).into()];
    connection.read_exact(&mut message)?;
    let mut address = [0; MAX_HANDSHAKE_BYTES];
    Ok(state.read_message(&message, &mut address).ok().map(|length| address[..length].to_vec()))
}

fn failure(error: snow::Error) -> io::Error {
    io::Error::other(format!("cannot encrypt: {error}"))
}

/// It never reads past a record's end, so a lane can leave it and go on in the clear.
struct NoiseSession {
    keys: TransportState,
    socket: Socket,
    /// The part of a record that has arrived.
    incoming: Vec<u8>,
    /// The last record's content, and how much of it has been taken.
    plaintext: Vec<u8>,
    taken: usize,
    /// What the socket has yet to take of a record.
    outgoing: Vec<u8>,
}

impl NoiseSession {
    fn new(keys: TransportState, socket: Socket) -> Self {
        let (incoming, plaintext, outgoing) = Default::default();
        Self { keys, socket, incoming, plaintext, taken: 0, outgoing }
    }

    /// Reads until `incoming` has this many bytes. False if the stream ends before that.
    fn fill(&mut self, bytes: usize) -> io::Result<bool> {
        let missing = bytes.saturating_sub(self.incoming.len());
        self.incoming.reserve(missing);
        (&**self.socket).take(missing as u64).read_to_end(&mut self.incoming)?;
        Ok(self.incoming.len() >= bytes)
    }

    /// False if the stream has ended.
    fn decrypt_record(&mut self) -> io::Result<bool> {
        if !self.fill(PREFIX_BYTES)? {
            return Ok(false);
        }
        let length = u16::from_le_bytes([self.incoming[0], self.incoming[1]]).into();
        if !self.fill(PREFIX_BYTES + length)? {
            return Ok(false);
        }
        self.plaintext.resize(length, 0);
        let opened = self.keys.read_message(&self.incoming[PREFIX_BYTES..], &mut self.plaintext);
        self.plaintext.truncate(*opened.as_ref().unwrap_or(&0));
        self.incoming.clear();
        self.taken = 0;
        opened.map(|_| true).map_err(|_| violation("bytes that were changed on the way"))
    }
}

impl Session for NoiseSession {
    fn read_with(&mut self, take: &mut dyn FnMut(&[u8]) -> io::Result<usize>) -> io::Result<usize> {
        while self.taken == self.plaintext.len() {
            if !self.decrypt_record()? {
                return Ok(0);
            }
        }
        take(&self.plaintext[self.taken..]).inspect(|bytes| self.taken += bytes)
    }

    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.flush()?;
        let length = parts.iter().map(|part| part.len()).sum::<usize>().min(MAX_PLAINTEXT);
        let mut plaintext = vec![0; length];
        let taken = plaintext.as_mut_slice().write_vectored(parts)?;
        self.outgoing.extend(((taken + TAG_BYTES) as u16).to_le_bytes());
        self.outgoing.resize(PREFIX_BYTES + taken + TAG_BYTES, 0);
        self.keys.write_message(&plaintext, &mut self.outgoing[PREFIX_BYTES..]).map_err(failure)?;
        unless_blocked(self.flush()).map(|_| taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.outgoing.is_empty() {
            let sent = (&**self.socket).write(&self.outgoing)?;
            self.outgoing.drain(..sent);
        }
        Ok(())
    }
}
