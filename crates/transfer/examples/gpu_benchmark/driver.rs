//! The benchmark's own calls to CUDA: the copies that it compares with, and a busy stream.

use std::{
    ffi::c_void,
    ptr::null_mut,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use cudarc::driver::sys::*;
use kvferry_transfer::Pool;

const BUSY_PTX: &str = concat!(include_str!("busy.ptx"), "\0");
/// About 100 µs a block, and 8 waves of blocks a kernel.
const BUSY_CYCLES: u32 = 200_000;
const BUSY_WAVES: u32 = 8;

fn check(result: CUresult) {
    assert_eq!(result, CUresult::CUDA_SUCCESS);
}

/// A stream on GPU 0, which it leaves current on this thread. Nothing here is ever freed.
pub struct Stream(CUstream);

impl Stream {
    pub fn new() -> Self {
        let (mut context, mut stream) = (null_mut(), null_mut());
        // SAFETY: each call writes its handle.
        unsafe {
            check(cuDevicePrimaryCtxRetain(&mut context, 0));
            check(cuCtxPushCurrent_v2(context));
            check(cuStreamCreate(&mut stream, 1));
        }
        Self(stream)
    }

    /// One call for each `(from, to, len)`, and one wait.
    ///
    /// # Safety
    /// Each range must be valid.
    pub unsafe fn copy(&self, copies: &[(usize, usize, usize)]) {
        // SAFETY: the caller's promise.
        unsafe {
            for &(from, to, len) in copies {
                check(cuMemcpyAsync(to as _, from as _, len, self.0));
            }
            check(cuStreamSynchronize(self.0));
        }
    }
}

pub fn pinned(bytes: usize) -> usize {
    let mut start = null_mut();
    // SAFETY: it writes the address of that many bytes.
    unsafe {
        check(cuMemHostAlloc(&mut start, bytes, 0));
        start.cast::<u8>().write_bytes(1, bytes);
    }
    start as usize
}

pub fn export(pool: &Pool) -> [u8; 64] {
    let mut handle = CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: it writes the handle.
    check(unsafe { cuIpcGetMemHandle(&mut handle, pool.as_ptr() as _) });
    handle.reserved.map(|byte| byte as _)
}

/// # Safety
/// The handle must name at least `bytes`.
pub unsafe fn import(handle: [u8; 64], bytes: usize) -> Pool {
    let (handle, mut start) = (CUipcMemHandle { reserved: handle.map(|byte| byte as _) }, 0);
    // SAFETY: the caller's promise, and the handle is never closed.
    unsafe {
        check(cuIpcOpenMemHandle_v2(&mut start, handle, 1));
        Pool::from_raw_cuda(0, start as _, bytes, ()).unwrap()
    }
}

/// Keeps the GPU full during `work`. Also returns the mean time of the kernels that do so.
pub fn beside_busy_stream<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let (stop, (started, has_started)) = (AtomicBool::new(false), std::sync::mpsc::channel());
    std::thread::scope(|scope| {
        let busy = scope.spawn(|| {
            let launch = busy_launcher();
            launch(1);
            started.send(()).unwrap();
            let (began, mut kernels) = (Instant::now(), 0);
            while kernels == 0 || !stop.load(Relaxed) {
                kernels += launch(32);
            }
            began.elapsed() / kernels
        });
        has_started.recv().unwrap();
        let answer = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        stop.store(true, Relaxed);
        (answer.unwrap_or_else(|panic| std::panic::resume_unwind(panic)), busy.join().unwrap())
    })
}

/// The result runs so many kernels back to back, and returns their number.
fn busy_launcher() -> impl Fn(u32) -> u32 {
    let (stream, mut module, mut function, mut processors) =
        (Stream::new(), null_mut(), null_mut(), 0);
    let question = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    // SAFETY: the strings are terminated, and each call writes its result.
    unsafe {
        check(cuDeviceGetAttribute(&mut processors, question, 0));
        check(cuModuleLoadData(&mut module, BUSY_PTX.as_ptr().cast()));
        check(cuModuleGetFunction(&mut function, module, c"busy".as_ptr()));
    }
    let blocks = 2 * processors as u32 * BUSY_WAVES;
    move |kernels| {
        let (mut nowhere, mut cycles) = (0u64, BUSY_CYCLES);
        let mut arguments: [*mut c_void; 2] = [(&raw mut nowhere).cast(), (&raw mut cycles).cast()];
        // SAFETY: the arguments are the kernel's, and it touches no memory.
        unsafe {
            for _ in 0..kernels {
                let (list, none) = (arguments.as_mut_ptr(), null_mut());
                check(cuLaunchKernel(function, blocks, 1, 1, 1024, 1, 1, 0, stream.0, list, none));
            }
            check(cuStreamSynchronize(stream.0));
        }
        kernels
    }
}
