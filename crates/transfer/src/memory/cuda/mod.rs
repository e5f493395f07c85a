//! GPU memory, through the CUDA driver, which is loaded at run time. Handles are kept as numbers.

mod calibrated;
mod channel;
mod device;
mod event;
mod ipc;
mod kernels;
mod pinned;
mod staging;
mod worklist;
mod workspace;

use std::{ffi::CStr, io};

pub(crate) use calibrated::{GpuChain, GpuCodebook, LayerBlock};
use cudarc::driver::sys::{self as driver, CUresult};
pub(crate) use device::Device;
pub use event::CudaStream;
pub(crate) use event::Event;
pub(crate) use ipc::IpcHandle;
pub(crate) use pinned::{SLICE_ALIGNMENT, STAGING_BYTES};
pub(crate) use staging::Staging;
pub(crate) use worklist::{CheckedCode, Outcome, SliceBlocks, Worklist};

/// The names of the GPUs, or why none can be used.
pub(crate) fn names() -> io::Result<Vec<String>> {
    start()?;
    let name = |ordinal| {
        let (mut device, mut name) = (0, [0; 256]);
        // SAFETY: the name is terminated within the length given.
        unsafe {
            check("find a GPU", driver::cuDeviceGet(&mut device, ordinal))?;
            check("name a GPU", driver::cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
            Ok(CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned())
        }
    };
    let mut count = 0;
    // SAFETY: it writes the count.
    check("count the GPUs", unsafe { driver::cuDeviceGetCount(&mut count) })?;
    (0..count).map(name).collect()
}

fn start() -> io::Result<()> {
    // SAFETY: this only loads the driver; any other call would panic without it.
    if !unsafe { driver::is_culib_present() } {
        return Err(io::Error::other("there is no libcuda.so.1; install NVIDIA's driver"));
    }
    // SAFETY: it may be called any number of times, from any thread.
    check("start", unsafe { driver::cuInit(0) })
}

fn check(action: &str, result: CUresult) -> io::Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        error => Err(io::Error::other(format!("CUDA cannot {action}: {error:?}"))),
    }
}
