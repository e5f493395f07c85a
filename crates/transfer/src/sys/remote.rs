//! Reading the pools of another process on this host.

use std::{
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
    copy,
    cuda::{Device, Held, IpcHandle},
    mapping::Mapping,
    pool::{MEMFD_NAME, Pool, locate},
    scatter::{Cursor, count, with_iovecs},
};
use crate::{Transport, layout::Segment};

/// How a process on the same host can reach an engine's pools.
#[derive(Debug, Clone, BorshSerialize, BorshDeserialize)]
pub(crate) struct Directions {
    pid: i32,
    /// Where the engine's id lies, which proves that `pid` means the same process to the reader.
    id_address: u64,
    pools: Vec<PoolDirections>,
}

#[derive(Debug, Clone, BorshSerialize, BorshDeserialize)]
struct PoolDirections {
    address: u64,
    len: u64,
    /// The descriptor and inode of a shared pool.
    file: Option<(i32, u64)>,
    /// For a pool on a GPU: its handle, or why it has none.
    gpu: Option<Result<IpcHandle, String>>,
}

impl Directions {
    /// `id` must stay where it is for as long as the engine lives.
    pub fn new(id: &u128, pools: &[Pool]) -> Self {
        let pools = pools.iter().map(|pool| PoolDirections {
            address: pool.as_ptr() as u64,
            len: pool.size() as u64,
            file: pool.file().and_then(|fd| Some((fd.as_raw_fd(), fstat(fd).ok()?.st_ino))),
            gpu: pool
                .device()
                .map(|it| it.export(pool.as_ptr() as usize).map_err(|why| why.to_string())),
        });
        let id_address = std::ptr::from_ref(id) as u64;
        Self { pid: std::process::id() as i32, id_address, pools: pools.collect() }
    }

    pub fn pool_sizes(&self) -> Vec<u64> {
        self.pools.iter().map(|pool| pool.len).collect()
    }
}

/// A peer's pools, ready to be read.
#[derive(Debug)]
pub(crate) struct RemotePools {
    /// Each pool's address and size: in our address space if mapped, otherwise in the peer's.
    extents: Vec<(usize, usize)>,
    access: Access,
}

#[derive(Debug)]
enum Access {
    Mapped { _mappings: Vec<Mapping> },
    Process(i32),
    Gpu { _opened: Vec<Held> },
}

impl RemotePools {
    /// Opens the pools if they are on a GPU or all shared, and otherwise tries `process_vm_readv`
    /// once. `device` is the GPU of our own pools.
    pub fn attach(
        directions: &Directions,
        engine_id: u128,
        device: Option<&Arc<Device>>,
    ) -> io::Result<Self> {
        let Directions { pid, id_address, pools } = directions;
        let lens = pools.iter().map(|pool| pool.len as usize);
        if pools.iter().any(|pool| pool.gpu.is_some()) {
            let open = |pool: &PoolDirections| match (device, &pool.gpu) {
                (Some(device), Some(Ok(handle))) => device.import(handle, pool.len),
                (_, Some(Err(why))) => Err(io::Error::other(why.escape_debug().to_string())),
                _ => Err(io::Error::other("CUDA IPC needs both sides' pools on GPUs")),
            };
            let opened = pools.iter().map(open).collect::<io::Result<Vec<_>>>()?;
            let extents = opened.iter().map(|held| held.address).zip(lens).collect();
            return Ok(Self { extents, access: Access::Gpu { _opened: opened } });
        }
        if pools.iter().all(|pool| pool.file.is_some()) {
            match pools.iter().map(|pool| map(*pid, pool)).collect::<io::Result<Vec<_>>>() {
                Ok(mappings) => {
                    let extents = mappings.iter().map(|m| m.address).zip(lens).collect();
                    return Ok(Self { extents, access: Access::Mapped { _mappings: mappings } });
                }
                Err(error) => tracing::warn!(%error, "cannot map the peer's shared pools"),
            }
        }
        if device.is_some() {
            return Err(io::Error::other("process_vm_readv cannot write to a GPU"));
        }
        let mut id = [0; 16];
        let to = libc::iovec { iov_base: id.as_mut_ptr().cast(), iov_len: id.len() };
        let from = libc::iovec { iov_base: *id_address as *mut _, iov_len: id.len() };
        // SAFETY: only `id` is written; the kernel checks the other process's address.
        count(unsafe { libc::process_vm_readv(*pid, &to, 1, &from, 1, 0) })
            .map_err(|error| io::Error::other(format!("process_vm_readv: {error}")))?;
        if u128::from_ne_bytes(id) != engine_id {
            return Err(io::Error::other("the peer is in another process namespace"));
        }
        let extents = pools.iter().map(|pool| pool.address as usize).zip(lens).collect();
        Ok(Self { extents, access: Access::Process(*pid) })
    }

