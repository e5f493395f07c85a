//! What a model does with a GPU, for the tests to do beside the engine.

use std::{
    ptr::null_mut,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};

use cudarc::driver::sys::*;
use kvferry_transfer::{CudaStream, Pool};

/// Leaves GPU 0 current on this thread.
fn enter() {
    let mut context = null_mut();
    // SAFETY: the context is never released.
    unsafe {
        cuInit(0).result().unwrap();
        cuDevicePrimaryCtxRetain(&mut context, 0).result().unwrap();
        cuCtxPushCurrent_v2(context).result().unwrap();
    }
}

/// A stream whose work stops at gates until they are opened. It is never freed.
pub struct GatedStream {
    stream: CUstream,
    opened: &'static AtomicU32,
    gates: u32,
}

impl GatedStream {
    pub fn new() -> Self {
        enter();
        let (mut stream, mut flag) = (null_mut(), null_mut());
        // SAFETY: the flag's memory is aligned, and never freed.
        let opened = unsafe {
            cuStreamCreate(&mut stream, 1).result().unwrap();
            cuMemHostAlloc(&mut flag, 4, CU_MEMHOSTALLOC_DEVICEMAP).result().unwrap();
            AtomicU32::from_ptr(flag.cast())
        };
        opened.store(0, SeqCst);
        Self { stream, opened, gates: 0 }
    }

    pub fn handle(&self) -> CudaStream {
        // SAFETY: the stream is never destroyed.
        unsafe { CudaStream::from_raw(self.stream.cast()) }
    }

    /// Queues a gate, and behind it a copy of these bytes from one pool to the other.
    pub fn copy_behind_gate(&mut self, from: &Pool, to: &Pool, bytes: std::ops::Range<usize>) {
        assert!(bytes.end <= from.size().min(to.size()));
        self.gates += 1;
        let [from, to] = [from, to].map(|pool| pool.as_ptr() as u64 + bytes.start as u64);
        // SAFETY: the ranges are in bounds, and freeing a pool waits for the GPU.
        unsafe {
            let flag = self.opened.as_ptr() as u64;
            cuStreamWaitValue32_v2(self.stream, flag, self.gates, 0).result().unwrap();
            cuMemcpyAsync(to, from, bytes.len(), self.stream).result().unwrap();
        }
    }

    pub fn open_gate(&self) {
        self.opened.fetch_add(1, SeqCst);
    }
}

impl Drop for GatedStream {
    fn drop(&mut self) {
        self.opened.store(self.gates, SeqCst);
        // SAFETY: the stream is alive.
        unsafe { cuStreamSynchronize(self.stream) };
    }
}

/// Memory as PyTorch's expandable segments and vLLM's own allocator make it. It is never freed.
pub fn virtual_memory_pool(bytes: usize) -> Pool {
    enter();
    let (size, mut handle, mut address) = (bytes.next_multiple_of(2 << 20), 0, 0);
    let location = CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: 0 };
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    // SAFETY: zeros are valid properties, and the memory is mapped for good before it is used.
    unsafe {
        let type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        let properties = CUmemAllocationProp { type_, location, ..std::mem::zeroed() };
        cuMemCreate(&mut handle, size, &properties, 0).result().unwrap();
        cuMemAddressReserve(&mut address, size, 0, 0, 0).result().unwrap();
        cuMemMap(address, size, 0, handle, 0).result().unwrap();
        cuMemSetAccess(address, size, &CUmemAccessDesc { location, flags }, 1).result().unwrap();
        Pool::from_raw_cuda(0, address as _, bytes, ()).unwrap()
    }
}

/// Calls one of the stand-in driver's own functions.
pub fn stand_in(function: &str, argument: u64) -> u64 {
    // SAFETY: each takes at most one number. The library is the engine's, and stays loaded.
    unsafe {
        let function = culib().get::<extern "C" fn(u64) -> u64>(format!("stand_in_{function}"));
        function.expect("this test needs the stand-in driver")(argument)
    }
}
