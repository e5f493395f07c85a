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
    /// The link outlives the loss of single connections.
    pub failover: bool,
    /// Both peers hold the same codebook.
    pub shares_codebook: bool,
    /// Who reads the peer's pools directly, if we can.
    pub reads: Option<ReadBy>,
    /// The peer's offers, if we can see them without asking.
    pub directory: Option<Arc<dyn OfferDirectory>>,
    /// The peer may read our pools.
    pub peer_reads: bool,
    /// Half a round trip; `None` when both peers read the same clock. It only dates receipts.
    pub one_way: Option<Time>,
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
