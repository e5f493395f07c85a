//! The engine and its links.

use std::sync::Arc;

use kvferry_transfer::{
    self as engine, ClaimOptions, Config, Error, OfferOptions, Ticket, Tls, Ucx,
};
use parking_lot::Mutex;
use pyo3::{prelude::*, types::PyTuple};

use crate::{
    blocking::{self, Detached, duration},
    errors::{invalid, raise},
    layout::{CodecChoice, Layout, PageLists},
    memory::{Pool, cuda_stream},
    requests::{Claim, Offer, Transfer, order},
};

#[derive(FromPyObject)]
enum Secret {
    #[pyo3(annotation = "str")]
    Text(String),
    #[pyo3(annotation = "bytes")]
    Bytes(Vec<u8>),
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Engine(Mutex<Option<Arc<Detached<engine::Engine>>>>);

impl Engine {
    fn open(&self) -> PyResult<Arc<Detached<engine::Engine>>> {
        let engine = self.0.lock().clone();
        engine.ok_or_else(|| raise(Error::ShutDown))
    }
}

#[pymethods]
impl Engine {
    #[new]
    #[pyo3(signature = (
        layout, pools, *, listen = None, secret = None, allow_unauthenticated = false, tls = None,
        same_host = true, ucx = "auto", threads = None, connections = None, lease = None,
        connect_timeout = None
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn new(
        py: Python<'_>,
        layout: &Layout,
        pools: Vec<Bound<'_, PyAny>>,
        listen: Option<String>,
        secret: Option<Secret>,
        allow_unauthenticated: bool,
        tls: Option<[Vec<u8>; 3]>,
        same_host: bool,
        ucx: &str,
        threads: Option<usize>,
        connections: Option<usize>,
        lease: Option<f64>,
        connect_timeout: Option<f64>,
    ) -> PyResult<Self> {
        let mut config = Config::default();
        config.listen = listen.unwrap_or(config.listen);
        config.secret = secret.map(|secret| match secret {
            Secret::Text(text) => text.into(),
            Secret::Bytes(bytes) => bytes,
        });
        config.allow_unauthenticated = allow_unauthenticated;
        let tls = tls.map(|[chain, key, authority]| Tls::from_pem(&chain, &key, &authority));
        config.tls = tls.transpose().map_err(raise)?;
        config.same_host = same_host;
        config.ucx = match ucx {
            "auto" => Ucx::Auto,
            "never" => Ucx::Never,
            "always" => Ucx::Always,
            _ => return Err(invalid("ucx is auto, never or always")),
        };
        config.threads = threads.unwrap_or(config.threads);
        config.connections = connections.unwrap_or(config.connections);
        config.lease = lease.map_or(Ok(config.lease), duration)?;
        config.connect_timeout = connect_timeout.map_or(Ok(config.connect_timeout), duration)?;
        let pools = pools.iter().map(Pool::of).collect::<PyResult<Vec<_>>>()?;

        kvferry::start_logging();
        let engine =
            py.detach(|| engine::Engine::new(config, layout.0.clone(), pools)).map_err(raise)?;
        Ok(Self(Mutex::new(Some(Arc::new(engine.into())))))
    }

    #[getter]
    fn address(&self) -> PyResult<String> {
        Ok(self.open()?.local_addr().to_string())
    }

    #[getter]
    fn id(&self) -> PyResult<String> {
        Ok(format!("{:032x}", self.open()?.id()))
    }

    fn connect(&self, py: Python<'_>, address: &str) -> PyResult<Peer> {
        let engine = self.open()?;
        py.detach(|| engine.connect(address)).map(Peer).map_err(raise)
    }

    #[pyo3(signature = (pages, *, ticket = None, layer_by_layer = false, push_to = None, stream = None))]
    fn offer(
        &self,
        py: Python<'_>,
        pages: PageLists<'_>,
        ticket: Option<&str>,
        layer_by_layer: bool,
        push_to: Option<&Peer>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Offer> {
        let (engine, pages) = (self.open()?, pages.to_vec());
        let ticket = ticket.map_or_else(|| Ok(Ticket::random()), str::parse).map_err(raise)?;
        let stream = stream.map(cuda_stream).transpose()?;
        if layer_by_layer && stream.is_some() {
            return Err(invalid("layer by layer, give the stream to mark_ready"));
        }
        let mut options = OfferOptions::default();
        options.layer_by_layer = layer_by_layer || stream.is_some();
        options.push_to = push_to.map(|peer| peer.0.clone());
        let offer = py.detach(|| {
            let offer = engine.offer_with(ticket, pages, &options)?;
            stream.map_or(Ok(()), |stream| offer.mark_ready_after(u32::MAX, stream)).map(|()| offer)
        });
        Ok(Offer(offer.map_err(raise)?.into()))
    }

    #[pyo3(signature = (timeout = None))]
    fn next_notice(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Notice>> {
        let next = |time| self.open().map(|engine| engine.next_notice(time)).transpose();
        Ok(blocking::wait(py, timeout, next)?.transpose()?.map(Notice))
    }

    fn metrics(&self) -> PyResult<String> {
        Ok(self.open()?.metrics())
    }

    fn close(&self) {
        let engine = self.0.lock().take();
        drop(engine);
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close();
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Notice(engine::Notice);

#[pymethods]
impl Notice {
    #[getter]
    fn peer(&self) -> Peer {
        Peer(self.0.peer.clone())
    }

    #[getter]
    fn ticket(&self) -> String {
        self.0.ticket.to_string()
    }

    #[getter]
    fn tokens(&self) -> Vec<(u32, u32, u32)> {
        self.0.tokens.iter().map(|(group, tokens)| (*group, tokens.start, tokens.end)).collect()
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Peer(engine::Peer);

#[pymethods]
impl Peer {
    #[getter]
    fn id(&self) -> String {
        format!("{:032x}", self.0.id())
    }

    #[getter]
    fn address(&self) -> String {
        self.0.address().to_string()
    }

    #[getter]
    fn transport(&self) -> String {
        self.0.transport().to_string()
    }

    #[getter]
    fn connected(&self) -> bool {
        self.0.is_connected()
    }

    #[pyo3(signature = (ticket, pages, *, codec = None, checksum = false, timeout = None))]
    fn pull(
        &self,
        py: Python<'_>,
        ticket: &str,
        pages: PageLists<'_>,
        codec: Option<CodecChoice<'_>>,
        checksum: bool,
        timeout: Option<f64>,
    ) -> PyResult<Transfer> {
        let pull = order(&pages, codec, checksum, timeout)?;
        py.detach(|| self.0.pull(ticket.parse()?, pull)).map(Transfer::from).map_err(raise)
    }

    #[pyo3(signature = (ticket, *, readers = 1, wait_for_offer = false))]
    fn claim(
        &self,
        py: Python<'_>,
        ticket: &str,
        readers: u32,
        wait_for_offer: bool,
    ) -> PyResult<Claim> {
        let mut options = ClaimOptions::default();
        (options.readers, options.wait_for_offer) = (readers, wait_for_offer);
        py.detach(|| self.0.claim_with(ticket.parse()?, &options)).map(Claim::from).map_err(raise)
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}
