//! The engine's completion queue.

use std::os::fd::{AsFd, AsRawFd, RawFd};

use kvferry_transfer::{Completion, CompletionQueue, Outcome};
use pyo3::{exceptions::PyBaseException, prelude::*};

use crate::{
    blocking,
    errors::{invalid, raise, wrong_type},
    requests::{Claim, Offer, Transfer},
    streams::StreamState,
};

enum Request<'py> {
    Transfer(Bound<'py, Transfer>),
    Offer(Bound<'py, Offer>),
    Claim(Bound<'py, Claim>),
}

/// A key, a stream's state if more will follow, and the error that has ended a claim.
type News = (u64, Option<StreamState>, Option<Py<PyBaseException>>);

impl<'py> FromPyObject<'_, 'py> for Request<'py> {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let transfer = given.cast::<Transfer>().map(|it| Self::Transfer(it.to_owned()));
        (transfer.or_else(|_| given.cast::<Offer>().map(|it| Self::Offer(it.to_owned()))))
            .or_else(|_| given.cast::<Claim>().map(|it| Self::Claim(it.to_owned())))
            .map_err(|_| wrong_type("only a Transfer, an Offer or a Claim can be watched", &given))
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
            (Request::Claim(it), None) => {
                let claim = it.get().inner.lock();
                let claim = claim
                    .as_ref()
                    .ok_or_else(|| invalid("watch a claim before it is pulled or released"))?;
                self.0.watch_stream(claim, id);
            }
            (_, Some(_)) => {
                return Err(invalid("only a transfer has layers to wait for"));
            }
        }
        Ok(())
    }

    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Vec<News>> {
        let some =
            |time| Some(self.0.wait(time)).filter(|it| !it.as_ref().is_ok_and(Vec::is_empty));
        let ended = blocking::wait(py, timeout, some)?.transpose().map_err(raise)?;
        let news = |Completion { key, outcome, .. }| match outcome {
            Outcome::Stream(state) => (key, Some(state.into()), None),
            Outcome::StreamEnded(Err(error)) => (key, None, Some(raise(error).into_value(py))),
            _ => (key, None, None),
        };
        Ok(ended.into_iter().flatten().map(news).collect())
    }
}
