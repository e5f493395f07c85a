//! The engine's completion queue.

use std::os::fd::{AsFd, AsRawFd, RawFd};

use kvferry_transfer::CompletionQueue;
use pyo3::prelude::*;

use crate::{
    blocking,
    errors::{invalid, raise, wrong_type},
    requests::{Offer, Transfer},
};

enum Request<'py> {
    Transfer(Bound<'py, Transfer>),
    Offer(Bound<'py, Offer>),
}

impl<'py> FromPyObject<'_, 'py> for Request<'py> {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let transfer = given.cast::<Transfer>().map(|it| Self::Transfer(it.to_owned()));
        (transfer.or_else(|_| given.cast::<Offer>().map(|it| Self::Offer(it.to_owned()))))
            .map_err(|_| wrong_type("only a Transfer or an Offer can be watched", &given))
    }
}

#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct RawQueue(CompletionQueue);

#[pymethods]
impl RawQueue {
    #[new]
    fn new() -> PyResult<Self> {
        CompletionQueue::new().map(Self).map_err(raise)
    }

    fn fileno(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }

    fn watch(&self, request: Request<'_>, id: u64, layer: Option<u32>) -> PyResult<()> {
        match (request, layer) {
            (Request::Transfer(it), None) => self.0.watch_transfer(it.get().inner.get()?, id),
            (Request::Transfer(it), Some(layer)) => {
                self.0.watch_layer(it.get().inner.get()?, layer, id)
            }
            (Request::Offer(it), None) => self.0.watch_offer(it.get().0.get()?, id),
            (Request::Offer(_), Some(_)) => {
                return Err(invalid("only a transfer has layers to wait for"));
            }
        }
        Ok(())
    }

    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<u64>> {
        let some =
            |time| Some(self.0.wait(time)).filter(|it| !it.as_ref().is_ok_and(Vec::is_empty));
        let ended = blocking::wait(py, timeout, some)?.transpose().map_err(raise)?;
        Ok(ended.into_iter().flatten().map(|completion| completion.key).collect())
    }
}
