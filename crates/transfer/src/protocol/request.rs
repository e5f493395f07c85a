//! The receiver's state of one claim and its pull.

use std::{ops::Range, sync::Arc};

use kvferry_codecs::Coding;

use super::{Digest, Generation, LinkId, RequestId, Time, Work, ranges::RangeSet, slice::Slicer};
use crate::{
    Error, Ticket,
    layout::{Selection, SharedPages, TokenEnds},
};

/// What to pull on a claim.
#[derive(Debug)]
pub(crate) struct PullOrder {
    pub pages: SharedPages,
    pub selection: Selection,
    pub checksum: bool,
    pub coding: Option<Coding>,
    pub deadline: Option<Time>,
    /// How long it may go without progress.
    pub stall_timeout: Option<Time>,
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
    /// When its stream was heard to be finished, or else `asked`.
    pub finished: Time,
    /// `started` on the sender's clock, if the sender moved the bytes.
    pub sender_started: Option<Time>,
}

#[derive(Debug)]
pub(super) struct Request {
    /// As the sender knows it now.
    pub id: RequestId,
    pub link: LinkId,
    pub ticket: Ticket,
    /// Kept for a restart, with when it was given.
    pub order: Option<(PullOrder, Time)>,
    /// Absent from a restart until no thread is inside the pages.
    pub pull: Option<Pull>,
    /// When bytes last landed, or the stream last advanced.
    pub progress_at: Time,
    pub finished_at: Option<Time>,
    /// Checks of layers cost messages, so they begin only when someone waits for one.
    pub watches_layers: bool,
    /// Reported as soon as no thread is inside the pages.
    pub(super) failure: Option<Error>,
    pub(super) threads_inside: u32,
}

impl Request {
    pub fn due(&self) -> Option<Time> {
        let PullOrder { deadline, stall_timeout, .. } = self.order.as_ref()?.0;
        deadline.into_iter().chain(stall_timeout.map(|it| self.progress_at + it)).min()
    }
}

#[derive(Debug)]
pub(super) struct Pull {
    pub work: Arc<Work>,
    /// Present in a one-sided read.
    pub(super) slicer: Option<Slicer>,
    /// Up to here the sender's pages are known to cover the pull.
    pub(super) covered: TokenEnds,
    /// Present if those pages were found in the sender's directory.
    pub published: Option<(Ticket, Generation)>,
    pub announced: RangeSet,
    /// Slices whose lane was lost under them, and which will be announced again.
    pub cut_short: Vec<Range<u64>>,
    pub landed: RangeSet,
    pub announced_bytes: u64,
    pub digest: Digest,
    pub layers: LayerChecks,
    /// The sender's digest, once it has confirmed its lease.
    pub confirmation: Option<u64>,
    pub first_seen_at: Option<Time>,
    pub landed_at: Option<Time>,
    /// From the pull's arrival to the first send, on the sender's clock.
    pub sender_waited: Option<Range<Time>>,
}

/// The verification of one pull's layers ahead of its end.
#[derive(Debug, Default)]
pub(super) struct LayerChecks {
    /// The layers below this one are known to be right.
    pub(super) verified: u32,
    /// The layers that the sender has been asked about.
    pub(super) asked: Option<u32>,
}
