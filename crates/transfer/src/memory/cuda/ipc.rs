//! Opening GPU memory to another process of this host.

use std::{io, sync::Arc};

use borsh::{BorshDeserialize, BorshSerialize};
use cudarc::driver::sys::{self as driver, CUpointer_attribute};

use super::{Device, check, device::Allocation};

/// Lets another process of this host open a pool.
#[derive(Debug, Clone, BorshSerialize, BorshDeserialize)]
pub(crate) struct IpcHandle {
    bytes: [u8; 64],
    /// A handle names a whole allocation, in which the pool starts here.
    offset: u64,
}

impl Device {
    pub fn export(&self, address: usize) -> io::Result<IpcHandle> {
        let (_entered, address, mut has_handle) = (self.enter()?, address as u64, 0u64);
        let question = CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
        // SAFETY: it writes a boolean, for which there is room.
        check("share memory", unsafe {
            driver::cuPointerGetAttribute((&raw mut has_handle).cast(), question, address)
        })?;
        if has_handle == 0 {
            return Err(io::Error::other(
                "CUDA IPC opens only memory from cudaMalloc, so turn off expandable_segments and \
                 cudaMallocAsync in PyTorch, and sleep mode in vLLM",
            ));
        }
        let (base, _) = extent(address)?;
        let mut handle = driver::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: it writes the handle.
        check("share memory", unsafe { driver::cuIpcGetMemHandle(&mut handle, base) })?;
        Ok(IpcHandle { bytes: handle.reserved.map(|c| c as _), offset: address - base })
    }

    /// Opens a peer's pool, and checks that it has `len` bytes.
    pub(in crate::memory) fn import(
        self: &Arc<Self>,
        handle: &IpcHandle,
        len: u64,
    ) -> io::Result<Allocation> {
        let (_entered, mut base, lazy_peer_access) = (self.enter()?, 0, 1);
        let raw = driver::CUipcMemHandle { reserved: handle.bytes.map(|byte| byte as _) };
        // SAFETY: the driver checks the handle.
        let result = unsafe { driver::cuIpcOpenMemHandle_v2(&mut base, raw, lazy_peer_access) };
        check("open the peer's memory", result)?;
        let (address, give_back) = (base.wrapping_add(handle.offset), driver::cuIpcCloseMemHandle);
        let allocation =
            Allocation { address: address as usize, base, device: self.clone(), give_back };
        if handle.offset.saturating_add(len) > extent(base)?.1 {
            return Err(io::Error::other("its pool overruns its allocation"));
        }
        Ok(allocation)
    }
}

/// Where the allocation that holds `address` starts, and its size.
fn extent(address: u64) -> io::Result<(u64, u64)> {
    let (mut base, mut size) = (0, 0);
    // SAFETY: the driver checks the address, and writes the two numbers.
    let result = unsafe { driver::cuMemGetAddressRange_v2(&mut base, &mut size, address) };
    check("find an allocation", result).map(|()| (base, size as u64))
}
