//! Learning that a stream's work has ended, without holding up the work after it.

use std::{ffi::c_void, io, ptr::null_mut, sync::Arc};

use cudarc::driver::sys::{self as driver, CUevent_flags, CUresult, CUstreamCaptureStatus};

use super::{Device, check};

/// A CUDA stream whose work an offer can wait for.
#[derive(Debug, Clone, Copy)]
pub struct CudaStream(usize);

impl CudaStream {
    /// The legacy default stream.
    pub const DEFAULT: Self = Self(0);

    /// Wraps a `CUstream` or a `cudaStream_t`.
    ///
    /// # Safety
    /// Whenever the result is used, the stream must be alive, in the primary context of the GPU
    /// that holds the engine's pools.
    pub unsafe fn from_raw(stream: *mut c_void) -> Self {
        Self(stream as usize)
    }
}

/// The end of the work that a stream held when this was recorded.
#[derive(Debug)]
pub(crate) struct Event {
    device: Arc<Device>,
    handle: usize,
    /// Names the stream, whose events happen in the order of recording.
    pub stream: usize,
}

impl Event {
    pub fn record(device: &Arc<Device>, CudaStream(stream): CudaStream) -> io::Result<Self> {
        let (_entered, mut handle) = (device.enter()?, null_mut());
        let mut capture = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream's maker vouched for it, and each call writes its result.
        unsafe {
            check("follow the stream", driver::cuStreamIsCapturing(stream as _, &mut capture))?;
            if capture != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
                return Err(io::Error::other("it is capturing a graph; call this after a replay"));
            }
            let untimed = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
            check("make an event", driver::cuEventCreate(&mut handle, untimed))?;
            let event = Self { device: device.clone(), handle: handle as usize, stream };
            check("follow the stream", driver::cuEventRecord(handle, stream as _)).map(|()| event)
        }
    }

    pub fn has_happened(&self) -> io::Result<bool> {
        let _entered = self.device.enter()?;
        // SAFETY: the event is alive.
        match unsafe { driver::cuEventQuery(self.handle as _) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("follow the stream", result).map(|()| true),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _entered = self.device.enter();
        // SAFETY: the driver allows this whether or not the event has happened.
        unsafe { driver::cuEventDestroy_v2(self.handle as _) };
    }
}
