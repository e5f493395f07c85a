//! One link's connections and their health. `links`, `liveness` and `failover` change them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::peer::PeerInfo;
use crate::{
    link::{Control, Redial, Socket},
    os::clock::{self, Time},
    protocol::LaneId,
    sync::Mutex,
};

/// An open link's resources.
pub(super) struct Link {
    pub info: Arc<PeerInfo>,
    /// Whether it outlives the loss of single connections.
    pub has_failover: bool,
    pub control: Arc<Control>,
    /// The lanes in use. Each one's worker owns its stream.
    pub lanes: Mutex<BTreeMap<LaneId, LaneSocket>>,
    pub liveness: Mutex<Liveness>,
    /// On the dialling side of a link with failover.
    pub failover: Option<Failover>,
}

#[derive(Clone)]
pub(super) struct LaneSocket {
    pub socket: Socket,
    /// 0 for the express lane. A lane that replaces another takes its slot.
    pub slot: usize,
    /// Which of the peer's addresses it goes to, on the dialling side.
    pub address: usize,
}

/// How often an address that is down is tried again, while others work.
pub(super) const RETRY: Time = 1_000_000_000;

pub(super) struct Failover {
    pub(super) redial: Redial,
    pub(super) slots: usize,
    pub(super) state: Mutex<Repairs>,
}

pub(super) struct Repairs {
    /// When each address last failed, unless it has worked since.
    pub(super) failed_at: Vec<Option<Time>>,
    pub(super) control_address: usize,
    pub(super) control_failed: bool,
    pub(super) attempts: u32,
    pub(super) next_lane: u32,
    /// Whether a thread is at work. Dialling blocks, so it cannot be a worker's.
    pub(super) running: bool,
}

impl Failover {
    pub fn new(redial: Redial, slots: usize) -> Self {
        let state = Repairs {
            failed_at: redial.unreachable.iter().map(|down| down.then(clock::now)).collect(),
            control_address: redial.control_address,
            control_failed: false,
            attempts: 0,
            next_lane: slots as u32,
            running: false,
        };
        Self { redial, slots, state: Mutex::new(state) }
    }

    /// All addresses from `first` on, but those that failed last.
    pub(super) fn healthiest_first(&self, first: usize) -> Vec<usize> {
        let (state, count) = (self.state.lock(), self.redial.addresses.len());
        let mut addresses: Vec<_> = (first..first + count).map(|at| at % count).collect();
        addresses.sort_by_key(|&at| state.failed_at[at]);
        addresses
    }

    /// The addresses to try for a slot: any if it is empty, and its own if its lane is elsewhere.
    pub(super) fn candidates(&self, link: &Link, slot: usize) -> Vec<usize> {
        let home = self.redial.home_address(slot);
        let at = link.lanes.lock().values().find(|lane| lane.slot == slot).map(|lane| lane.address);
        let rested = self.state.lock().failed_at[home].is_none_or(|at| clock::now() >= at + RETRY);
        match at {
            None => self.healthiest_first(home),
            Some(at) => Vec::from_iter((at != home && rested).then_some(home)),
        }
    }
}

/// Times are sums of ticks rather than readings of the clock, so that a pause of this process is
/// not held against the peer.
#[derive(Debug, Default)]
pub(super) struct Liveness {
    pub(super) received: u64,
    pub(super) silent: Duration,
    pub(super) since_ping: Duration,
    pub(super) interrupted: Duration,
}
