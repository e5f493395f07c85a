//! The memory that a cache lives in.

use std::{
    any::Any,
    fmt,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

use super::mapping::Mapping;
use crate::{Error, Result, error::require, layout::Segment};

pub(super) const MEMFD_NAME: &str = "kvferry-pool";

/// Host memory that holds regions of a cache. Clones share it, and it lives until the last clone
/// and every engine that uses it are gone.
///
/// A pool is plain bytes that the engine's threads and the kernel read and write, so no reference
/// into it is ever handed out. Leave a page alone while it is offered as ready or being pulled into.
#[derive(Clone)]
pub struct Pool(Arc<Memory>);

struct Memory {
    address: usize,
    len: usize,
    file: Option<OwnedFd>,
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
        let mapping = Mapping::new(len, file.as_ref().map(AsFd::as_fd), true)
            .map_err(Error::system(format!("allocate a pool of {len} bytes")))?;
        Ok(Self(Arc::new(Memory {
            address: mapping.address,
            len,
            file,
            _owner: Box::new(mapping),
        })))
    }

    /// Registers the caller's memory without a copy. `owner` is dropped when the pool is.
    ///
    /// # Safety
    /// The `len` bytes at `start` must be initialised, and valid for reads and writes from any
    /// thread, for as long as `owner` lives. No Rust reference to a page may be alive while the
    /// engine may write it, and no mutable one while it may read it.
    pub unsafe fn from_raw(start: *mut u8, len: usize, owner: impl Any + Send + Sync) -> Self {
        Self(Arc::new(Memory { address: start as usize, len, file: None, _owner: Box::new(owner) }))
    }

    /// The pool's size in bytes.
    pub fn size(&self) -> usize {
        self.0.len
    }

    /// The first byte, for handing the pool to a tensor library.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.address as *mut u8
    }

    /// Copies bytes out of the pool.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let from = self.checked(offset, into.len())?;
        // SAFETY: the range was checked, and `copy` allows the two to overlap.
        unsafe { std::ptr::copy(from, into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    /// Copies bytes into the pool.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.checked(offset, bytes.len())?;
        // SAFETY: as in `read`.
        unsafe { std::ptr::copy(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    fn checked(&self, offset: usize, len: usize) -> Result<*mut u8> {
        let size = self.size();
        require!(
            offset <= size && len <= size - offset,
            "{len} bytes at offset {offset} do not fit in a pool of {size}"
        );
        Ok(self.as_ptr().wrapping_add(offset))
    }

    pub(super) fn file(&self) -> Option<&OwnedFd> {
        self.0.file.as_ref()
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("size", &self.size())
            .field("shared", &self.file().is_some())
            .finish()
    }
}

/// Where a segment starts. Every access to a pool passes this bounds check.
pub(super) fn locate(pools: &[Pool], segment: &Segment) -> *mut u8 {
    let start = pools[segment.pool as usize].checked(segment.offset, segment.len);
    start.expect("layouts are checked against their pools")
}
