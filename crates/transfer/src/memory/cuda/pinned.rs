//! Host memory that a kernel reads and writes over the bus, at the same address as the host does.

use std::{io, ptr::null_mut};

use cudarc::driver::sys as driver;

use super::check;

/// Enough that a launch costs little beside its copy. A larger piece gets a larger buffer.
pub(crate) const STAGING_BYTES: usize = 4 << 20;

/// Where slices begin in a buffer, so that the kernels can take 16 bytes at a time.
pub(crate) const SLICE_ALIGNMENT: usize = 16;

/// It is made and dropped with its device entered.
#[derive(Debug)]
pub(super) struct Pinned {
    pub address: usize,
    pub len: usize,
}

impl Pinned {
    pub fn new(len: usize) -> io::Result<Self> {
        let (mut start, flags) = (null_mut(), driver::CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: it writes the address of `len` bytes.
        unsafe {
            check("pin memory", driver::cuMemHostAlloc(&mut start, len, flags))?;
            start.cast::<u8>().write_bytes(0, len);
        }
        Ok(Self { address: start as usize, len })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: whoever lends it to a kernel waits for that kernel before letting go.
        unsafe { driver::cuMemFreeHost(self.address as _) };
    }
}
