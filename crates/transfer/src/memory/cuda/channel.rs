//! A stream of high priority, on which each launch works through a whole list.
//!
//! Everything here is called with the device entered.

use std::{
    ffi::{CStr, c_void},
    io,
    ptr::null_mut,
    sync::Arc,
};

use cudarc::driver::sys as driver;

use super::{check, kernels::Kernels, pinned::Pinned};

/// `TEAM_THREADS` in `kernel.h`.
const BLOCK_THREADS: u32 = 128;
/// Longer copies are split, so that each group of threads has a like share.
const MOST_BYTES_PER_COPY: usize = 16 << 10;
/// The list is used again only after a wait.
const LIST_COPIES: usize = 32 << 10;
/// The stream does not wait for the default one, on which the model may be running.
const NON_BLOCKING: u32 = 1;

/// How the kernel is launched.
#[derive(Clone, Copy)]
struct Grid {
    threads_per_copy: u32,
    most_blocks: u32,
    /// The first launch has this many copies, and each later one twice as many as the last.
    first_copies: usize,
}

/// The GPU copies faster than the host writes the list, so it starts on the first part early.
const WITHIN_GPU: Grid = Grid { threads_per_copy: 32, most_blocks: u32::MAX, first_copies: 1024 };
/// A few blocks fill the bus, and leave the other multiprocessors to the model.
const OVER_BUS: Grid = Grid { threads_per_copy: 128, most_blocks: 32, first_copies: LIST_COPIES };

/// `Copy` in `copy.cu`.
#[repr(C)]
struct ListedCopy {
    from: u64,
    to: u64,
}

impl ListedCopy {
    fn new(from: usize, to: usize, bytes: u16) -> Self {
        let [high, low] = bytes.to_be_bytes().map(|byte| u64::from(byte) << 56);
        Self { from: from as u64 | high, to: to as u64 | low }
    }
}

#[derive(Debug)]
pub(super) struct Channel {
    kernels: Arc<Kernels>,
    stream: usize,
    list: Pinned,
    /// The copies in the list that a kernel has been given, and may still be reading.
    launched: usize,
    is_busy: bool,
}

