//! XXH3 and the engine's TLS library with no engine around them, for the transfer benchmark's
//! limits program to link. Any failure aborts that program.
#![allow(unsafe_code)]
#![allow(deprecated, reason = "the engine uses ring as well")]

use std::{
    io::{BufReader, Read, Write},
    net::TcpStream,
    os::fd::{FromRawFd, RawFd},
    slice,
    sync::{Arc, LazyLock},
};

use rustls::{
    ClientConfig, ClientConnection, Connection, RootCertStore, ServerConfig, ServerConnection,
    pki_types::PrivateKeyDer,
};

/// Bytes pass the socket this many at a time.
const BATCH: usize = 128 << 10;

static CONFIGS: LazyLock<(Arc<ClientConfig>, Arc<ServerConfig>)> = LazyLock::new(|| {
    let made = rcgen::generate_simple_self_signed(["peer".to_owned()]).unwrap();
    let (certificate, mut roots) = (made.cert.der().clone(), RootCertStore::empty());
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    roots.add(certificate.clone()).unwrap();
    let client = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    let server =
        ServerConfig::builder().with_no_client_auth().with_single_cert(vec![certificate], key);
    (Arc::new(client), Arc::new(server.unwrap()))
});

/// One end of an encrypted connection.
pub struct Session {
    connection: Connection,
    socket: BufReader<TcpStream>,
}

/// # Safety
/// The bytes must be readable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hash(bytes: *const u8, len: usize) -> u64 {
    // SAFETY: the caller's promise.
    twox_hash::XxHash3_64::oneshot(unsafe { slice::from_raw_parts(bytes, len) })
}

/// Makes the certificate. Call it before forking, so that both sides have the same.
#[unsafe(no_mangle)]
pub extern "C" fn tls_prepare() {
    LazyLock::force(&CONFIGS);
}

/// # Safety
/// `socket` must be a connected, blocking socket that stays open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tls_open(socket: RawFd, is_client: bool) -> Box<Session> {
    let mut connection: Connection = match is_client {
        true => {
            ClientConnection::new(CONFIGS.0.clone(), "peer".try_into().unwrap()).unwrap().into()
        }
        false => {
            let mut config = (*CONFIGS.1).clone();
            config.send_tls13_tickets = 0; // Requests follow the handshake, in the clear.
            ServerConnection::new(Arc::new(config)).unwrap().into()
        }
    };
    // SAFETY: the caller's promise; the session is never dropped.
    let mut socket = unsafe { TcpStream::from_raw_fd(socket) };
    connection.set_buffer_limit(None);
    while connection.is_handshaking() || connection.wants_write() {
        connection.complete_io(&mut socket).unwrap();
    }
    Box::new(Session { connection, socket: BufReader::with_capacity(BATCH, socket) })
}

/// # Safety
/// The spans must be readable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tls_send(session: &mut Session, spans: *const libc::iovec, count: usize) {
    let Session { connection, socket } = session;
    let flush = |connection: &mut Connection| {
        while connection.wants_write() {
            connection.write_tls(&mut socket.get_ref()).unwrap();
        }
    };
    let mut waiting = 0;
    // SAFETY: the caller's promise.
    for span in unsafe { slice::from_raw_parts(spans, count) } {
        // SAFETY: as above.
        let bytes: &[u8] = unsafe { slice::from_raw_parts(span.iov_base.cast(), span.iov_len) };
        for part in bytes.chunks(BATCH) {
            connection.writer().write_all(part).unwrap();
            waiting += part.len();
            if waiting >= BATCH {
                flush(connection);
                waiting = 0;
            }
        }
    }
    flush(connection);
}

/// # Safety
/// The bytes must be writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tls_receive(session: &mut Session, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    let mut rest = unsafe { slice::from_raw_parts_mut(to, len) };
    while !rest.is_empty() {
        if let Ok(read @ 1..) = session.connection.reader().read(rest) {
            rest = &mut rest[read..];
        } else {
            assert!(session.connection.read_tls(&mut session.socket).unwrap() > 0);
            session.connection.process_new_packets().unwrap();
        }
    }
}
