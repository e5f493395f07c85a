//! Reading the pools of another process on this host.

use std::{
    any::Any,
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::MetadataExt,
    },
    sync::Arc,
};

use borsh::{BorshDeserialize, BorshSerialize};
use rustix::fs::{SealFlags, fcntl_get_seals, fstat};

use super::{
    Cursor, Mode, Pool, RangeLock, copy,
    cuda::{Device, IpcHandle, STAGING_BYTES, Staging, Worklist},
    locate,
    mapping::Mapping,
    pool::MEMFD_NAME,
    scatter::{count, with_iovecs},
};
use crate::layout::Segment;

/// A sealed memory file, as another process finds it under `/proc`.
#[derive(Debug, Clone, Copy, BorshSerialize, BorshDeserialize)]
pub(crate) struct SharedFile {
    descriptor: i32,
    inode: u64,
}

impl SharedFile {
    /// `None` unless the pool is shared.
    pub fn of(pool: &Pool) -> Option<Self> {
        let file = pool.file()?;
        Some(Self { descriptor: file.as_raw_fd(), inode: fstat(file).ok()?.st_ino })
    }

    /// Maps the file for reading, if process `pid` has it and it has `len` bytes.
    pub(super) fn map(self, pid: i32, len: u64) -> io::Result<Mapping> {
        let not_a_pool = || io::Error::other("the descriptor is not the peer's pool");
        let path = format!("/proc/{pid}/fd/{}", self.descriptor);
        // Checked before opening, since opening a pipe or a device can block or have effects.
        let target = std::fs::read_link(&path)?;
        if !target.to_string_lossy().starts_with(&format!("/memfd:{MEMFD_NAME}")) {
            return Err(not_a_pool());
        }
        let file = File::open(path)?;
        let sealed = fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        let facts = file.metadata()?;
        if !sealed || facts.ino() != self.inode || facts.len() != len {
            return Err(not_a_pool());
        }
        Mapping::new(len as usize, Some(file.as_fd()), false)
    }
}

/// Each pool's address and size.
#[derive(Debug)]
struct Extents(Vec<(usize, usize)>);

impl Extents {
    fn locate(&self, segment: &Segment) -> *mut u8 {
        let (address, len) = self.0[segment.pool as usize];
        assert!(segment.offset + segment.len <= len, "layouts are checked against their pools");
        address.wrapping_add(segment.offset) as *mut u8
    }
}

/// A peer's pools, mapped into this process.
#[derive(Debug)]
pub(crate) struct MappedPools {
    extents: Extents,
    on_gpu: bool,
    _owner: Box<dyn Any + Send + Sync>,
}

impl MappedPools {
    /// Maps shared pools, each given with its size.
    pub fn on_host(pid: i32, pools: &[(SharedFile, u64)]) -> io::Result<Self> {
        let mappings = pools.iter().map(|&(file, len)| file.map(pid, len));
        let mappings = mappings.collect::<io::Result<Vec<_>>>()?;
        let extents = mappings.iter().zip(pools).map(|(it, pool)| (it.address, pool.1 as usize));
        let extents = Extents(extents.collect());
        Ok(Self { extents, on_gpu: false, _owner: Box::new(mappings) })
    }

    /// Opens pools that lie on a GPU. Only `device`'s pools may then be copied to.
    pub fn on_gpu(device: &Arc<Device>, pools: &[(&IpcHandle, u64)]) -> io::Result<Self> {
        let opened = pools.iter().map(|&(handle, len)| device.import(handle, len));
        let opened = opened.collect::<io::Result<Vec<_>>>()?;
        let extents = opened.iter().zip(pools).map(|(it, pool)| (it.address, pool.1 as usize));
        Ok(Self { extents: Extents(extents.collect()), on_gpu: true, _owner: Box::new(opened) })
    }

    /// Another engine's pools in this process, which lie on the same GPU as ours.
    pub fn on_our_gpu(pools: Vec<Pool>) -> Self {
        let extents = pools.iter().map(|pool| (pool.as_ptr() as usize, pool.size()));
        Self { extents: Extents(extents.collect()), on_gpu: true, _owner: Box::new(pools) }
    }

