//! The receiver's state of one claim and its pull.

use std::{ops::Range, sync::Arc};

use kvferry_codecs::Coding;

use super::{Digest, Generation, LinkId, Time, Work, ranges::RangeSet, slice::Slicer};
use crate::{
    Error, Ticket,
    layout::{PageMap, Selection},
};

/// What to pull on a claim.
#[derive(Debug)]
pub(crate) struct PullOrder {
    pub pages: Arc<PageMap>,
    pub selection: Selection,
    pub checksum: bool,
    pub coding: Option<Coding>,
    pub deadline: Time,
}

/// The timeline of a successful pull, on the receiver's clock.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PullTimeline {
    pub bytes: u64,
    pub wire_bytes: u64,
    pub asked: Time,
    pub started: Time,
    pub landed: Time,
    pub confirmed: Time,
    /// `started` on the sender's clock, if the sender moved the bytes.
    pub sender_started: Option<Time>,
}

#[derive(Debug)]
pub(super) struct Request {
    pub link: LinkId,
    pub(super) ticket: Ticket,
    pub(super) pull: Option<Pull>,
    /// Reported as soon as no thread is inside the pages.
    pub(super) failure: Option<Error>,
    pub(super) threads_inside: u32,
}

#[derive(Debug)]
pub(super) struct Pull {
    pub work: Arc<Work>,
    pub one_sided: bool,
    /// Present once the sender's pages are known, in a one-sided read.
    pub(super) slicer: Option<Slicer>,
    /// Present if they were found in the sender's directory.
    pub published: Option<(Ticket, Generation)>,
    pub announced: RangeSet,
    /// Slices whose lane was lost under them, and which will be announced again.
    pub cut_short: Vec<Range<u64>>,
    pub landed: RangeSet,
    pub announced_bytes: u64,
    pub digest: Digest,
    pub layers: LayerChecks,
    pub(super) deadline: Time,
    pub(super) asked_at: Time,
    pub first_seen_at: Option<Time>,
    pub landed_at: Option<Time>,
    /// From the pull's arrival to the first send, on the sender's clock.
    pub sender_waited: Option<Range<Time>>,
}

/// The verification of one pull's layers ahead of its end.
#[derive(Debug, Default)]
pub(super) struct LayerChecks {
    /// They cost messages, so they begin only when someone waits for a layer.
    pub(super) wanted: bool,
    /// The layers below this one are known to be right.
    pub(super) verified: u32,
    /// The layers that the sender has been asked about.
    pub(super) asked: Option<u32>,
}
