//! The ways in which payload travels.
//!
//! A one-sided transport implements [`OneSided`] in a file or folder of its own, and has a line in
//! the list below. Where none of them reaches a peer, [`Lanes`] carry the payload over TCP.

mod batch;
mod cma;
mod cuda_ipc;
mod digest;
mod driver;
mod negotiation;
mod same_host;
mod shm;
mod tcp;
#[cfg(feature = "test-transport")]
mod testing;
#[allow(unsafe_code)]
pub(crate) mod ucx;
mod version1;

use std::{fmt, io, sync::Arc};

pub(crate) use batch::{Batch, Feed};
pub(crate) use driver::{Driver, PageGuard, Runtime};
pub(crate) use negotiation::{Attached, Transports};

use crate::{
    Result,
    link::{Identity, Path, RemoteEngine, Stream},
    protocol::{Class, LaneId, LinkId, OfferDirectory, ReadBy},
};

/// Makes the public enum and the list of one-sided transports from one line for each.
macro_rules! transports {
    ($(#[doc = $doc:literal] $(#[cfg($only:meta)])? $variant:ident = $number:literal, $name:literal, $module:ident;)*) => {
        /// How payload reaches this engine from a peer.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Transport {
            /// The peer sends over TCP.
            Tcp = 0,
            $(#[doc = $doc] $(#[cfg($only)])? $variant = $number,)*
        }

        const ONE_SIDED: &[Listing] = &[$($(#[cfg($only)])? Listing {
            transport: Transport::$variant,
            name: $name,
            needs: $module::NEEDS,
            open: $module::open,
        },)*];
    };
}

// In order of preference.
transports! {
    /// Exists only in this crate's own tests.
    #[cfg(feature = "test-transport")] Testing = 255, "testing", testing;
    /// This engine copies from the peer's GPU memory, on this host.
    CudaIpc = 3, "cuda-ipc", cuda_ipc;
    /// This engine copies from a mapping of the peer's [`Pool::shared`](crate::Pool::shared).
    SharedMemory = 1, "shm", shm;
    /// This engine reads the peer's private memory with `process_vm_readv`.
    ProcessMemory = 2, "cma", cma;
    /// This engine reads the peer's registered pools through UCX.
    Ucx = 4, "ucx", ucx;
}

struct Listing {
    transport: Transport,
    name: &'static str,
    /// What a user must arrange for it to be chosen.
    needs: &'static str,
    open: fn(&Arc<Identity>) -> Result<Box<dyn OneSided>>,
}

/// The transports that are faster than TCP, each with what it needs.
pub(crate) fn conditions() -> Vec<(Transport, &'static str)> {
    ONE_SIDED.iter().map(|listing| (listing.transport, listing.needs)).collect()
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(ONE_SIDED.iter().find(|it| it.transport == *self).map_or("tcp", |it| it.name))
    }
}

/// One engine's side of a transport on which the receiver reads the sender's pools.
pub(crate) trait OneSided: Send + Sync {
    /// What a peer at the end of `path` needs in order to read our pools, if it may.
    fn advertise(&self, path: Path) -> Option<Vec<u8>>;

    /// Gets ready to read a peer's pools, given what it advertised under this transport's name.
    fn attach(
        &self,
        advert: Option<&[u8]>,
        peer: &RemoteEngine<'_>,
    ) -> std::result::Result<Reader, Obstacle>;

    /// Whether the settings forbid any other transport.
    fn is_required(&self) -> bool {
        false
    }

    /// Whether two engines must not attach to each other at the same moment.
    fn attaches_in_turn(&self) -> bool {
        false
    }

    /// The loops that the transport needs threads for. Each returns after [`OneSided::stop`].
    fn threads(&self) -> Vec<Box<dyn FnMut() + Send>> {
        Vec::new()
    }

    /// The engine is going away, and has closed its links.
    fn stop(&self) {}
}

/// Why a transport is not used with a peer.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Obstacle {
    /// It is not meant for these hosts, pools or settings.
    #[error("{0}")]
    Unsuited(&'static str),
    /// It should have worked.
    #[error(transparent)]
    Failed(#[from] io::Error),
}

/// Reads one peer's pools.
#[derive(Clone)]
pub(crate) enum Reader {
    Inline(Arc<dyn InlineReader>),
    Queued(Arc<dyn QueuedReader>),
}

impl Reader {
    pub fn read_by(&self) -> ReadBy {
        match self {
            Self::Inline(_) => ReadBy::Workers,
            Self::Queued(_) => ReadBy::Reader,
        }
    }
}

/// Copies on the engine's own threads, so it must never wait for the peer.
pub(crate) trait InlineReader: Send + Sync {
    fn read(&self, batch: &mut Batch) -> io::Result<()>;

    /// The peer's published offers, if this reader can see them.
    fn directory(&self) -> Option<Arc<dyn OfferDirectory>> {
        None
    }
}

/// Takes batches on threads of its own, and finishes each when its bytes have landed.
pub(crate) trait QueuedReader: Send + Sync {
    /// Called once, when the link is up.
    fn start(&self, feed: Feed);

    /// The feed has a batch, or its link has closed. This must not block.
    fn wake(&self);
}

/// The data lanes that one worker serves. The worker polls their sockets, edge-triggered.
pub(crate) trait Lanes: Send {
    fn add(&mut self, link: LinkId, lane: LaneId, stream: Stream);

    fn remove(&mut self, link: LinkId);

    /// Treats the lane as failed, if this worker has it.
    fn close(&mut self, link: LinkId, lane: LaneId);

    fn socket_ready(&mut self, link: LinkId, lane: LaneId, readable: bool, writable: bool);

    /// The link has slices to send.
    fn wake(&mut self, link: LinkId);

    /// Lets each lane move at most one slice each way.
    fn take_turns(&mut self);

    fn has_work(&self) -> bool;
}

pub(crate) fn lanes(driver: Driver, class: Class) -> Box<dyn Lanes> {
    Box::new(tcp::TcpLanes::new(driver, class))
}
