//! Vectored system calls between pools and descriptors.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsRawFd, BorrowedFd},
};

use super::pool::{Pool, locate};
use crate::layout::Segment;

/// The kernel's limit for one call.
const IOV_MAX: usize = 1024;

/// Segments that are used up from the front.
#[derive(Debug, Default)]
pub(crate) struct Cursor {
    segments: Vec<Segment>,
    next: usize,
}

impl Cursor {
    /// Starts again, with the segments that `fill` leaves in the list. Returns their bytes.
    pub fn refill(&mut self, fill: impl FnOnce(&mut Vec<Segment>)) -> usize {
        self.next = 0;
        fill(&mut self.segments);
        self.segments.iter().map(|segment| segment.len).sum()
    }

    pub fn rest(&self) -> &[Segment] {
        &self.segments[self.next..]
    }

    pub fn advance(&mut self, mut bytes: usize) {
        while bytes > 0 {
            let segment = &mut self.segments[self.next];
            let used = bytes.min(segment.len);
            (segment.offset, segment.len, bytes) =
                (segment.offset + used, segment.len - used, bytes - used);
            self.next += usize::from(segment.len == 0);
        }
    }
}

/// Runs a call on the address list of the first segments.
pub(super) fn with_iovecs<T>(
    segments: &[Segment],
    address: impl Fn(&Segment) -> *mut u8,
    call: impl FnOnce(*mut libc::iovec, usize) -> T,
) -> T {
    let mut list = [const { MaybeUninit::<libc::iovec>::uninit() }; IOV_MAX];
    for (slot, segment) in list.iter_mut().zip(segments) {
        slot.write(libc::iovec { iov_base: address(segment).cast(), iov_len: segment.len });
    }
    call(list.as_mut_ptr().cast(), segments.len().min(IOV_MAX))
}

pub(super) fn count(status: isize) -> io::Result<usize> {
    usize::try_from(status).map_err(|_| io::Error::last_os_error())
}

/// Receives from a socket into the pools.
pub(crate) fn receive(socket: BorrowedFd<'_>, pools: &[Pool], to: &[Segment]) -> io::Result<usize> {
    with_iovecs(
        to,
        |segment| locate(pools, segment),
        |list, len| {
            // SAFETY: `len` entries are initialised, and each lies in a live pool.
            count(unsafe { libc::readv(socket.as_raw_fd(), list, len as i32) })
        },
    )
}

/// Copies from the pools into a socket.
pub(crate) fn send(socket: BorrowedFd<'_>, pools: &[Pool], from: &[Segment]) -> io::Result<usize> {
    with_iovecs(
        from,
        |segment| locate(pools, segment),
        |list, len| {
            // SAFETY: as in `receive`.
            count(unsafe { libc::writev(socket.as_raw_fd(), list, len as i32) })
        },
    )
}

/// Puts references to the pools' pages into a pipe. The kernel keeps those pages alive.
pub(crate) fn lend(pipe: BorrowedFd<'_>, pools: &[Pool], from: &[Segment]) -> io::Result<usize> {
    with_iovecs(
        from,
        |segment| locate(pools, segment),
        |list, len| {
            // SAFETY: as in `receive`. Without `SPLICE_F_GIFT` the pages are only read.
            count(unsafe { libc::vmsplice(pipe.as_raw_fd(), list, len, libc::SPLICE_F_NONBLOCK) })
        },
    )
}

/// Copies the first bytes of the segments into `buffer`, and returns how many.
pub(crate) fn gather(pools: &[Pool], from: &[Segment], buffer: &mut [u8]) -> usize {
    pair_up(pools, from, buffer.len(), |start, at, len| {
        // SAFETY: `len` bytes at `start` lie in a live pool, and `at + len` within the buffer.
        unsafe { start.copy_to(buffer.as_mut_ptr().add(at), len) }
    })
}

/// Copies `bytes` to the front of the segments, and returns how many fitted.
pub(crate) fn scatter(pools: &[Pool], to: &[Segment], bytes: &[u8]) -> usize {
    pair_up(pools, to, bytes.len(), |start, at, len| {
        // SAFETY: as in `gather`.
        unsafe { start.copy_from(bytes.as_ptr().add(at), len) }
    })
}

fn pair_up(
    pools: &[Pool],
    segments: &[Segment],
    most: usize,
    mut copy: impl FnMut(*mut u8, usize, usize),
) -> usize {
    let mut done = 0;
    for segment in segments {
        let len = segment.len.min(most - done);
        copy(locate(pools, segment), done, len);
        done += len;
        if done == most {
            break;
        }
    }
    done
}

/// The CRC-32C of the segments' bytes, in order.
pub(crate) fn crc32c(pools: &[Pool], segments: &[Segment]) -> u32 {
    let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
    for segment in segments {
        // SAFETY: the bytes are initialised and lie in a live pool. The protocol lets nothing write
        // them meanwhile, and the slice ends with this call.
        digest.update(unsafe { std::slice::from_raw_parts(locate(pools, segment), segment.len) });
    }
    digest.finalize() as u32
}
