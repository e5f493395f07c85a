//! The machine's state and outputs. The other files of this folder change them.

use std::collections::{BTreeMap, VecDeque};

use super::{
    claims::Claim,
    ids::{JobId, LaneId, LinkId, RequestId},
    limits::Limits,
    message::Message,
    offers::{Offers, Release},
    parameters::LinkParameters,
    ranges::RangeSet,
    readiness::StreamState,
    request::{PullTimeline, Request},
    slice::Queue,
};
use crate::{
    Result, Ticket,
    layout::{SharedPages, Span},
    os::clock::Time,
};

#[derive(Debug)]
pub(crate) enum Output {
    Send(LinkId, Message),
    /// This queue has gained a job.
    Wake(Queue),
    /// All layers below this one have landed, and are as right as those of a finished pull.
    Landed(RequestId, u32),
    /// The claimed stream has come this far.
    Streamed(RequestId, StreamState),
    /// Once for each claim. Nothing writes to its pages any more.
    Ended(RequestId, Result<PullTimeline>),
    /// Once for each offer. No success depends on its pages any more.
    Released(Ticket, Release),
    /// No success depends on the pages that the stream had before its restart.
    Emptied(Ticket),
    Notice(LinkId, Ticket, Vec<Span>),
    /// For the application.
    Message(LinkId, Vec<u8>),
    /// Peers that can see an [`super::OfferDirectory`], or only this link's, may read these pages.
    Publish(Ticket, SharedPages, Option<LinkId>),
    /// Undoes a publication. It must take effect before any later output does.
    Retract(Ticket),
    /// Stop using this lane, and call [`Machine::lose_lane`] if that is yet to be done.
    CloseLane(LinkId, LaneId),
}

/// Permission to touch a job's pages, until it is handed to [`Machine::leave`].
#[derive(Debug)]
#[must_use]
pub(crate) struct PagePermit(pub(super) JobId);

impl PagePermit {
    pub fn job(&self) -> JobId {
        self.0
    }
}

#[derive(Debug)]
pub(super) struct Link {
    pub(super) terms: LinkParameters,
    pub(super) last_heard: Time,
    pub(super) next_heartbeat: Time,
    /// The peer's claims on our offers, by [`RequestId::claim`].
    pub(super) claims: BTreeMap<RequestId, Claim>,
    /// How many token ranges their pulls have together.
    pub(super) pulled_spans: usize,
    pub(super) lanes: Lanes,
    /// The tickets of our last claims to end, which the peer's directory may not reflect yet.
    pub(super) just_ended: VecDeque<Ticket>,
}

/// One engine's offers, claims and links. The maps are ordered, so a seeded run repeats.
#[derive(Debug)]
pub(crate) struct Machine {
    pub(super) limits: Limits,
    pub(super) links: BTreeMap<LinkId, Link>,
    pub(super) offers: Offers,
    /// By [`RequestId::claim`].
    pub(super) requests: BTreeMap<RequestId, Request>,
    pub(super) next_request: RequestId,
    pub(super) queues: BTreeMap<Queue, VecDeque<JobId>>,
    /// No timer is due before this. It may be early, never late.
    pub(super) timer: Option<Time>,
    pub(super) outputs: VecDeque<Output>,
}

#[derive(Debug, Default)]
pub(super) struct Lanes {
    pub(super) open: BTreeMap<LaneId, Lane>,
    pub(super) closed: RangeSet,
}

#[derive(Debug, Default)]
pub(super) struct Lane {
    pub(super) sent: u64,
    pub(super) received: u64,
    pub(super) closed_by_peer: bool,
}
