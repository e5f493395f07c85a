//! Moving scattered bytes between pools and descriptors or buffers.

use std::{
    io::{self, Write},
    mem::MaybeUninit,
    os::fd::{AsRawFd, BorrowedFd},
};

use super::{
    Mode, RangeLock, copy,
    cuda::{Staging, Worklist},
    pool::{Pool, locate},
};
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
    pub fn over(segments: &[Segment]) -> Self {
        Self { segments: segments.into(), next: 0 }
    }

    /// Starts again, with the segments that `fill` leaves in the list. Returns their bytes.
    pub fn refill(&mut self, fill: impl FnOnce(&mut Vec<Segment>)) -> usize {
        self.next = 0;
        fill(&mut self.segments);
        Segment::total(&self.segments)
    }

    pub fn rest(&self) -> &[Segment] {
        &self.segments[self.next..]
    }

    /// Uses up the first bytes, and returns where they lie.
    pub fn take(&mut self, mut bytes: usize) -> Vec<Segment> {
        let mut taken = Vec::new();
        while bytes > 0 {
            let first = self.rest()[0];
            let len = first.len.min(bytes);
            taken.push(Segment { len, ..first });
            self.advance(len);
            bytes -= len;
        }
        taken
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

/// Makes a system call on the first segments, with their bytes locked.
fn vectored(
    pools: &[Pool],
    segments: &[Segment],
    mode: Mode,
    call: impl FnOnce(*mut libc::iovec, usize) -> isize,
) -> io::Result<usize> {
    let _lock = RangeLock::for_engine(pools, &segments[..segments.len().min(IOV_MAX)], mode);
    with_iovecs(segments, |segment| locate(pools, segment), |list, len| count(call(list, len)))
}

/// Receives from a socket into the pools.
pub(crate) fn receive(socket: BorrowedFd<'_>, pools: &[Pool], to: &[Segment]) -> io::Result<usize> {
    // SAFETY: `len` entries are initialised, and each lies in a live pool.
    vectored(pools, to, Mode::Write, |list, len| unsafe {
        libc::readv(socket.as_raw_fd(), list, len as i32)
    })
}

/// Copies from the pools into a socket.
pub(crate) fn send(socket: BorrowedFd<'_>, pools: &[Pool], from: &[Segment]) -> io::Result<usize> {
    // SAFETY: as in `receive`.
    vectored(pools, from, Mode::Read, |list, len| unsafe {
        libc::writev(socket.as_raw_fd(), list, len as i32)
    })
}

/// Copies the segments into `buffer`, which is as long as they are.
pub(crate) fn gather(pools: &[Pool], from: &[Segment], mut buffer: &mut [u8]) -> io::Result<()> {
    view(pools, from, |parts| parts.iter().try_for_each(|part| buffer.write_all(part)))?
}

/// Copies `bytes` to the front of the segments, and returns how many fitted.
pub(crate) fn scatter(pools: &[Pool], to: &[Segment], bytes: &[u8]) -> io::Result<usize> {
    let (to, mut done) = (covering(to, bytes.len()), 0);
    if let Some(device) = pools[0].device() {
        let len = bytes.len().min(Segment::total(to));
        let (mut staging, to) = (Staging::borrow(device, len)?, Cursor::over(to).take(len));
        staging.wait()?[..len].copy_from_slice(&bytes[..len]);
        staging.start(&Worklist::copying(pools, &to, Mode::Write))?;
        return staging.wait().map(|_| len);
    }
    let _lock = RangeLock::for_engine(pools, to, Mode::Write);
    for segment in to {
        let len = segment.len.min(bytes.len() - done);
        // SAFETY: both ranges are in bounds; the bytes are the engine's own, so they overlap no pool.
        unsafe { copy::stream(bytes[done..].as_ptr(), locate(pools, segment), len, None) };
        done += len;
    }
    copy::fence();
    Ok(done)
}

/// The first segments, as many as hold these bytes.
pub(crate) fn covering(segments: &[Segment], mut bytes: usize) -> &[Segment] {
    let needed = segments.iter().take_while(|segment| {
        let left = bytes;
        bytes = bytes.saturating_sub(segment.len);
        left > 0
    });
    &segments[..needed.count()]
}

/// Shows `read` each segment's bytes, or on a GPU a copy of them, for as long as the call lasts.
pub(crate) fn view<T>(
    pools: &[Pool],
    segments: &[Segment],
    read: impl FnOnce(&[&[u8]]) -> T,
) -> io::Result<T> {
    if let Some(device) = pools[0].device() {
        let mut staging = Staging::borrow(device, Segment::total(segments))?;
        staging.start(&Worklist::copying(pools, segments, Mode::Read))?;
        let mut staged = &*staging.wait()?;
        let parts = segments.iter().map_while(|segment| staged.split_off(..segment.len));
        return Ok(read(&Vec::from_iter(parts)));
    }
    let _lock = RangeLock::for_engine(pools, segments, Mode::Read);
    // SAFETY: the bytes are initialised and lie in a live pool. The protocol and the lock let
    // nothing write them meanwhile, and the slices end with this call.
    let slice = |it: &Segment| unsafe {
        std::slice::from_raw_parts(locate(pools, it).cast_const(), it.len)
    };
    Ok(read(&Vec::from_iter(segments.iter().map(slice))))
}
