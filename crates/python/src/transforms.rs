//! Has the engine's threads call `kvferry.TorchTransforms`.

use std::{io, ops::Range, panic::RefUnwindSafe, sync::Arc};

use kvferry_transfer::transforms::{Block, Cells, ExternalChain, Quantised, Transforms};
use parking_lot::Mutex;
use pyo3::{prelude::*, types::PyByteArray};

pub(crate) struct PythonTransforms {
    object: Py<PyAny>,
    retired: Retired,
}

/// The states of ended chains, which the next call frees. A chain may end under the engine's lock,
/// and freeing a tensor may hand the GIL to a thread that then waits for that lock.
type Retired = Arc<Mutex<Vec<Py<PyAny>>>>;

impl RefUnwindSafe for PythonTransforms {}

impl PythonTransforms {
    pub fn new(object: Py<PyAny>) -> Self {
        Self { object, retired: Retired::default() }
    }
}

struct PythonChain {
    transforms: Arc<PythonTransforms>,
    /// What the last layer left for the next.
    state: Option<Py<PyAny>>,
}

/// Shares the object among chains without touching its reference count, which needs the GIL.
pub(crate) struct Shared(pub Arc<PythonTransforms>);

impl Transforms for Shared {
    fn prepare(&self, layer: u32, heads: Range<u32>) -> io::Result<()> {
        let arguments = (layer, (heads.start, heads.end));
        attach(|py| self.0.object.call_method1(py, "_prepare", arguments).map(drop))
    }

    fn start_chain(&self) -> Box<dyn ExternalChain> {
        Box::new(PythonChain { transforms: self.0.clone(), state: None })
    }
}

impl PythonChain {
    fn call<'py>(
        &mut self,
        py: Python<'py>,
        method: &str,
        (layer, block, cells): (u32, &Block, [Cells; 2]),
        symbols: &Bound<'py, PyByteArray>,
        exact: &[(usize, Vec<f32>)],
    ) -> PyResult<Bound<'py, PyAny>> {
        let retired = std::mem::take(&mut *self.transforms.retired.lock());
        drop(retired);
        let cells = cells.map(|Cells { pool, dtype, offsets, head_stride, channel_stride }| {
            let offsets = PyByteArray::new(py, bytemuck::cast_slice(&offsets));
            (pool, dtype, offsets, head_stride, channel_stride)
        });
        let steps = PyByteArray::new(py, bytemuck::cast_slice(&block.steps()));
        let block = (layer, (block.heads.start, block.heads.end), block.tokens.start, steps, cells);
        let arguments = (self.state.as_ref(), block, symbols, exact);
        let answer = self.transforms.object.bind(py).call_method1(method, arguments)?;
        let (state, result) = answer.extract()?;
        self.state = state;
        Ok(result)
    }
}

impl ExternalChain for PythonChain {
    fn quantise(&mut self, layer: u32, block: &Block, cells: [Cells; 2]) -> io::Result<Quantised> {
        attach(|py| {
            let symbols = PyByteArray::new(py, &[]);
            let exact =
                self.call(py, "_quantise", (layer, block, cells), &symbols, &[])?.extract()?;
            Ok(Quantised { symbols: bytemuck::pod_collect_to_vec(&symbols.to_vec()), exact })
        })
    }

    fn reconstruct(
        &mut self,
        layer: u32,
        block: &Block,
        cells: [Cells; 2],
        Quantised { symbols, exact }: &Quantised,
    ) -> io::Result<()> {
        attach(|py| {
            let symbols = PyByteArray::new(py, bytemuck::cast_slice(symbols));
            self.call(py, "_reconstruct", (layer, block, cells), &symbols, exact).map(drop)
        })
    }
}

impl Drop for PythonChain {
    fn drop(&mut self) {
        self.transforms.retired.lock().extend(self.state.take());
    }
}

fn attach<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> io::Result<T> {
    let answer = Python::try_attach(|py| call(py).map_err(|error| error.to_string()));
    answer.unwrap_or_else(|| Err("Python is shutting down".into())).map_err(io::Error::other)
}
