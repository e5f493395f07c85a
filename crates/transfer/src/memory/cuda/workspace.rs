//! The memory that the kernels for codecs and sums work in.

use std::io;

use cudarc::driver::sys as driver;

use super::{STAGING_BYTES, check, pinned::Pinned};

/// Enough for the blocks of a pinned buffer, in pages of the usual sizes.
const TABLE_BYTES: usize = 512 << 10;

/// Room on the device for coded bytes and for tables, and on the host for a copy of the tables. It
/// is made and dropped with its device entered.
#[derive(Debug)]
pub(super) struct Workspace {
    /// How many times the usual size it has.
    pub scale: usize,
    pub host_tables: Pinned,
    /// The device's memory begins with these.
    pub staged: usize,
}

impl Workspace {
    /// There are few sizes, so that spare ones fit again.
    pub fn scale_for(tables: usize, staged: usize) -> usize {
        tables.div_ceil(TABLE_BYTES).max(staged.div_ceil(STAGING_BYTES)).next_power_of_two()
    }

    pub fn new(scale: usize) -> io::Result<Self> {
        let (host_tables, mut staged) = (Pinned::new(scale * TABLE_BYTES)?, 0);
        let bytes = scale * (STAGING_BYTES + TABLE_BYTES);
        // SAFETY: it writes the address.
        check("allocate", unsafe { driver::cuMemAlloc_v2(&mut staged, bytes) })?;
        Ok(Self { scale, host_tables, staged: staged as usize })
    }

    pub fn device_tables(&self) -> usize {
        self.staged + self.scale * STAGING_BYTES
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // SAFETY: whoever lends it to a kernel waits for that kernel before letting go.
        unsafe { driver::cuMemFree_v2(self.staged as _) };
    }
}
