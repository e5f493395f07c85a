//! The engine and its links.

use std::sync::Arc;

use kvferry_transfer::{
    self as engine, ClaimOptions, Config, Error, OfferOptions, Ticket, Tls, Ucx,
};
use parking_lot::Mutex;
use pyo3::{prelude::*, pybacked::PyBackedBytes, types::PyTuple};

use crate::{
    blocking::{self, Handle, duration, interruptible_if_large},
    codebook::Codebook,
    errors::{invalid, raise, wrong_type},
    layout::{CodecChoice, Layout, PageLists},
    lists::List,
    memory::{Pool, cuda_stream},
    pins::{Pin, PinCheck},
    requests::{AnyOffer, Claim, Offer, Transfer, order},
    streams::Stream,
    transforms::{PythonTransforms, Shared},
};

struct Secret(Vec<u8>);

impl FromPyObject<'_, '_> for Secret {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let bytes = given
            .extract()
            .map(String::into_bytes)
            .or_else(|_| given.extract().map(|it: PyBackedBytes| it.to_vec()));
        bytes.map(Self).map_err(|_| wrong_type("secret must be a str or bytes", &given))
    }
}

fn ticket_or_random(given: Option<&str>) -> PyResult<Ticket> {
    given.map_or_else(|| Ok(Ticket::random()), str::parse).map_err(raise)
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Engine {
    /// `None` once it is closed.
    open: Mutex<Option<Arc<Handle<Open>>>>,
    pins: PinCheck,
}

struct Open {
    /// Dropped first, so the tensors stay in place for as long as it may touch them.
    engine: engine::Engine,
    _pins: Arc<Vec<Pin>>,
}

impl Engine {
    fn with<T>(&self, call: impl FnOnce(&engine::Engine) -> T) -> PyResult<T> {
        let open = self.open.lock().clone();
        open.ok_or_else(|| raise(Error::ShutDown))?.get().map(|open| call(&open.engine))
    }

    fn peer(&self, inner: engine::Peer) -> Peer {
        Peer { inner, pins: self.pins.clone() }
    }
}

#[pymethods]
impl Engine {
    #[new]
    #[pyo3(signature = (
        layout, pools, *, listen = None, secret = None, allow_unauthenticated = false, tls = None,
        same_host = true, ucx = "auto", threads = None, connections = None, lease = None,
        connect_timeout = None, peer_timeout = None, max_requests = None,
        congestion_control = None, codebook = None, transforms = None
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn new(
        py: Python<'_>,
        layout: &Layout,
        pools: List<Bound<'_, PyAny>>,
        listen: Option<String>,
        secret: Option<Secret>,
        allow_unauthenticated: bool,
        tls: Option<[PyBackedBytes; 3]>,
        same_host: bool,
        ucx: &str,
        threads: Option<usize>,
        connections: Option<usize>,
        lease: Option<f64>,
        connect_timeout: Option<f64>,
        peer_timeout: Option<f64>,
        max_requests: Option<usize>,
        congestion_control: Option<String>,
        codebook: Option<&Codebook>,
        transforms: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let (List(pools), mut config) = (pools, Config::default());
        config.listen = listen.unwrap_or(config.listen);
        config.secret = secret.map(|secret| secret.0);
        config.allow_unauthenticated = allow_unauthenticated;
        let tls = tls.map(|[chain, key, authority]| Tls::from_pem(&chain, &key, &authority));
        config.tls = tls.transpose().map_err(raise)?;
        config.same_host = same_host;
        config.ucx = match ucx {
            "auto" => Ucx::Auto,
            "never" => Ucx::Never,
            "always" => Ucx::Always,
            _ => return Err(invalid("ucx must be auto, never or always")),
        };
        config.threads = threads.unwrap_or(config.threads);
        config.connections = connections.unwrap_or(config.connections);
        config.lease = lease.map_or(Ok(config.lease), duration)?;
        config.connect_timeout = connect_timeout.map_or(Ok(config.connect_timeout), duration)?;
        config.peer_timeout = peer_timeout.map_or(Ok(config.peer_timeout), duration)?;
        config.max_requests = max_requests.unwrap_or(config.max_requests);
        config.congestion_control = congestion_control;
        config.codebook = codebook.map(|it| it.0.clone());
        if let Some(transforms) = transforms {
            let codebook = codebook.ok_or_else(|| invalid("transforms need a codebook"))?;
            let running = transforms.call1((codebook.1.clone(), codebook.0.id(), &pools))?;
            config.transforms = Some(Arc::new(Shared(PythonTransforms::new(running)?.into())));
        }

        let pools = pools.iter().map(Pool::of).collect::<PyResult<Vec<_>>>()?;
        if let (Some(wanted), Some(Pool { shape: Some(found), .. })) =
            (&layout.shape, pools.first())
        {
            wanted.check(found)?;
        }
        let pins = Arc::new(Vec::from_iter(pools.iter().filter_map(|pool| pool.pin.clone())));
        let check = PinCheck::of(&pins);
        check.run(py)?;

        kvferry::start_logging();
        let (layout, pools) =
            (layout.inner.clone(), Vec::from_iter(pools.into_iter().map(|it| it.inner)));
        let bytes = pools.iter().map(engine::Pool::size).sum();
        let engine =
            interruptible_if_large(py, bytes, || engine::Engine::new(config, layout, pools))?;
        let open = Open { engine: engine.map_err(raise)?, _pins: pins };
        Ok(Self { open: Mutex::new(Some(Arc::new(open.into()))), pins: check })
    }

    #[getter]
    fn address(&self) -> PyResult<String> {
        self.with(|engine| engine.local_addr().to_string())
    }

    #[getter]
    fn id(&self) -> PyResult<String> {
        self.with(|engine| format!("{:032x}", engine.id()))
    }

    fn connect(&self, py: Python<'_>, address: &str) -> PyResult<Peer> {
        let connecting = self.with(|engine| engine.start_connecting(address))?.map_err(raise)?;
        let peer = blocking::wait(py, None, |time| connecting.wait_timeout(time))?;
        Ok(self.peer(peer.expect("a wait without a timeout ends in an answer").map_err(raise)?))
    }

    fn peers(&self) -> PyResult<Vec<Peer>> {
        self.with(|engine| engine.peers().into_iter().map(|peer| self.peer(peer)).collect())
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
        let pages = pages.to_vec();
        let ticket = ticket_or_random(ticket)?;
        let stream = stream.map(cuda_stream).transpose()?;
        if layer_by_layer && stream.is_some() {
            return Err(invalid(
                "with layer_by_layer=True, pass the stream to mark_ready and not to offer",
            ));
        }
        let mut options = OfferOptions::default();
        options.layer_by_layer = layer_by_layer || stream.is_some();
        options.push_to = push_to.map(|peer| peer.inner.clone());
        self.pins.run(py)?;
        let offer = self.with(|engine| {
            py.detach(|| {
                let offer = engine.offer_with(ticket, pages, &options)?;
                stream
                    .map_or(Ok(()), |stream| offer.mark_ready_after(u32::MAX, stream))
                    .map(|()| offer)
            })
        })?;
        Ok(Offer(AnyOffer::Fixed(offer.map_err(raise)?).into()))
    }

    #[pyo3(signature = (*, ticket = None))]
    fn open_stream(&self, py: Python<'_>, ticket: Option<&str>) -> PyResult<Py<Stream>> {
        let ticket = ticket_or_random(ticket)?;
        let stream =
            self.with(|engine| py.detach(|| engine.open_stream(ticket)))?.map_err(raise)?;
        let offer = PyClassInitializer::from(Offer(AnyOffer::Growing(stream).into()));
        Py::new(py, offer.add_subclass(Stream { pins: self.pins.clone() }))
    }

    #[pyo3(signature = (offers, layer, *, stream = None))]
    fn mark_ready(
        &self,
        py: Python<'_>,
        offers: List<Bound<'_, Offer>>,
        layer: u32,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let held = offers.0.iter().map(|offer| offer.get().0.get().map(|it| &**it));
        let (offers, stream) =
            (held.collect::<PyResult<Vec<_>>>()?, stream.map(cuda_stream).transpose()?);
        let mark = |engine: &engine::Engine| match stream {
            Some(stream) => engine.mark_ready_after(&offers, layer, stream),
            None => engine.mark_ready(&offers, layer),
        };
        self.with(|engine| py.detach(|| mark(engine)))?.map_err(raise)
    }

    #[pyo3(signature = (timeout = None))]
    fn next_notice(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Notice>> {
        let next = |time| self.with(|engine| engine.next_notice(time)).transpose();
        let notice = blocking::wait(py, timeout, next)?.transpose()?;
        Ok(notice.map(|inner| Notice { inner, pins: self.pins.clone() }))
    }

    #[pyo3(signature = (timeout = None))]
    fn next_message(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
    ) -> PyResult<Option<(Peer, Vec<u8>)>> {
        let next = |time| self.with(|engine| engine.next_message(time)).transpose();
        let message = blocking::wait(py, timeout, next)?.transpose()?;
        Ok(message.map(|(inner, bytes)| (Peer { inner, pins: self.pins.clone() }, bytes)))
    }

    fn metrics(&self) -> PyResult<String> {
        self.with(engine::Engine::metrics)
    }

    fn close(&self) {
        let open = self.open.lock().take();
        drop(open);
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
pub(crate) struct Notice {
    inner: engine::Notice,
    pins: PinCheck,
}

#[pymethods]
impl Notice {
    #[getter]
    fn peer(&self) -> Peer {
        Peer { inner: self.inner.peer.clone(), pins: self.pins.clone() }
    }

    #[getter]
    fn ticket(&self) -> String {
        self.inner.ticket.to_string()
    }

    #[getter]
    fn tokens(&self) -> Vec<(u32, u32, u32)> {
        self.inner.tokens.iter().map(|(group, tokens)| (*group, tokens.start, tokens.end)).collect()
    }
}

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Peer {
    inner: engine::Peer,
    pins: PinCheck,
}

#[pymethods]
impl Peer {
    #[getter]
    fn id(&self) -> String {
        format!("{:032x}", self.inner.id())
    }

    #[getter]
    fn address(&self) -> String {
        self.inner.address().to_string()
    }

    #[getter]
    fn transport(&self) -> String {
        self.inner.transport().to_string()
    }

    #[getter]
    fn encrypted(&self) -> bool {
        self.inner.is_encrypted()
    }

    #[getter]
    fn needs_checksum(&self) -> bool {
        self.inner.needs_checksum()
    }

    #[getter]
    fn connected(&self) -> bool {
        self.inner.is_connected()
    }

    #[pyo3(signature = (ticket, pages, *, codec = None, checksum = false, timeout = None, stall_timeout = None, prompt_tokens = None))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn pull(
        &self,
        py: Python<'_>,
        ticket: &str,
        pages: PageLists<'_>,
        codec: Option<CodecChoice<'_>>,
        checksum: bool,
        timeout: Option<f64>,
        stall_timeout: Option<f64>,
        prompt_tokens: Option<u32>,
    ) -> PyResult<Transfer> {
        let pull = order(&pages, codec, checksum, [timeout, stall_timeout], prompt_tokens)?;
        self.pins.run(py)?;
        let transfer = py.detach(|| self.inner.pull(ticket.parse()?, pull)).map_err(raise)?;
        Ok(Transfer { inner: transfer.into(), pins: self.pins.clone() })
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
        let claim =
            py.detach(|| self.inner.claim_with(ticket.parse()?, &options)).map_err(raise)?;
        Ok(Claim { inner: Mutex::new(Some(claim)), pins: self.pins.clone() })
    }

    fn send_message(&self, py: Python<'_>, message: &[u8]) -> PyResult<()> {
        py.detach(|| self.inner.send_message(message)).map_err(raise)
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.inner.close());
    }
}
