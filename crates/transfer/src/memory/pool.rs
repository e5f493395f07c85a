//! The memory that a cache lives in.

use std::{
    any::Any,
    fmt, io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

use super::{
    Mode, RangeLock,
    cuda::Device,
    mapping::{Mapping, prefer_huge_pages},
};
use crate::{Error, Result, error::require, layout::Segment};

pub(crate) const MEMFD_NAME: &str = "kvferry-pool";

/// Host or GPU memory that holds regions of a cache. Clones share it, and it lives until the last
/// clone and every engine that uses it are gone.
///
/// A pool is plain bytes that the engine's threads and the kernel read and write, so no reference
/// into it is ever handed out. Leave a page alone while it is offered as ready or being pulled into.
#[derive(Clone)]
pub struct Pool(Arc<Memory>);

struct Memory {
    address: usize,
    len: usize,
    file: Option<OwnedFd>,
    device: Option<Arc<Device>>,
    _owner: Box<dyn Any + Send + Sync>,
}

impl Pool {
    /// Allocates zeroed memory that peers on this host can map, which is the fastest path.
    pub fn shared(bytes: usize) -> Result<Self> {
        let create = || {
            let file = memfd_create(MEMFD_NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            ftruncate(&file, bytes as u64)?;
            // A file that could shrink would crash the peers that map it.
            fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            Ok::<_, rustix::io::Errno>(file)
        };
        Self::allocate(bytes, Some(create().map_err(Error::system("create shared memory"))?))
    }

    /// Allocates zeroed memory that is private to this process.
    pub fn private(bytes: usize) -> Result<Self> {
        Self::allocate(bytes, None)
    }

    fn allocate(len: usize, file: Option<OwnedFd>) -> Result<Self> {
        require!(len > 0, "a pool needs at least one byte");
        // Touching its pages would otherwise get this process, or another, killed.
        require!(
            len <= crate::os::host::physical_bytes(),
            "a pool of {len} bytes exceeds this host's memory"
        );
        let mapping = Mapping::new(len, file.as_ref().map(AsFd::as_fd), true)
            .map_err(Error::system(format!("allocate a pool of {len} bytes")))?;
        Ok(Self(Arc::new(Memory {
            address: mapping.address,
            len,
            file,
            device: None,
            _owner: Box::new(mapping),
        })))
    }

    /// Registers the caller's memory without a copy. `owner` is dropped when the pool is.
    /// The system is asked to back it with huge pages.
    ///
    /// # Safety
    /// The `len` bytes at `start` must be initialised, and valid for reads and writes from any
    /// thread, for as long as `owner` lives. No Rust reference to a page may be alive while the
    /// engine may write it, and no mutable one while it may read it.
    pub unsafe fn from_raw(start: *mut u8, len: usize, owner: impl Any + Send + Sync) -> Self {
        prefer_huge_pages(start as usize, len);
        Self::adopt(start as usize, len, None, owner)
    }

    /// Allocates zeroed memory on the GPU with this ordinal.
    pub fn cuda(ordinal: u16, bytes: usize) -> Result<Self> {
        require!(bytes > 0, "a pool needs at least one byte");
        let allocate = || {
            let device = Device::open(ordinal.into())?;
            device.allocate(bytes).map(|it| Self::adopt(it.address, bytes, Some(device), it))
        };
        allocate().map_err(Error::system(format!("allocate {bytes} bytes on GPU {ordinal}")))
    }

    /// Like [`Pool::from_raw`], for memory in the primary context of the GPU with this ordinal.
    ///
    /// # Safety
    /// The `len` bytes at `start` must stay allocated there for as long as `owner` lives.
    pub unsafe fn from_raw_cuda(
        ordinal: u16,
        start: *mut u8,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        let device =
            Device::open(ordinal.into()).map_err(Error::system(format!("use GPU {ordinal}")))?;
        Ok(Self::adopt(start as usize, len, Some(device), owner))
    }

    fn adopt(
        address: usize,
        len: usize,
        device: Option<Arc<Device>>,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self(Arc::new(Memory { address, len, file: None, device, _owner: Box::new(owner) }))
    }

    /// The pool's size in bytes.
    pub fn size(&self) -> usize {
        self.0.len
    }

    /// The first byte, for handing the pool to a tensor library. On a GPU it is a device address.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.address as *mut u8
    }

    /// Copies bytes out of the pool. Meanwhile no other call, and no engine of this process, writes
    /// them.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let start = self.checked(offset, into.len())?;
        let _lock = RangeLock::for_caller(start, into.len(), Mode::Read);
        // SAFETY: the range was checked, and is locked.
        unsafe { self.copy(start, into.as_mut_ptr(), into.len()) }
            .map_err(Error::system("read a pool"))
    }

    /// Copies bytes into the pool. Meanwhile no other call, and no engine of this process, reads or
    /// writes them.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let start = self.checked(offset, bytes.len())?;
        let _lock = RangeLock::for_caller(start, bytes.len(), Mode::Write);
        // SAFETY: as in `read`.
        unsafe { self.copy(bytes.as_ptr(), start, bytes.len()) }
            .map_err(Error::system("write a pool"))
    }

    /// # Safety
    /// One range must lie in this pool, and the other be valid on the host.
    unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) -> io::Result<()> {
        // SAFETY: the caller's promise; `copy_to` allows the two to overlap.
        unsafe {
            match self.device() {
                Some(device) if len > 0 => device.copy(from, to, len)?,
                _ => from.copy_to(to, len),
            }
        }
        Ok(())
    }

    pub(crate) fn checked(&self, offset: usize, len: usize) -> Result<*mut u8> {
        let size = self.size();
        require!(
            self.holds(offset, len),
            "{len} bytes at offset {offset} do not fit in a pool of {size}"
        );
        Ok(self.as_ptr().wrapping_add(offset))
    }

    fn holds(&self, offset: usize, len: usize) -> bool {
        self.size().checked_sub(offset).is_some_and(|room| len <= room)
    }

    pub(crate) fn device(&self) -> Option<&Arc<Device>> {
        self.0.device.as_ref()
    }

    pub(crate) fn file(&self) -> Option<&OwnedFd> {
        self.0.file.as_ref()
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("size", &self.size())
            .field("shared", &self.file().is_some())
            .field("gpu", &self.device().map(|device| device.id))
            .finish()
    }
}

/// Where a segment starts. Every access to a pool passes this bounds check.
#[inline]
pub(crate) fn locate(pools: &[Pool], segment: &Segment) -> *mut u8 {
    let pool = &pools[segment.pool as usize];
    assert!(pool.holds(segment.offset, segment.len), "layouts are checked against their pools");
    pool.as_ptr().wrapping_add(segment.offset)
}

impl RangeLock {
    pub fn for_engine(pools: &[Pool], segments: &[Segment], mode: Mode) -> Self {
        let starts = segments.iter().map(|segment| (locate(pools, segment) as usize, segment.len));
        Self::acquire(false, mode, starts.map(|(start, len)| start..start + len).collect())
    }
}
