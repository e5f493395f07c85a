use std::{
    fmt,
    net::{SocketAddr, TcpStream},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use super::{Connecting, Offer, OfferOptions, Peer, Stream};
use crate::{
    Config, CudaStream, Error, Layout, Pages, Pool, Result, Ticket,
    config::MAX_LANES,
    error::require,
    layout::PageMap,
    link::{EngineContext, Listener, adopt},
    log::{Log, log},
    memory::cuda::GpuCodebook,
    memory::offer_table::OfferTable,
    os::{clock, host},
    protocol::OfferKind,
    runtime::{Connector, EngineRuntime, OpenOffer},
};

/// Serves one worker rank's cache: it offers pages to peers and pulls pages from them.
///
/// All calls may come from any thread. Dropping the engine withdraws its offers, fails its open
/// requests with [`Error::ShutDown`] and joins its threads.
///
/// In a forked child the engine and its handles are inert, and dropping them does nothing. Calls
/// that can fail give [`Error::Forked`], and an offer reads as withdrawn.
pub struct Engine {
    runtime: EngineRuntime,
    address: SocketAddr,
}

/// A peer's word that it has made an offer to this engine: a push. Pull it, or let it expire.
#[derive(Debug)]
#[non_exhaustive]
pub struct Notice {
    /// Who offers.
    pub peer: Peer,
    /// What to pull.
    pub ticket: Ticket,
    /// The offered tokens, each range with its group.
    pub tokens: Vec<(u32, Range<u32>)>,
}

impl Engine {
    /// Starts listening. The layout's regions name the pools by their index in `pools`.
    pub fn new(
        config: Config,
        layout: Layout,
        pools: impl IntoIterator<Item = Pool>,
    ) -> Result<Self> {
        config.validate()?;
        let pools: Vec<_> = pools.into_iter().collect();
        layout.check_fits(&pools.iter().map(|pool| pool.size() as u64).collect::<Vec<_>>())?;
        config.codebook.iter().try_for_each(|codebook| layout.check_codebook(codebook))?;
        if let Some(transforms) = &config.transforms {
            for (layer, heads) in layout.indexable_layers()? {
                transforms
                    .prepare(layer, heads)
                    .map_err(crate::Error::system("load the codebook"))?;
            }
        }
        let devices = || pools.iter().map(|pool| pool.device().map(|device| device.id));
        require!(
            devices().min() == devices().max(),
            "an engine's pools are all on the host or all on one GPU"
        );
        if let Some(device) = pools[0].device() {
            device.warm(config.threads + 1).map_err(Error::system("prepare the GPU"))?;
        }
        let gpu_codebook = codebook_on_gpu(&config, &layout, &pools)
            .map_err(Error::system("load the codebook"))?;
        let listener = Listener::open(&config)?;
        let address = listener.address().map_err(Error::system("read the listening address"))?;
        let log = Log::start().map_err(Error::system("start the engine's threads"))?;
        let clock_identity = clock::identity().map_err(Error::system("identify this host"))?;
        // Without the table, pulls within this host merely take a little longer.
        let offer_table = (config.same_host && pools[0].device().is_none()).then(OfferTable::new);
        let (id, layout, offer_table) =
            (host::random(), Arc::new(layout), offer_table.and_then(Result::ok));
        let context = EngineContext {
            id,
            config,
            layout,
            pools,
            gpu_codebook,
            offer_table,
            clock_identity,
            log,
        };
        let runtime = EngineRuntime::start(context, listener)?;
        log!(runtime.core.context.log, INFO, %address, "listening");
        runtime.core.context.log.flush();
        Ok(Self { runtime, address })
    }

    /// The one address that all of this engine's connections arrive on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// A random number that tells this engine from any other, a restarted one included.
    pub fn id(&self) -> u128 {
        self.runtime.core.context.id
    }

    /// Connects to the engine at `HOST:PORT`, and readies every connection and mapping, so that
    /// the first request is as fast as the rest. Either side can then offer and pull.
    ///
    /// Several addresses of one engine, separated by commas, spread large requests over its NICs.
    /// The link then works while any of them does, and uses the others again when they return.
    /// Each call makes a new link: keep the [`Peer`].
    pub fn connect(&self, address: &str) -> Result<Peer> {
        connect(&self.runtime.connector, address)
    }

    /// Like [`Engine::connect`], on a thread of its own.
    pub fn start_connecting(&self, address: &str) -> Result<Connecting> {
        self.runtime.core.check_process()?;
        let (connector, address) = (self.runtime.connector.clone(), address.to_owned());
        Connecting::start(move || connect(&connector, &address))
    }

    /// Answers a connection that the program has accepted itself, as if it had come to this
    /// engine's port. A link is several connections, which must all go to one engine.
    pub fn accept(&self, connection: TcpStream) -> Result<()> {
        self.runtime.core.check_process()?;
        let socket = adopt(connection, &self.runtime.core.context.config)?;
        self.runtime.connector.accept(socket).map_err(Error::system("accept a connection"))
    }

    /// The peers that are connected now, whichever side began, oldest first.
    pub fn peers(&self) -> Vec<Peer> {
        self.runtime
            .core
            .peers()
            .into_iter()
            .map(|info| Peer::new(&self.runtime.core, info))
            .collect()
    }

    /// Offers pages to whoever holds the ticket. Keep them unchanged until the offer is released.
    pub fn offer(&self, ticket: Ticket, pages: impl IntoIterator<Item = Pages>) -> Result<Offer> {
        self.offer_with(ticket, pages, &OfferOptions::default())
    }

    /// Like [`Engine::offer`], to push to one peer or to send layer by layer.
    pub fn offer_with(
        &self,
        ticket: Ticket,
        pages: impl IntoIterator<Item = Pages>,
        options: &OfferOptions,
    ) -> Result<Offer> {
        let pages = PageMap::new(&self.runtime.core.context.layout, pages)?;
        let kind = if options.layer_by_layer { OfferKind::LayerByLayer } else { OfferKind::Ready };
        Offer::open(&self.runtime, ticket, kind(pages), options.push_to.as_ref())
    }

    /// Opens an offer that has no pages yet, and grows.
    pub fn open_stream(&self, ticket: Ticket) -> Result<Stream> {
        Offer::open(&self.runtime, ticket, OfferKind::Stream, None).map(Stream)
    }

    /// [`Offer::mark_ready`] for all the offers and streams of a step at once.
    pub fn mark_ready(&self, offers: &[&Offer], layer: u32) -> Result<()> {
        OpenOffer::mark(&self.runtime.core, &self.own(offers)?, Some(layer.saturating_add(1)));
        Ok(())
    }

    /// [`Offer::mark_ready_after`] for all of them, with one event on the GPU.
    pub fn mark_ready_after(
        &self,
        offers: &[&Offer],
        layer: u32,
        stream: CudaStream,
    ) -> Result<()> {
        self.runtime.gpu_marks.mark_after(&self.own(offers)?, Some(layer.saturating_add(1)), stream)
    }

    fn own<'a>(&self, offers: &[&'a Offer]) -> Result<Vec<&'a OpenOffer>> {
        self.runtime.core.check_process()?;
        let ours = offers.iter().all(|offer| Arc::ptr_eq(&offer.open.core, &self.runtime.core));
        require!(ours, "an offer to mark belongs to another engine");
        Ok(offers.iter().map(|offer| &offer.open).collect())
    }

    /// The oldest unread push, waiting up to `timeout` for one.
    pub fn next_notice(&self, timeout: Duration) -> Option<Notice> {
        self.runtime.core.check_process().ok()?;
        let (info, (ticket, spans)) = self.runtime.core.notices.pop(timeout)?;
        let tokens = spans.into_iter().map(|span| (span.group, span.tokens)).collect();
        Some(Notice { peer: Peer::new(&self.runtime.core, info), ticket, tokens })
    }

    /// The oldest unread [message](Peer::send_message) and its sender, waiting up to `timeout`.
    pub fn next_message(&self, timeout: Duration) -> Option<(Peer, Vec<u8>)> {
        self.runtime.core.check_process().ok()?;
        let (info, bytes) = self.runtime.core.messages.pop(timeout)?;
        Some((Peer::new(&self.runtime.core, info), bytes))
    }

    /// The engine's metrics as OpenMetrics text, for a Prometheus endpoint to serve.
    pub fn metrics(&self) -> String {
        self.runtime.core.render_metrics()
    }
}

fn connect(connector: &Connector, address: &str) -> Result<Peer> {
    let addresses: Vec<_> = address.split(',').map(str::trim).collect();
    require!(addresses.len() <= MAX_LANES, "a peer has at most {MAX_LANES} addresses");
    Ok(Peer::new(&connector.core, connector.connect(&addresses)?))
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("address", &self.address).finish_non_exhaustive()
    }
}

/// The kernels load whole numbers, so a cache at odd addresses is coded on the host.
fn codebook_on_gpu(
    config: &Config,
    layout: &Layout,
    pools: &[Pool],
) -> std::io::Result<Option<Arc<GpuCodebook>>> {
    let (Some(device), Some(codebook)) = (pools[0].device(), &config.codebook) else {
        return Ok(None);
    };
    let is_aligned = pools.iter().all(|pool| pool.as_ptr().cast::<f32>().is_aligned());
    match layout.indexable_layers() {
        Ok(layers) if is_aligned && config.transforms.is_none() => {
            GpuCodebook::upload(device, codebook, layers).map(|it| Some(Arc::new(it)))
        }
        _ => Ok(None),
    }
}
