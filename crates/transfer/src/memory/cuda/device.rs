//! One GPU: its context, its allocations, and the resources that copies borrow.

use std::{
    cell::Cell,
    collections::HashMap,
    io,
    ptr::null_mut,
    sync::{Arc, Weak},
};

use cudarc::driver::sys::{self as driver, CUresult, CUstreamCaptureMode};

use super::{
    STAGING_BYTES, channel::Channel, check, kernels::Kernels, pinned::Pinned, start,
    workspace::Workspace,
};
use crate::{os::fork::PerProcess, sync::Mutex};

/// A cache may have a pool for each layer, and they all share one [`Device`].
static OPEN: PerProcess<Mutex<HashMap<i32, Weak<Device>>>> = PerProcess::new();

thread_local! {
    /// The context that this thread has entered, if any.
    static ENTERED: Cell<usize> = const { Cell::new(0) };
}

/// A GPU's primary context, which tensor libraries use too.
#[derive(Debug)]
pub(crate) struct Device {
    pub id: driver::CUdevice,
    context: usize,
    /// Freeing any of these waits for the whole GPU, so they stay until the device is dropped.
    pub(super) spares: Mutex<IdleResources>,
}

#[derive(Debug, Default)]
pub(super) struct IdleResources {
    pub channels: Vec<Channel>,
    pub buffers: Vec<Pinned>,
    pub workspaces: Vec<Workspace>,
    kernels: Option<Arc<Kernels>>,
}

/// While this lives, the thread's CUDA calls go to one device.
#[must_use]
pub(crate) struct Entered<'a> {
    /// The context and capture mode to go back to, unless the thread was inside already.
    outer: Option<(usize, CUstreamCaptureMode)>,
    _on_one_thread: std::marker::PhantomData<(&'a Device, *const ())>,
}

/// Device memory that is given back when this is dropped.
#[derive(Debug)]
pub(in crate::memory) struct Allocation {
    pub address: usize,
    pub(super) base: u64,
    pub(super) device: Arc<Device>,
    pub(super) give_back: unsafe fn(u64) -> CUresult,
}

impl Device {
    pub(in crate::memory) fn open(ordinal: i32) -> io::Result<Arc<Self>> {
        start()?;
        let mut open = OPEN.get().lock();
        if let Some(device) = open.get(&ordinal).and_then(Weak::upgrade) {
            return Ok(device);
        }
        let (mut id, mut context) = (0, null_mut());
        // SAFETY: each writes its handle. The context is released on drop.
        unsafe {
            check("find that GPU", driver::cuDeviceGet(&mut id, ordinal))?;
            check("open the GPU", driver::cuDevicePrimaryCtxRetain(&mut context, id))?;
        }
        let device = Arc::new(Self { id, context: context as usize, spares: Mutex::default() });
        open.insert(ordinal, Arc::downgrade(&device));
        Ok(device)
    }

