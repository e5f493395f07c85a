//! What a transport implements.

use std::{io, sync::Arc};

use super::batch::{Batch, Feed};
use crate::{
    link::{Path, RemoteEngine, Stream},
    protocol::{LaneId, LinkId, OfferDirectory, ReadBy},
};

/// One engine's side of a transport on which the receiver reads the sender's pools.
pub(crate) trait OneSided: Send + Sync {
    /// What a peer at the end of `path` needs in order to read our pools, if it may.
    fn advertise(&self, path: Path) -> Option<Vec<u8>>;

    /// Gets ready to read a peer's pools, given what it advertised under this transport's name.
    fn attach(
        &self,
        advert: Option<&[u8]>,
        peer: &RemoteEngine<'_>,
    ) -> std::result::Result<Reader, Unavailable>;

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
pub(crate) enum Unavailable {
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

    pub fn directory(&self) -> Option<Arc<dyn OfferDirectory>> {
        match self {
            Self::Inline(reader) => reader.directory(),
            Self::Queued(reader) => reader.directory(),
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
    /// Called once, when the link is up, and under the engine's lock.
    fn start(&self, feed: Feed);

    /// The feed has a batch or a slice to send, or its link has closed. This must not block.
    fn wake(&self);

    /// Whether it also sends and takes slices. If both peers' readers do, they replace the lanes.
    fn carries_slices(&self) -> bool {
        false
    }

    /// The peer's published offers, if this reader can see them.
    fn directory(&self) -> Option<Arc<dyn OfferDirectory>> {
        None
    }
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
