//! Offers, claims and transfers.

use std::time::SystemTime;

use kvferry_transfer::{self as engine, Pull, Release};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::{
    blocking::{self, Detached, duration},
    errors::{invalid, raise},
    layout::{CodecChoice, PageLists},
    memory::cuda_stream,
};

pub(crate) fn order(
    pages: &PageLists<'_>,
    codec: Option<CodecChoice<'_>>,
    checksum: bool,
    timeout: Option<f64>,
) -> PyResult<Pull> {
    let codec = codec.map(|codec| codec.resolve()).transpose()?.unwrap_or_default();
    let pull = Pull::new(pages.to_vec()).codec(codec).checksum(checksum);
    Ok(match timeout {
        Some(seconds) => pull.timeout(duration(seconds)?),
        None => pull,
    })
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Offer(pub Detached<engine::Offer>);

#[pymethods]
impl Offer {
    #[getter]
    fn ticket(&self) -> String {
        self.0.ticket().to_string()
    }

    #[pyo3(signature = (layer, *, stream = None))]
    fn mark_ready(
        &self,
        py: Python<'_>,
        layer: u32,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        match stream.map(cuda_stream).transpose()? {
            Some(stream) => py.detach(|| self.0.mark_ready_after(layer, stream)).map_err(raise)?,
            None => py.detach(|| self.0.mark_ready(layer)),
        }
        Ok(())
    }

    fn withdraw(&self, py: Python<'_>) {
        py.detach(|| self.0.withdraw());
    }

    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<&'static str>> {
        Ok(blocking::wait(py, timeout, |time| self.0.wait_timeout(time))?.map(|why| match why {
            Release::Delivered => "delivered",
            Release::Expired => "expired",
            Release::PeerLost => "peer_lost",
            Release::Withdrawn => "withdrawn",
            _ => "cancelled",
        }))
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Claim(Mutex<Option<engine::Claim>>);

impl From<engine::Claim> for Claim {
    fn from(claim: engine::Claim) -> Self {
        Self(Mutex::new(Some(claim)))
    }
}

#[pymethods]
impl Claim {
    fn release(&self, py: Python<'_>) {
        let claim = self.0.lock().take();
        py.detach(|| drop(claim));
    }
}

#[pyfunction]
#[pyo3(signature = (claims, pages, *, codec = None, checksum = false, timeout = None))]
pub(crate) fn gather(
    py: Python<'_>,
    claims: Vec<Bound<'_, Claim>>,
    pages: PageLists<'_>,
    codec: Option<CodecChoice<'_>>,
    checksum: bool,
    timeout: Option<f64>,
) -> PyResult<Transfer> {
    let pull = order(&pages, codec, checksum, timeout)?;
    let claims = claims.iter().map(|claim| claim.get().0.lock().take()).collect::<Option<Vec<_>>>();
    let claims = claims.ok_or_else(|| invalid("a claim was already pulled or released"))?;
    py.detach(|| engine::Claim::gather(claims, pull)).map(Transfer::from).map_err(raise)
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Transfer(Detached<engine::Transfer>);

impl From<engine::Transfer> for Transfer {
    fn from(transfer: engine::Transfer) -> Self {
        Self(transfer.into())
    }
}

#[pymethods]
impl Transfer {
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Receipt>> {
        let ended = blocking::wait(py, timeout, |time| self.0.wait_timeout(time))?;
        Ok(ended.transpose().map_err(raise)?.map(|receipt| Receipt {
            bytes: receipt.bytes,
            wire_bytes: receipt.wire_bytes,
            queue_s: receipt.queue.as_secs_f64(),
            wire_s: receipt.wire.as_secs_f64(),
            completion_s: receipt.completion.as_secs_f64(),
            send_started_unix: (receipt.send_started.duration_since(SystemTime::UNIX_EPOCH))
                .map_or(0.0, |since| since.as_secs_f64()),
        }))
    }

    fn wait_for_layer(&self, py: Python<'_>, layer: u32) -> PyResult<()> {
        py.detach(|| self.0.wait_for_layer(layer)).map_err(raise)
    }

    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.0.cancel());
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
    send_started_unix: f64,
}

#[pymethods]
impl Receipt {
    fn __repr__(&self) -> String {
        format!("{self:?}")
    }
}