    /// Makes the context current, which costs nothing where it is entered already.
    pub fn enter(&self) -> io::Result<Entered<'_>> {
        let mut outer = None;
        if ENTERED.get() != self.context {
            // In any other mode our calls would break a graph that another thread is capturing.
            let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: the context is retained, and both calls change only this thread's state.
            unsafe {
                check("use the GPU", driver::cuCtxPushCurrent_v2(self.context as _))?;
                driver::cuThreadExchangeStreamCaptureMode(&mut mode);
            }
            outer = Some((ENTERED.replace(self.context), mode));
        }
        Ok(Entered { outer, _on_one_thread: std::marker::PhantomData })
    }

    /// Zeroed memory.
    pub(in crate::memory) fn allocate(self: &Arc<Self>, bytes: usize) -> io::Result<Allocation> {
        let (_entered, mut base) = (self.enter()?, 0);
        // SAFETY: it writes the address.
        check("allocate", unsafe { driver::cuMemAlloc_v2(&mut base, bytes) })?;
        let give_back = driver::cuMemFree_v2;
        let allocation =
            Allocation { address: base as usize, base, device: self.clone(), give_back };
        // SAFETY: the allocation outlives the call, which waits.
        self.with_channel(|channel| unsafe { channel.start_clearing(base, bytes) })?;
        Ok(allocation)
    }

    /// Loads the kernels, runs one, and makes what this many threads will borrow. Each of those
    /// steps takes milliseconds, and the first two may wait for all that runs on the GPU.
    pub fn warm(&self, threads: usize) -> io::Result<()> {
        let _entered = self.enter()?;
        // One buffer is on the wire while the other is copied.
        let borrow = |_| {
            Ok((
                self.borrow_channel()?,
                self.borrow_buffer(STAGING_BYTES)?,
                self.borrow_workspace(0, 0)?,
            ))
        };
        let borrowed: Vec<_> = (0..2 * threads).map(borrow).collect::<io::Result<_>>()?;
        let mut spares = self.spares.lock();
        for (channel, buffer, workspace) in borrowed {
            spares.channels.push(channel);
            spares.buffers.push(buffer);
            spares.workspaces.push(workspace);
        }
        Ok(())
    }

    /// Call while entered, like [`Device::borrow_buffer`].
    pub(super) fn borrow_channel(&self) -> io::Result<Channel> {
        let mut spares = self.spares.lock();
        if let Some(channel) = spares.channels.pop() {
            return Ok(channel);
        }
        let kernels = spares.kernels.clone().map_or_else(|| Kernels::load().map(Arc::new), Ok)?;
        spares.kernels = Some(kernels.clone());
        drop(spares);
        Channel::new(kernels)
    }

    pub(super) fn borrow_buffer(&self, bytes: usize) -> io::Result<Pinned> {
        // Few sizes, so that spare ones fit again.
        let len = bytes.max(STAGING_BYTES).next_power_of_two();
        let spare = self.spares.lock().buffers.extract_if(.., |it| it.len == len).next();
        spare.map_or_else(|| Pinned::new(len), Ok)
    }

    pub(super) fn borrow_workspace(&self, tables: usize, staged: usize) -> io::Result<Workspace> {
        let scale = Workspace::scale_for(tables, staged);
        let spare = self.spares.lock().workspaces.extract_if(.., |it| it.scale == scale).next();
        spare.map_or_else(|| Workspace::new(scale), Ok)
    }

    /// Waits for all that `start` queues, whether or not it fails.
    pub(super) fn with_channel(
        &self,
        start: impl FnOnce(&mut Channel) -> io::Result<()>,
    ) -> io::Result<()> {
        let _entered = self.enter()?;
        let mut channel = self.borrow_channel()?;
        let (started, ended) = (start(&mut channel), channel.wait());
        self.spares.lock().channels.push(channel);
        started.and(ended)
    }

    /// Copies between this GPU and any host memory.
    ///
    /// # Safety
    /// Both ranges must be valid until this returns.
    pub(in crate::memory) unsafe fn copy(
        &self,
        from: *const u8,
        to: *mut u8,
        len: usize,
    ) -> io::Result<()> {
        // SAFETY: the caller's promise, and the call waits.
        self.with_channel(|channel| unsafe { channel.start_copy(from, to, len) })
    }

    /// Makes each copy of `(from, to, len)` with the kernel.
    ///
    /// # Safety
    /// Each range must be GPU memory that this context can reach, until this returns.
    pub(in crate::memory) unsafe fn copy_within(
        &self,
        copies: impl Iterator<Item = (*const u8, *mut u8, usize)>,
    ) -> io::Result<()> {
        // SAFETY: the caller's promise, and the call waits.
        self.with_channel(|channel| unsafe { channel.start_within_gpu(copies) })
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        let Some((context, mut mode)) = self.outer else { return };
        ENTERED.set(context);
        // SAFETY: this undoes what `enter` did, on the same thread.
        unsafe {
            driver::cuThreadExchangeStreamCaptureMode(&mut mode);
            driver::cuCtxPopCurrent_v2(&mut null_mut());
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let entered = self.enter();
        *self.spares.lock() = IdleResources::default();
        drop(entered);
        // SAFETY: it was retained once, and all that used it held `self`.
        unsafe { driver::cuDevicePrimaryCtxRelease_v2(self.id) };
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _entered = self.device.enter();
        // SAFETY: whoever holds an address in it also holds `self`.
        unsafe { (self.give_back)(self.base) };
    }
}
