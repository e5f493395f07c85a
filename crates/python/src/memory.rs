//! Pools, and the raw addresses that Python hands over. All of the package's `unsafe` is here.

use dlpark::{DlpackFlags, ffi::DLDeviceType, python::from_dlpack};
use kvferry_transfer::{self as engine, CudaStream};
use pyo3::{exceptions::PyAttributeError, prelude::*, types::PyDict};

use crate::{
    blocking::interruptible_if_large,
    errors::{invalid, raise},
    pins::{Pin, pin},
    shape::ArrayShape,
};

#[derive(Clone)]
#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Pool {
    pub inner: engine::Pool,
    on_gpu: bool,
    /// Absent for memory that we allocated.
    pub shape: Option<ArrayShape>,
    pub pin: Option<Pin>,
}

impl Pool {
    /// A pool as it is, or any other buffer registered.
    pub fn of(buffer: &Bound<'_, PyAny>) -> PyResult<Self> {
        buffer.cast::<Self>().map_or_else(|_| Self::new(buffer), |pool| Ok(pool.get().clone()))
    }
}

#[pymethods]
impl Pool {
    #[new]
    fn new(buffer: &Bound<'_, PyAny>) -> PyResult<Self> {
        if !buffer.hasattr("__dlpack__")? {
            return Err(invalid(
                "a pool must be a tensor, an array or another object with __dlpack__",
            ));
        }
        let imported = from_dlpack(buffer.as_borrowed(), None, Some(false))?;
        if imported.flags().intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED) {
            return Err(invalid("the buffer is read-only, and a pool must be writable"));
        }
        let tensor = imported.validate().map_err(invalid)?;
        let (shape, pin) = (Some(ArrayShape::of(&tensor)?), pin(buffer)?);
        let (len, device) = (tensor.num_bytes(), tensor.device());
        let start = tensor.data_ptr() as usize + tensor.byte_offset() as usize;
        let owner = imported.into_deleter();
        // SAFETY: DLPack keeps these bytes alive until the deleter runs, the pin keeps them in place,
        // and no Rust reference to them is made.
        let register = move || unsafe {
            match device.device_type {
                DLDeviceType::CUDA => Some(engine::Pool::from_raw_cuda(
                    device.device_id as u16,
                    start as _,
                    len,
                    owner,
                )),
                DLDeviceType::CPU | DLDeviceType::CUDAHOST => {
                    Some(Ok(engine::Pool::from_raw(start as _, len, owner)))
                }
                _ => None,
            }
        };
        let inner = interruptible_if_large(buffer.py(), len, register)?;
        let inner =
            inner.ok_or_else(|| invalid("the buffer is neither in host nor in CUDA memory"))?;
        Ok(Self {
            inner: inner.map_err(raise)?,
            on_gpu: device.device_type == DLDeviceType::CUDA,
            shape,
            pin,
        })
    }

    #[staticmethod]
    fn shared(py: Python<'_>, size: usize) -> PyResult<Self> {
        let inner = interruptible_if_large(py, size, move || engine::Pool::shared(size))?;
        Ok(Self { inner: inner.map_err(raise)?, on_gpu: false, shape: None, pin: None })
    }

    #[getter]
    fn size(&self) -> usize {
        self.inner.size()
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        if self.on_gpu {
            return Err(PyAttributeError::new_err(
                "a pool on a GPU cannot be viewed as a NumPy array",
            ));
        }
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("shape", (self.inner.size(),))?;
        interface.set_item("data", (self.inner.as_ptr() as usize, false))?;
        Ok(interface)
    }
}

/// From a `torch.cuda.Stream`, or anything else that has a `cuda_stream`.
pub(crate) fn cuda_stream(stream: &Bound<'_, PyAny>) -> PyResult<CudaStream> {
    let handle: usize = stream.getattr("cuda_stream")?.extract()?;
    // SAFETY: the object owns its stream, and the callers use the result while they hold the object.
    Ok(unsafe { CudaStream::from_raw(handle as _) })
}
