//! Pools, and the raw addresses that Python hands over. All of the package's `unsafe` is here.

use dlpark::{DlpackFlags, TensorRef, ffi::DLDeviceType, python::from_dlpack};
use kvferry_transfer::{self as engine, CudaStream};
use pyo3::{exceptions::PyAttributeError, prelude::*, types::PyDict};

use crate::errors::{invalid, raise};

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Pool {
    inner: engine::Pool,
    on_gpu: bool,
}

impl Pool {
    /// A pool as it is, or any other buffer registered.
    pub fn of(buffer: &Bound<'_, PyAny>) -> PyResult<engine::Pool> {
        match buffer.cast::<Self>() {
            Ok(pool) => Ok(pool.get().inner.clone()),
            Err(_) => Self::new(buffer).map(|pool| pool.inner),
        }
    }
}

#[pymethods]
impl Pool {
    #[new]
    fn new(buffer: &Bound<'_, PyAny>) -> PyResult<Self> {
        if !buffer.hasattr("__dlpack__")? {
            return Err(invalid("a pool is a tensor, an array or another object with __dlpack__"));
        }
        let imported = from_dlpack(buffer.as_borrowed(), None, Some(false))?;
        if imported.flags().intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED) {
            return Err(invalid("the buffer is read-only, and a pool must be writable"));
        }
        let tensor = imported.validate().map_err(invalid)?;
        let (len, device) = (dense_bytes(&tensor)?, tensor.device());
        let start =
            tensor.data_ptr().cast::<u8>().cast_mut().wrapping_add(tensor.byte_offset() as usize);
        let owner = imported.into_deleter();
        // SAFETY: DLPack keeps these bytes alive and in place until the deleter runs, and no Rust
        // reference to them is made.
        let inner = unsafe {
            match device.device_type {
                DLDeviceType::CPU | DLDeviceType::CUDAHOST => {
                    engine::Pool::from_raw(start, len, owner)
                }
                DLDeviceType::CUDA => {
                    engine::Pool::from_raw_cuda(device.device_id as u16, start, len, owner)
                        .map_err(raise)?
                }
                _ => return Err(invalid("the buffer is neither in host nor in CUDA memory")),
            }
        };
        Ok(Self { inner, on_gpu: device.device_type == DLDeviceType::CUDA })
    }

    #[staticmethod]
    fn shared(py: Python<'_>, size: usize) -> PyResult<Self> {
        Ok(Self { inner: py.detach(|| engine::Pool::shared(size)).map_err(raise)?, on_gpu: false })
    }

    #[getter]
    fn size(&self) -> usize {
        self.inner.size()
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        if self.on_gpu {
            return Err(PyAttributeError::new_err("a pool on a GPU is no NumPy array"));
        }
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("shape", (self.inner.size(),))?;
        interface.set_item("data", (self.inner.as_ptr() as usize, false))?;
        Ok(interface)
    }
}

/// The tensor's size, if its elements fill one stretch of memory, in any order of its axes.
fn dense_bytes(tensor: &TensorRef<'_>) -> PyResult<usize> {
    let strides = tensor.strides_or_compact().map_err(invalid)?;
    let mut axes: Vec<_> = strides.iter().zip(tensor.shape()).filter(|axis| *axis.1 > 1).collect();
    axes.sort_unstable();
    let dense = axes
        .into_iter()
        .try_fold(1, |run, (&stride, &length)| (stride == run).then(|| run * length));
    match tensor.num_bytes() {
        0 => Err(invalid("the buffer is empty")),
        _ if dense.is_none() => Err(invalid(
            "the buffer is a view with gaps; register the whole tensor, and give the view's strides \
             in its regions",
        )),
        bytes => Ok(bytes),
    }
}

/// From a `torch.cuda.Stream`, or anything else that has a `cuda_stream`.
pub(crate) fn cuda_stream(stream: &Bound<'_, PyAny>) -> PyResult<CudaStream> {
    let handle: usize = stream.getattr("cuda_stream")?.extract()?;
    // SAFETY: the object owns its stream, and the callers use the result while they hold the object.
    Ok(unsafe { CudaStream::from_raw(handle as _) })
}
