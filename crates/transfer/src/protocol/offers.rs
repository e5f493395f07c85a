//! The sender's state: its offers, and the peers' claims on them.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Range,
    sync::Arc,
};

use kvferry_codecs::Coding;

use super::{
    Digest, JobId, LaneId, LinkId, Refusal, RequestId, Time, ranges::RangeSet, slice::Slicer,
};
use crate::{
    Ticket,
    layout::{PageMap, Plan},
};

/// Why an offer's pages are free again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Release {
    /// Every reader got its bytes.
    Delivered,
    /// A reader gave its claim up, or its request failed.
    Cancelled,
    /// No live reader was heard from for a whole lease.
    Expired,
    /// The link to a reader closed.
    PeerLost,
    /// The offer was taken back on this side.
    Withdrawn,
}

#[derive(Debug, Default)]
pub(super) struct Offers {
    pub(super) open: BTreeMap<Ticket, Offer>,
    pub(super) released: VecDeque<(Ticket, Refusal)>,
    /// The jobs inside their offer's pages, with how many threads each. These outlive the claim.
    pub(super) inside: BTreeMap<JobId, (Ticket, u32)>,
}

#[derive(Debug)]
pub(super) struct Offer {
    pub(super) pages: Arc<PageMap>,
    pub(super) only_for: Option<LinkId>,
    /// The layers below this one are ready.
    pub(super) layers: u32,
    /// When it lapses if no claim holds it.
    pub(super) expires: Time,
    pub(super) claims: BTreeSet<(LinkId, RequestId)>,
    /// Claims that must end before the release, and those that have.
    pub(super) readers: u32,
    pub(super) ended: u32,
    pub(super) outcome: Release,
    /// Set once it is over, while threads are still inside.
    pub(super) closing: bool,
    pub(super) threads_inside: u32,
}

#[derive(Debug)]
pub(super) struct Claim {
    pub(super) ticket: Ticket,
    pub(super) readers: u32,
    /// False while it waits for its offer to be made.
    pub attached: bool,
    pub pull: Option<Pull>,
}

#[derive(Debug)]
pub(super) struct Pull {
    pub plan: Arc<Plan>,
    pub(super) one_sided: bool,
    pub checksum: bool,
    pub(super) coding: Option<Coding>,
    pub asked: Time,
    pub started: Option<Time>,
    /// Absent when this side has nothing to do: the reader copies, and wants no checksum.
    pub slicer: Option<Slicer>,
    /// With failover, each slice that was sent: its lane, its number on that lane, and its pieces.
    pub sent: Vec<(LaneId, u64, Range<u64>)>,
    pub summed: RangeSet,
    pub digest: Digest,
    /// The layers that the reader has asked about, until it is answered.
    pub check: Option<u32>,
    pub done: bool,
}