    /// Copies all of `from`, in the peer's pools, to `to`, in ours. Both have the same length.
    /// Unless `keep_cached`, the stores bypass the CPU's cache.
    pub fn read(
        &self,
        from: &mut Cursor,
        pools: &[Pool],
        to: &mut Cursor,
        keep_cached: bool,
    ) -> io::Result<()> {
        let device = pools[0].device();
        if let Some(device) = device.filter(|_| !self.on_gpu) {
            return self.upload(from, device, pools, to);
        }
        let _lock = RangeLock::for_engine(pools, to.rest(), Mode::Write);
        // Inlined, since a GPU copies a piece in about 12 ns and then waits for this list.
        let copies = std::iter::from_fn(
            #[inline(always)]
            || {
                let (source, target) = (from.rest().first()?, to.rest().first()?);
                let len = source.len.min(target.len);
                let copy = (self.extents.locate(source).cast_const(), locate(pools, target), len);
                from.advance(len);
                to.advance(len);
                Some(copy)
            },
        );
        if let Some(device) = device {
            // SAFETY: both ranges are checked against their pools, which this GPU can reach.
            return unsafe { device.copy_within(copies) };
        }
        assert!(!self.on_gpu, "only a GPU opens a GPU's pools");
        let mut copies = copies.peekable();
        while let Some((source, target, len)) = copies.next() {
            // SAFETY: both ranges are checked against their mappings, which are alive. The source
            // may change under us; then the pull is not confirmed.
            unsafe {
                match keep_cached {
                    true => source.copy_to(target, len),
                    false => copy::stream(source, target, len, copies.peek().map(|next| next.0)),
                }
            }
        }
        copy::fence();
        Ok(())
    }

    /// A kernel cannot read the mapping. So the CPU fills one pinned buffer while the GPU empties
    /// the other.
    fn upload(
        &self,
        from: &mut Cursor,
        device: &Arc<Device>,
        pools: &[Pool],
        to: &mut Cursor,
    ) -> io::Result<()> {
        let borrow = || Staging::borrow(device, STAGING_BYTES);
        let (mut buffers, mut left) = ([borrow()?, borrow()?], Segment::total(to.rest()));
        while left > 0 {
            let len = left.min(STAGING_BYTES);
            let mut room = buffers[0].wait()?;
            for source in from.take(len) {
                let target = room.split_off_mut(..source.len).expect("it has room for `len`");
                // SAFETY: as in `read`.
                unsafe { self.extents.locate(&source).copy_to(target.as_mut_ptr(), source.len) };
            }
            let targets = to.take(len);
            buffers[0].start(&Worklist::copying(pools, &targets, Mode::Write))?;
            buffers.swap(0, 1);
            left -= len;
        }
        buffers.iter_mut().try_for_each(|staging| staging.wait().map(drop))
    }
}

/// A peer's pools in its own address space, read with `process_vm_readv`.
#[derive(Debug)]
pub(crate) struct ProcessPools {
    pid: i32,
    extents: Extents,
}

impl ProcessPools {
    /// Each pool is given as its address and size.
    pub fn new(pid: i32, pools: impl Iterator<Item = (u64, u64)>) -> Self {
        let extents = pools.map(|(address, len)| (address as usize, len as usize));
        Self { pid, extents: Extents(extents.collect()) }
    }

    /// The 16 bytes at any address of the process.
    pub fn read_u128(&self, address: u64) -> io::Result<u128> {
        let mut bytes = [0; 16];
        let to = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let from = libc::iovec { iov_base: address as *mut _, iov_len: bytes.len() };
        // SAFETY: only `bytes` is written; the kernel checks the other process's address.
        count(unsafe { libc::process_vm_readv(self.pid, &to, 1, &from, 1, 0) })?;
        Ok(u128::from_ne_bytes(bytes))
    }

    /// Like [`MappedPools::read`], to pools on the host.
    pub fn read(&self, from: &mut Cursor, pools: &[Pool], to: &mut Cursor) -> io::Result<()> {
        let _lock = RangeLock::for_engine(pools, to.rest(), Mode::Write);
        while !from.rest().is_empty() {
            let (theirs, ours) = (|it: &_| self.extents.locate(it), |it: &_| locate(pools, it));
            let moved = with_iovecs(from.rest(), theirs, |sources, source_count| {
                // SAFETY: the local entries lie in live pools; the kernel checks the remote ones.
                with_iovecs(to.rest(), ours, |targets, target_count| unsafe {
                    let (local, remote) = (target_count as _, source_count as _);
                    count(libc::process_vm_readv(self.pid, targets, local, sources, remote, 0))
                })
            })?;
            if moved == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            from.advance(moved);
            to.advance(moved);
        }
        Ok(())
    }
}
