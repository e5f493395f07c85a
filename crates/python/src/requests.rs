//! Offers, claims and transfers.

use std::{
    ops::Deref,
    time::{Duration, SystemTime},
};

use kvferry_transfer::{self as engine, Pull, Release};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::{
    awaiting,
    blocking::{self, Handle, duration},
    errors::{invalid, raise},
    layout::{CodecChoice, PageLists},
    lists::List,
    memory::cuda_stream,
    pins::PinCheck,
};

pub(crate) fn order(
    pages: &PageLists<'_>,
    codec: Option<CodecChoice<'_>>,
    checksum: bool,
    [timeout, stall_timeout]: [Option<f64>; 2],
    prompt_tokens: Option<u32>,
) -> PyResult<Pull> {
    let codec = codec.map(|codec| codec.resolve()).transpose()?.unwrap_or_default();
    let pull = Pull::new(pages.to_vec()).codec(codec).checksum(checksum);
    let pull = prompt_tokens.into_iter().fold(pull, Pull::prompt_tokens);
    let pull = timeout.map(duration).transpose()?.into_iter().fold(pull, Pull::timeout);
    Ok(stall_timeout.map(duration).transpose()?.into_iter().fold(pull, Pull::stall_timeout))
}

pub(crate) enum AnyOffer {
    Fixed(engine::Offer),
    Growing(engine::Stream),
}

impl Deref for AnyOffer {
    type Target = engine::Offer;

    fn deref(&self) -> &engine::Offer {
        match self {
            Self::Fixed(offer) => offer,
            Self::Growing(stream) => stream,
        }
    }
}

#[pyclass(frozen, subclass, module = "kvferry")]
pub(crate) struct Offer(pub Handle<AnyOffer>);

#[pymethods]
impl Offer {
    #[getter]
    fn ticket(&self) -> PyResult<String> {
        Ok(self.0.get()?.ticket().to_string())
    }

    #[pyo3(signature = (layer, *, stream = None))]
    fn mark_ready(
        &self,
        py: Python<'_>,
        layer: u32,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let offer = self.0.get()?;
        match stream.map(cuda_stream).transpose()? {
            Some(stream) => py.detach(|| offer.mark_ready_after(layer, stream)).map_err(raise)?,
            None => py.detach(|| offer.mark_ready(layer)),
        }
        Ok(())
    }

    fn withdraw(&self, py: Python<'_>) -> PyResult<()> {
        self.0.get().map(|offer| py.detach(|| offer.withdraw()))
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        awaiting::result(this, None)?.call_method0("__await__")
    }

    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<&'static str>> {
        let offer = self.0.get()?;
        Ok(blocking::wait(py, timeout, |time| offer.wait_timeout(time))?.map(|why| match why {
            Release::Delivered => "delivered",
            Release::Expired => "expired",
            Release::PeerLost => "peer_lost",
            Release::Withdrawn => "withdrawn",
            _ => "cancelled",
        }))
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Claim {
    pub inner: Mutex<Option<engine::Claim>>,
    pub pins: PinCheck,
}

#[pymethods]
impl Claim {
    fn release(&self, py: Python<'_>) {
        let claim = self.inner.lock().take();
        py.detach(|| drop(claim));
    }

    fn decline(&self, py: Python<'_>) {
        let claim = self.inner.lock().take();
        py.detach(|| claim.map(engine::Claim::decline));
    }
}

#[pyfunction]
#[pyo3(signature = (claims, pages, *, codec = None, checksum = false, timeout = None, stall_timeout = None, prompt_tokens = None))]
#[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
pub(crate) fn gather(
    py: Python<'_>,
    claims: List<Bound<'_, Claim>>,
    pages: PageLists<'_>,
    codec: Option<CodecChoice<'_>>,
    checksum: bool,
    timeout: Option<f64>,
    stall_timeout: Option<f64>,
    prompt_tokens: Option<u32>,
) -> PyResult<Transfer> {
    let pull = order(&pages, codec, checksum, [timeout, stall_timeout], prompt_tokens)?;
    let List(claims) = claims;
    let pins = claims.first().map(|claim| claim.get().pins.clone()).unwrap_or_default();
    pins.run(py)?;
    let claims =
        claims.iter().map(|claim| claim.get().inner.lock().take()).collect::<Option<Vec<_>>>();
    let claims = claims.ok_or_else(|| invalid("a claim was already pulled or released"))?;
    let transfer = py.detach(|| engine::Claim::gather(claims, pull)).map_err(raise)?;
    Ok(Transfer { inner: transfer.into(), pins })
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Transfer {
    pub inner: Handle<engine::Transfer>,
    pub pins: PinCheck,
}

impl Transfer {
    /// Bytes that landed where a tensor no longer is are no success.
    fn outcome<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
        wait: impl Fn(&engine::Transfer, Duration) -> Option<engine::Result<T>> + Sync,
    ) -> PyResult<Option<T>> {
        let transfer = self.inner.get()?;
        let Some(ended) = blocking::wait(py, timeout, |time| wait(transfer, time))? else {
            return Ok(None);
        };
        self.pins.run(py)?;
        ended.map(Some).map_err(raise)
    }
}

#[pymethods]
impl Transfer {
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Receipt>> {
        let ended = self.outcome(py, timeout, engine::Transfer::wait_timeout)?;
        Ok(ended.map(|receipt| Receipt {
            bytes: receipt.bytes,
            wire_bytes: receipt.wire_bytes,
            queue_s: receipt.queue.as_secs_f64(),
            wire_s: receipt.wire.as_secs_f64(),
            completion_s: receipt.completion.as_secs_f64(),
            streaming_s: receipt.streaming.as_secs_f64(),
            send_started_unix: (receipt.send_started.duration_since(SystemTime::UNIX_EPOCH))
                .map_or(0.0, |since| since.as_secs_f64()),
        }))
    }

    fn wait_for_layer(&self, py: Python<'_>, layer: u32) -> PyResult<()> {
        self.outcome(py, None, |transfer, time| transfer.wait_for_layer_timeout(layer, time))
            .map(drop)
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        awaiting::result(this, None)?.call_method0("__await__")
    }

    fn layer<'py>(this: &Bound<'py, Self>, layer: u32) -> PyResult<Bound<'py, PyAny>> {
        awaiting::result(this, Some(layer))
    }

    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        self.inner.get().map(|transfer| py.detach(|| transfer.cancel()))
    }
}

#[derive(Debug)]
#[pyclass(frozen, get_all, module = "kvferry")]
pub(crate) struct Receipt {
    bytes: u64,
    wire_bytes: u64,
    queue_s: f64,
    wire_s: f64,
    completion_s: f64,
    streaming_s: f64,
    send_started_unix: f64,
}

#[pymethods]
impl Receipt {
    fn __repr__(&self) -> String {
        format!("{self:?}")
    }
}
