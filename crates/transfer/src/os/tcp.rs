//! What the kernel knows about a TCP connection's path and its other end.

use std::{
    fs,
    net::{IpAddr, SocketAddr, TcpStream},
    os::fd::{AsRawFd, BorrowedFd},
    time::Duration,
};

/// The peer's kernel answers for a process that is busy or stopped, so this is about the network.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PathHealth {
    /// Since anything last arrived.
    pub quiet: Duration,
    /// Retransmissions or probes in a row that have had no answer. Their pace follows the path's
    /// round trip.
    pub unanswered: u8,
}

/// Where the system does not say, the path seems healthy.
pub(crate) fn path_health(socket: BorrowedFd<'_>) -> PathHealth {
    // SAFETY: all zeros is a valid `tcp_info`, and the call writes at most `len` bytes of it.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (to, mut len) = ((&raw mut info).cast(), size_of_val(&info) as libc::socklen_t);
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, to, &mut len);
        info
    };
    PathHealth {
        quiet: Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into()),
        unanswered: info.tcpi_retransmits.max(info.tcpi_probes),
    }
}

/// Whether the other end is a socket of this network namespace that our own user has open.
pub(crate) fn peer_is_our_user(socket: &TcpStream) -> bool {
    const ESTABLISHED: &str = "01";
    let (Ok(here), Ok(there)) = (socket.local_addr(), socket.peer_addr()) else { return false };
    let user = rustix::process::geteuid().as_raw().to_string();
    let is_ours = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        // A socket that has been closed has no inode, and is listed as root's.
        [_, local, remote, ESTABLISHED, _, _, _, owner, _, inode, ..] => {
            owner == user && inode != "0" && names(local, there) && names(remote, here)
        }
        _ => false,
    };
    let mut tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(fs::read_to_string);
    tables.any(|table| table.lines().any(is_ours))
}

/// The kernel lists an address as words of four bytes in hexadecimal, a colon and the port.
fn names(listed: &str, address: SocketAddr) -> bool {
    let spell = |octets: &[u8]| {
        let words =
            octets.as_chunks().0.iter().map(|&it| format!("{:08X}", u32::from_ne_bytes(it)));
        format!("{}:{:04X}", String::from_iter(words), address.port())
    };
    match address.ip().to_canonical() {
        IpAddr::V4(ip) => {
            listed == spell(&ip.octets()) || listed == spell(&ip.to_ipv6_mapped().octets())
        }
        IpAddr::V6(ip) => listed == spell(&ip.octets()),
    }
}