    pub fn transport(&self) -> Transport {
        match self.access {
            Access::Mapped { .. } => Transport::SharedMemory,
            Access::Process(_) => Transport::ProcessMemory,
            Access::Gpu { .. } => Transport::CudaIpc,
        }
    }

    /// Copies all of `from`, in the peer's pools, to `to`, in ours. Both have the same length.
    pub fn read(&self, from: &mut Cursor, pools: &[Pool], to: &mut Cursor) -> io::Result<()> {
        if let Some(device) = pools[0].device() {
            let copies = std::iter::from_fn(|| {
                let (source, target) = (from.rest().first()?, to.rest().first()?);
                let (len, start) = (source.len.min(target.len), self.locate(source).cast_const());
                let copy = (start, locate(pools, target), len);
                from.advance(len);
                to.advance(len);
                Some(copy)
            });
            // SAFETY: both ranges are checked, and `attach` gave a GPU only pools that it can read.
            return unsafe { device.copy_all(copies) };
        }
        while let (Some(source), Some(target)) = (from.rest().first(), to.rest().first()) {
            let moved = match self.access {
                Access::Mapped { .. } => {
                    let len = source.len.min(target.len);
                    let next = from
                        .rest()
                        .get(1)
                        .filter(|_| len == source.len)
                        .map(|next| self.locate(next));
                    // SAFETY: both ranges are checked against their mappings, which are alive.
                    // The source may change under us; then the sender does not confirm.
                    unsafe {
                        copy::stream(
                            self.locate(source),
                            locate(pools, target),
                            len,
                            next.map(<*mut u8>::cast_const),
                        )
                    };
                    len
                }
                Access::Process(pid) => self.read_process(pid, from.rest(), pools, to.rest())?,
                Access::Gpu { .. } => unreachable!("only a GPU opens a GPU's pools"),
            };
            from.advance(moved);
            to.advance(moved);
        }
        copy::fence();
        Ok(())
    }

    fn read_process(
        &self,
        pid: i32,
        from: &[Segment],
        pools: &[Pool],
        to: &[Segment],
    ) -> io::Result<usize> {
        let moved = with_iovecs(
            from,
            |segment| self.locate(segment),
            |from, from_len| {
                with_iovecs(
                    to,
                    |segment| locate(pools, segment),
                    |to, to_len| {
                        // SAFETY: the local entries lie in live pools; the kernel checks the remote ones.
                        count(unsafe {
                            libc::process_vm_readv(pid, to, to_len as _, from, from_len as _, 0)
                        })
                    },
                )
            },
        )?;
        if moved == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(moved) }
    }

    fn locate(&self, segment: &Segment) -> *mut u8 {
        let (address, len) = self.extents[segment.pool as usize];
        assert!(segment.offset + segment.len <= len, "layouts are checked against their pools");
        address.wrapping_add(segment.offset) as *mut u8
    }
}

fn map(pid: i32, pool: &PoolDirections) -> io::Result<Mapping> {
    let not_a_pool = || io::Error::other("the descriptor is not the peer's pool");
    let (fd, inode) = pool.file.ok_or_else(not_a_pool)?;
    let path = format!("/proc/{pid}/fd/{fd}");
    // Checked before opening, since opening a pipe or a device can block or have effects.
    if !std::fs::read_link(&path)?.to_string_lossy().starts_with(&format!("/memfd:{MEMFD_NAME}")) {
        return Err(not_a_pool());
    }
    let file = File::open(path)?;
    let (sealed, facts) = (fcntl_get_seals(&file)?.contains(SealFlags::SHRINK), file.metadata()?);
    if !sealed || facts.ino() != inode || facts.len() != pool.len {
        return Err(not_a_pool());
    }
    Mapping::new(pool.len as usize, Some(file.as_fd()), false)
}