impl Channel {
    pub fn new(kernels: Arc<Kernels>) -> io::Result<Self> {
        let list = Pinned::new(LIST_COPIES * size_of::<ListedCopy>())?;
        let (mut stream, mut lowest, mut highest) = (null_mut(), 0, 0);
        // SAFETY: each call writes its results.
        unsafe {
            check("make a stream", driver::cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            let made = driver::cuStreamCreateWithPriority(&mut stream, NON_BLOCKING, highest);
            check("make a stream", made)?;
        }
        let mut channel =
            Self { kernels, stream: stream as usize, list, launched: 0, is_busy: false };
        // A stream's first launch is slow.
        channel.launch(0, OVER_BUS)?;
        channel.wait().map(|()| channel)
    }

    /// # Safety
    /// The range must stay valid until the next wait.
    pub unsafe fn start_clearing(&mut self, address: u64, len: usize) -> io::Result<()> {
        self.is_busy = true;
        // SAFETY: the caller's promise.
        check("clear memory", unsafe { driver::cuMemsetD8Async(address, 0, len, self.stream as _) })
    }

    /// One copy by the driver, which unlike the kernel can reach memory that is not pinned.
    ///
    /// # Safety
    /// Both ranges must stay valid until the next wait.
    pub unsafe fn start_copy(
        &mut self,
        from: *const u8,
        to: *mut u8,
        len: usize,
    ) -> io::Result<()> {
        self.is_busy = true;
        // SAFETY: the caller's promise.
        check("copy", unsafe { driver::cuMemcpyAsync(to as _, from as _, len, self.stream as _) })
    }

    /// # Safety
    /// Each `(from, to, len)` must be GPU memory that stays valid until the next wait.
    pub unsafe fn start_within_gpu(
        &mut self,
        copies: impl Iterator<Item = (*const u8, *mut u8, usize)>,
    ) -> io::Result<()> {
        self.start(copies, WITHIN_GPU)
    }

    /// # Safety
    /// As for [`Channel::start_within_gpu`], but one end of each copy is pinned memory.
    pub unsafe fn start_over_bus(
        &mut self,
        copies: impl Iterator<Item = (*const u8, *mut u8, usize)>,
    ) -> io::Result<()> {
        self.start(copies, OVER_BUS)
    }

    fn start(
        &mut self,
        copies: impl Iterator<Item = (*const u8, *mut u8, usize)>,
        grid: Grid,
    ) -> io::Result<()> {
        let (mut end, mut batch) = (self.launched, grid.first_copies);
        for (from, to, len) in copies {
            let mut done = 0;
            while done < len {
                if end == LIST_COPIES {
                    self.launch(end, grid)?;
                    self.wait()?;
                    end = 0;
                } else if end - self.launched == batch {
                    self.launch(end, grid)?;
                    batch *= 2;
                }
                let bytes = MOST_BYTES_PER_COPY.min(len - done);
                let copy = ListedCopy::new(from as usize + done, to as usize + done, bytes as u16);
                // SAFETY: the entry lies in the list, beyond those that a kernel may be reading.
                unsafe { (self.list.address as *mut ListedCopy).add(end).write(copy) };
                (end, done) = (end + 1, done + bytes);
            }
        }
        if end > self.launched { self.launch(end, grid) } else { Ok(()) }
    }

    /// Starts the listed copies up to `end`.
    fn launch(&mut self, end: usize, grid: Grid) -> io::Result<()> {
        let first = std::mem::replace(&mut self.launched, end);
        let mut list = (self.list.address + first * size_of::<ListedCopy>()) as u64;
        let (mut count, mut width) = ((end - first) as u32, grid.threads_per_copy);
        let blocks = (count * width).div_ceil(BLOCK_THREADS).clamp(1, grid.most_blocks);
        let mut arguments: [*mut c_void; 3] =
            [(&raw mut list).cast(), (&raw mut count).cast(), (&raw mut width).cast()];
        // SAFETY: the arguments are the kernel's, and whoever listed the copies vouched for them.
        unsafe { self.start_kernel(c"copy", blocks, &mut arguments) }
    }

    /// # Safety
    /// The arguments must be the kernel's, and all that it reaches must stay valid until the next wait.
    pub unsafe fn start_kernel(
        &mut self,
        kernel: &CStr,
        blocks: u32,
        arguments: &mut [*mut c_void],
    ) -> io::Result<()> {
        self.is_busy = true;
        let (function, stream, arguments) =
            (self.kernels.function(kernel), self.stream as _, arguments.as_mut_ptr());
        // SAFETY: the caller's promise.
        check("start a kernel", unsafe {
            driver::cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                BLOCK_THREADS,
                1,
                1,
                0,
                stream,
                arguments,
                null_mut(),
            )
        })
    }

    /// Like [`Channel::wait`], for work that takes long: that spins, and this sleeps.
    pub fn wait_asleep(&mut self) -> io::Result<()> {
        use driver::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
        let (mut event, flags) =
            (null_mut(), CU_EVENT_BLOCKING_SYNC as u32 | CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the stream is alive, and so is the event between these calls. If one of them fails,
        // the wait below still waits.
        unsafe {
            if check("make an event", driver::cuEventCreate(&mut event, flags)).is_ok() {
                driver::cuEventRecord(event, self.stream as _);
                driver::cuEventSynchronize(event);
                driver::cuEventDestroy_v2(event);
            }
        }
        self.wait()
    }

    /// Nothing is under way afterwards. After an error the context runs nothing ever again.
    pub fn wait(&mut self) -> io::Result<()> {
        self.launched = 0;
        if !std::mem::take(&mut self.is_busy) {
            return Ok(());
        }
        // SAFETY: the stream is alive.
        check("finish a copy", unsafe { driver::cuStreamSynchronize(self.stream as _) })
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let _ = self.wait();
        // SAFETY: the stream is idle.
        unsafe { driver::cuStreamDestroy_v2(self.stream as _) };
    }
}
