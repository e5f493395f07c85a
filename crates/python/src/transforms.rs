//! Has the engine's threads call `kvferry.TorchTransforms`.

use std::{io, ops::Range, panic::RefUnwindSafe, sync::Arc};

use bytemuck::{cast_slice, pod_collect_to_vec};
use kvferry_transfer::transforms::{Block, Cells, ExternalChain, Quantised, Transforms};
use parking_lot::{Mutex, RwLock};
use pyo3::{
    prelude::*,
    types::{PyByteArray, PyCFunction},
};

use crate::blocking::while_engine_waits;

pub(crate) struct PythonTransforms {
    object: Py<PyAny>,
    retired: Retired,
    /// Each call holds it for reading. True once Python has begun to exit.
    exiting: Arc<RwLock<bool>>,
}

/// The states of ended chains, which the next call frees. A chain may end under the engine's lock,
/// and freeing a tensor may hand the GIL to a thread that then waits for that lock.
type Retired = Arc<Mutex<Vec<Py<PyAny>>>>;

impl RefUnwindSafe for PythonTransforms {}

impl PythonTransforms {
    /// A thread that wants the GIL during finalisation never returns, and the engine would wait for
    /// it. So the calls end before that, at exit.
    pub fn new(object: Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, exiting, process) =
            (object.py(), Arc::<RwLock<bool>>::default(), std::process::id());
        let flag = exiting.clone();
        let at_exit = PyCFunction::new_closure(py, None, None, move |arguments, _| {
            if process == std::process::id() {
                arguments.py().detach(|| *flag.write() = true);
            }
        })?;
        py.import("atexit")?.call_method1("register", (at_exit,))?;
        Ok(Self { object: object.unbind(), retired: Retired::default(), exiting })
    }

    fn attach<T>(&self, call: impl FnOnce(Python<'_>) -> PyResult<T>) -> io::Result<T> {
        let exiting = self.exiting.read();
        let run = || Python::try_attach(|py| call(py).map_err(|error| error.to_string()));
        let answer = (!*exiting).then(|| while_engine_waits(run)).flatten();
        answer.unwrap_or_else(|| Err("Python is shutting down".into())).map_err(io::Error::other)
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
        self.0.attach(|py| self.0.object.call_method1(py, "_prepare", arguments).map(drop))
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
        [symbols, references]: &[Bound<'py, PyByteArray>; 2],
        exact: &[(usize, Vec<f32>)],
    ) -> PyResult<Bound<'py, PyAny>> {
        let retired = std::mem::take(&mut *self.transforms.retired.lock());
        drop(retired);
        let cells = cells.map(|Cells { pool, content, offsets, head_stride, channel_stride }| {
            let offsets = PyByteArray::new(py, cast_slice(&offsets));
            (pool, content.element().0, offsets, head_stride, channel_stride)
        });
        let steps = PyByteArray::new(py, cast_slice(&block.steps()));
        let block = (layer, (block.heads.start, block.heads.end), block.tokens.start, steps, cells);
        let arguments = (self.state.as_ref(), block, (symbols, references), exact);
        let answer = self.transforms.object.bind(py).call_method1(method, arguments)?;
        let (state, result) = answer.extract()?;
        self.state = state;
        Ok(result)
    }
}

impl ExternalChain for PythonChain {
    fn quantise(&mut self, layer: u32, block: &Block, cells: [Cells; 2]) -> io::Result<Quantised> {
        self.transforms.clone().attach(|py| {
            let coded = [(); 2].map(|()| PyByteArray::new(py, &[]));
            let exact =
                self.call(py, "_quantise", (layer, block, cells), &coded, &[])?.extract()?;
            let [symbols, references] = coded.map(|it| it.to_vec());
            Ok(Quantised {
                symbols: pod_collect_to_vec(&symbols),
                references: pod_collect_to_vec(&references),
                exact,
            })
        })
    }

    fn reconstruct(
        &mut self,
        layer: u32,
        block: &Block,
        cells: [Cells; 2],
        Quantised { symbols, references, exact }: &Quantised,
    ) -> io::Result<()> {
        self.transforms.clone().attach(|py| {
            let coded =
                [cast_slice(symbols), cast_slice(references)].map(|it| PyByteArray::new(py, it));
            self.call(py, "_reconstruct", (layer, block, cells), &coded, exact).map(drop)
        })
    }
}

impl Drop for PythonChain {
    fn drop(&mut self) {
        self.transforms.retired.lock().extend(self.state.take());
    }
}
