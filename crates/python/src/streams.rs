//! Offers that grow.

use kvferry_transfer as engine;
use pyo3::prelude::*;

use crate::{
    blocking,
    errors::raise,
    layout::PageLists,
    memory::cuda_stream,
    pins::PinCheck,
    requests::{AnyOffer, Offer},
};

#[pyclass(frozen, extends = Offer, module = "kvferry")]
pub(crate) struct Stream {
    pub pins: PinCheck,
}

fn inner<'a>(this: &'a Bound<'_, Stream>) -> PyResult<&'a engine::Stream> {
    match this.as_super().get().0.get()? {
        AnyOffer::Growing(stream) => Ok(stream),
        AnyOffer::Fixed(_) => unreachable!("only `open_stream` makes a `Stream`"),
    }
}

#[pymethods]
impl Stream {
    fn add(this: &Bound<'_, Self>, pages: PageLists<'_>) -> PyResult<()> {
        let (inner, pages) = (inner(this)?, pages.to_vec());
        this.get().pins.run(this.py())?;
        this.py().detach(|| inner.add(pages)).map_err(raise)
    }

    #[pyo3(signature = (*, stream = None))]
    fn finish(this: &Bound<'_, Self>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let inner = inner(this)?;
        match stream.map(cuda_stream).transpose()? {
            Some(stream) => this.py().detach(|| inner.finish_after(stream)).map_err(raise)?,
            None => this.py().detach(|| inner.finish()),
        }
        Ok(())
    }

    fn abort(this: &Bound<'_, Self>) -> PyResult<()> {
        inner(this).map(|inner| this.py().detach(|| inner.abort()))
    }

    fn restart(this: &Bound<'_, Self>) -> PyResult<()> {
        blocking::check_may_wait()?;
        inner(this).map(|inner| this.py().detach(|| inner.restart()))
    }
}

#[derive(Debug, PartialEq)]
#[pyclass(frozen, eq, get_all, module = "kvferry")]
pub(crate) struct StreamState {
    tokens: u32,
    ready_layers: u32,
    ready_tokens: u32,
    finished: bool,
}

impl From<engine::StreamState> for StreamState {
    fn from(state: engine::StreamState) -> Self {
        let engine::StreamState { tokens, ready_layers, ready_tokens, finished, .. } = state;
        Self { tokens, ready_layers, ready_tokens, finished }
    }
}

#[pymethods]
impl StreamState {
    fn __repr__(&self) -> String {
        format!("{self:?}")
    }
}
