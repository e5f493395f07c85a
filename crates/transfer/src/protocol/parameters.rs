//! What the handshake settles for a link.

use std::{fmt::Debug, sync::Arc};

use crate::{
    Ticket,
    layout::{PageRun, Route},
    os::clock::Time,
};

#[derive(Debug)]
pub(crate) struct LinkParameters {
    pub outbound: Arc<Route>,
    pub inbound: Arc<Route>,
    pub peer_lease: Time,
    pub features: Features,
    /// Who reads the peer's pools directly, if we can.
    pub reads: Option<ReadBy>,
    /// The peer's offers, if we can see them without asking.
    pub directory: Option<Arc<dyn OfferDirectory>>,
    /// The peer may read our pools.
    pub peer_reads: bool,
    /// Half a round trip; `None` when both peers read the same clock. It only dates receipts.
    pub one_way: Option<Time>,
}

/// The optional parts of the protocol that both peers have. Version 1 has none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Features {
    /// `Check` and `Checked`.
    pub layer_checks: bool,
    /// `Ping` and `Pong`.
    pub pings: bool,
    /// The link outlives the loss of single connections.
    pub failover: bool,
    /// Checksums use [`Hash::Xxh3`].
    pub xxh3: bool,
    /// Both hold the same codebook.
    pub codebook: bool,
}

/// What a checksum is made with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Hash {
    Crc32c,
    /// As fast as the CRC where that has AVX-512, and it needs only AVX2.
    Xxh3,
}

impl Features {
    /// The hash of a request with this `checksum` flag.
    pub(super) fn hash(self, checksum: bool) -> Option<Hash> {
        checksum.then_some(if self.xxh3 { Hash::Xxh3 } else { Hash::Crc32c })
    }
}

/// Whose threads carry out a link's one-sided reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReadBy {
    Workers,
    Reader,
}

/// Tells one publication of an offer from every other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Generation(pub u64);

/// The offers that a peer has published. It retracts each before releasing its pages, so what was
/// read is right if the generation is still current afterwards. No method may block.
pub(crate) trait OfferDirectory: Debug + Send + Sync {
    fn find(&self, ticket: Ticket) -> Option<(Generation, Vec<PageRun>)>;

    fn is_current(&self, ticket: Ticket, generation: Generation) -> bool;
}
