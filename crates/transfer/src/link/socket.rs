//! Opening and tuning TCP sockets.

use std::{
    io,
    net::{Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, poll};
use socket2::{Domain, SockRef, TcpKeepalive, Type};

use super::congestion;
use crate::{Cause, Config, Error, Result, error::require, os::fork::CloseOnFork};

/// Encrypted bytes pass the socket this many at a time: few calls, and all of it in the cache.
pub(crate) const BATCH_BYTES: usize = 128 << 10;

/// Shared, since whoever watches a connection's health is not who reads it.
pub(crate) type Socket = Arc<CloseOnFork<TcpStream>>;

/// Every rank of a large cluster may connect at once.
const BACKLOG: i32 = 4096;
/// Little is queued unsent, so a slow lane hoards no slices and turns come round quickly. Bytes in
/// flight are not limited, and the buffers stay autotuned, as a long or fast link needs.
const UNSENT_BYTES: u32 = 1 << 20;
/// The longest wait that the kernel takes for keepalive probes.
const MAX_KEEPALIVE: Duration = Duration::from_secs(32_767);

#[derive(Debug)]
pub(crate) struct Listener(CloseOnFork<TcpListener>);

impl Listener {
    pub fn open(config: &Config) -> Result<Self> {
        let action = || format!("listen on {:?} (HOST:PORT)", config.listen);
        let addresses: Vec<_> =
            config.listen.to_socket_addrs().map_err(Error::system(action()))?.collect();
        addresses.iter().try_for_each(|address| check_guarded(address, config))?;
        let listener = CloseOnFork::open(|| {
            let listener = TcpListener::bind(&addresses[..])?;
            SockRef::from(&listener).listen(BACKLOG)?;
            listener.set_nonblocking(true).map(|()| listener)
        });
        let listener = listener.map_err(Error::system(action()))?;
        let name = config.congestion_control.as_deref().unwrap_or_default();
        congestion::prepare_listener(SockRef::from(&*listener), config)
            .map_err(Error::system(format!("use the TCP congestion control {name:?}")))?;
        Ok(Self(listener))
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn accept(&self) -> io::Result<Socket> {
        CloseOnFork::open(|| self.0.accept().map(|(socket, _)| socket)).map(Arc::new)
    }
}

/// Frees the port even if a child that was just forked has yet to close its copy.
impl Drop for Listener {
    fn drop(&mut self) {
        let _ = SockRef::from(&*self.0).shutdown(Shutdown::Both);
    }
}

/// Takes over a connection that another listener has accepted.
pub(crate) fn adopt(connection: TcpStream, config: &Config) -> Result<Socket> {
    let failed = || Error::system("accept a connection");
    check_guarded(&connection.local_addr().map_err(failed())?, config)?;
    CloseOnFork::open(|| Ok(connection)).map(Arc::new).map_err(failed())
}

fn check_guarded(address: &SocketAddr, config: &Config) -> Result<()> {
    require!(
        config.authenticates() || config.allow_unauthenticated || is_loopback(address),
        "listening on {address} lets other hosts in: set a shared secret, use TLS, or explicitly \
         allow unauthenticated peers"
    );
    Ok(())
}

/// Tries each address that the name has.
pub(super) fn connect(address: &str, timeout: Duration, config: &Config) -> io::Result<Socket> {
    let candidates: Vec<_> = address.to_socket_addrs()?.collect();
    let mut result = Err(io::Error::other("the name has no address"));
    for &candidate in &candidates {
        result = connect_to(candidate, timeout / candidates.len() as u32, config);
        if result.is_ok() {
            break;
        }
    }
    result
}

/// The standard library's call would make the socket out of the sight of a fork.
fn connect_to(address: SocketAddr, timeout: Duration, config: &Config) -> io::Result<Socket> {
    let make =
        || socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None);
    let (socket, began) = (CloseOnFork::open(|| make().map(TcpStream::from))?, Instant::now());
    let options = SockRef::from(&*socket);
    congestion::prepare_dialler(&options, address, config)?;
    match options.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
        _ => {}
    }
    let ready = rustix::io::retry_on_intr(|| {
        let left = timeout.saturating_sub(began.elapsed()).try_into().ok();
        poll(&mut [PollFd::new(&*socket, PollFlags::OUT)], left.as_ref())
    })?;
    match socket.take_error()? {
        Some(error) => Err(error),
        None if ready == 0 => Err(Cause::Silent.io_error("no answer: connection timed out")),
        None => Ok(Arc::new(socket)),
    }
}

pub(super) fn tune(socket: &TcpStream, accepted: bool, config: &Config) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    socket.set_nodelay(true)?;
    let options = SockRef::from(socket);
    // The probes show whether an idle path works. We give up on it well before the kernel would.
    let share = |parts| (config.peer_timeout / parts).clamp(Duration::from_secs(1), MAX_KEEPALIVE);
    let keepalive = TcpKeepalive::new().with_time(share(4)).with_interval(share(8));
    options.set_tcp_keepalive(&keepalive.with_retries(32))?;
    let _ = options.set_tcp_notsent_lowat(UNSENT_BYTES); // Some sandboxes lack it.
    if accepted {
        congestion::restore_if_remote(socket, stays_on_host(socket), config)?;
    }
    Ok(())
}

pub(super) fn stays_on_host(socket: &TcpStream) -> bool {
    matches!(
        (socket.local_addr(), socket.peer_addr()),
        (Ok(here), Ok(there)) if is_loopback(&there) || here.ip() == there.ip()
    )
}

fn is_loopback(address: &SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}
