//! Simulated connections and worker threads. Each call is one step, so anything can come between.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
};

use super::node::Node;
use crate::{
    layout::Segment,
    protocol::{
        Class, Digest, JobId, LaneId, LinkId, PagePermit, RequestId, Slice, SliceHeader, Time,
        read_frame,
    },
};

pub const LANES: [Class; 3] = [Class::Express, Class::Bulk, Class::Bulk];
/// The control connection, a sender and a receiver for each lane, and the local workers.
pub const ACTORS: usize = 1 + 3 * LANES.len();

enum Payload {
    Copied(Vec<u8>),
    /// Read from the sender's pool only on arrival, as in a one-sided read.
    InPool(Vec<Segment>),
}

/// A slice on its way into the pool.
struct Arrival {
    slice: Slice,
    payload: Payload,
    inside: Option<PagePermit>,
}

/// A lane as its receiving node knows it.
#[derive(Clone, Copy, PartialEq)]
pub enum LaneState {
    Open,
    /// The node will give it up at its thread's next step.
    Closing,
    Lost,
}

/// One direction of a data lane.
pub struct Lane {
    pub id: LaneId,
    pub state: LaneState,
    /// Nothing more arrives.
    pub cut: bool,
    queue: VecDeque<(SliceHeader, Payload)>,
    /// The sending thread, while it is inside an offer's pages.
    reading: Option<(SliceHeader, Slice, PagePermit)>,
}

impl Lane {
    fn new(id: LaneId) -> Self {
        Self { id, state: LaneState::Open, cut: false, queue: VecDeque::new(), reading: None }
    }

    pub fn is_gone(&self) -> bool {
        self.state == LaneState::Lost && self.reading.is_none()
    }
}

/// Everything that flows from one node to another on one link.
#[derive(Default)]
pub struct Direction {
    pub link: LinkId,
    pub from: usize,
    pub to: usize,
    pub failover: bool,
    pub one_host: bool,
    /// On one host, pages that a reader has mapped outlive their process unchanged.
    remains: Option<Vec<u8>>,
    pub control: Vec<u8>,
    pub stalled_until: [Time; ACTORS],
    /// Cut: nothing more arrives. The receiving node finds out later, or not at all.
    pub broken: bool,
    /// Flips a bit in the next slice that has a checksum.
    pub noisy: bool,
    pub lanes: Vec<Lane>,
    arrivals: [Option<Arrival>; 2 * LANES.len()],
}

impl Direction {
    pub fn new(link: LinkId, from: usize, to: usize, one_host: bool) -> Self {
        let lanes = (0..LANES.len() as u32).map(|id| Lane::new(LaneId(id))).collect();
        Self { link, from, to, one_host, lanes, ..Default::default() }
    }

    pub fn renew_lane(&mut self, slot: usize, id: LaneId) {
        self.lanes[slot] = Lane::new(id);
    }

    /// True if a slice was arriving, of which a part may have been written.
    pub fn lose_lane(&mut self, slot: usize, node: &mut Node) -> bool {
        self.lanes[slot].state = LaneState::Lost;
        let unfinished = self.arrivals[slot].take().map(|Arrival { slice, inside, .. }| {
            if let Some(entry) = inside {
                let first = &own_segments(&slice)[..1];
                node.write(slice.work.job.id, first, &vec![0; first[0].len]);
                node.machine.leave(entry);
            }
            slice
        });
        node.machine.lose_lane(self.link, self.lanes[slot].id, unfinished.as_ref());
        unfinished.is_some()
    }

    /// The node whose thread this actor is.
    pub fn owner(&self, actor: usize) -> usize {
        if (1..=LANES.len()).contains(&actor) { self.from } else { self.to }
    }

    pub fn is_writing(&self, id: RequestId) -> bool {
        self.arrivals
            .iter()
            .flatten()
            .any(|arrival| arrival.inside.is_some() && arrival.slice.work.job.id.claim() == id)
    }

    /// The node's threads die with it.
    pub fn forget(&mut self, node: usize, dead: &Node) {
        if self.from == node {
            if self.one_host {
                self.remains.get_or_insert_with(|| dead.memory.clone());
            }
            self.lanes.iter_mut().for_each(|lane| lane.reading = None);
        }
        if self.to == node {
            self.arrivals = Default::default();
        }
    }

    pub fn deliver_message(&mut self, node: &mut Node, now: Time) -> bool {
        let mut rest = &self.control[..];
        let Some(message) = read_frame(&mut rest).unwrap().filter(|_| !self.broken) else {
            return false;
        };
        self.control = rest.to_vec();
        node.machine.handle_message(self.link, message, now).expect("a correct peer");
        true
    }

    pub fn send(&mut self, slot: usize, node: &mut Node, now: Time) -> bool {
        let lane = &mut self.lanes[slot];
        let Some((header, slice, entry)) = lane.reading.take() else {
            lane.reading = node.machine.next_slice_on(self.link, lane.id, LANES[slot], now);
            return lane.reading.is_some();
        };
        let bytes = node.read(&own_segments(&slice));
        let header = SliceHeader { bytes: bytes.len() as u64, ..header };
        lane.queue.push_back((header, Payload::Copied(bytes)));
        let digest = digest(node, &slice);
        node.machine.leave(entry);
        node.machine.finish_slice(&slice, digest, now);
        true
    }

    /// Starts the next slice of a lane, unless its thread is busy.
    pub fn accept(&mut self, lane: usize, node: &mut Node, now: Time) -> bool {
        if self.broken
            || self.arrivals[lane].is_some()
            || self.lanes[lane].cut
            || self.lanes[lane].state != LaneState::Open
        {
            return false;
        }
        let Some((header, payload)) = self.lanes[lane].queue.pop_front() else { return false };
        let slice = node
            .machine
            .accept_slice(self.link, self.lanes[lane].id, &header, now)
            .expect("a correct peer");
        self.arrivals[lane] = slice.map(|slice| Arrival { slice, payload, inside: None });
        true
    }

    pub fn is_idle(&self, thread: usize) -> bool {
        self.arrivals[thread].is_none()
    }

    pub fn begin_read(&mut self, thread: usize, slice: Slice) {
        let mut from = Vec::new();
        slice.work.remote_segments(slice.pieces.clone(), &mut from);
        self.arrivals[thread] =
            Some(Arrival { slice, payload: Payload::InPool(from), inside: None });
    }

    /// Enters the pages in one step, and writes and leaves in the next.
    pub fn land(&mut self, thread: usize, nodes: &mut [Node], now: Time) -> bool {
        let Some(Arrival { slice, payload, inside }) = self.arrivals[thread].take() else {
            return false;
        };
        let job @ JobId { id, .. } = slice.work.job;
        let Some(entry) = inside else {
            let entered = nodes[self.to].machine.enter(job);
            self.arrivals[thread] =
                entered.map(|entry| Arrival { slice, payload, inside: Some(entry) });
            return true;
        };
        let mut bytes = match payload {
            Payload::Copied(bytes) => bytes,
            Payload::InPool(from) => {
                let memory = self.remains.as_ref().unwrap_or(&nodes[self.from].memory);
                // A sender that restarted may have a smaller pool; then there is only garbage.
                let addresses = from.iter().flat_map(|s| s.offset..s.offset + s.len);
                addresses.map(|address| memory.get(address).copied().unwrap_or(0)).collect()
            }
        };
        if slice.work.checksum && std::mem::take(&mut self.noisy) {
            bytes[0] ^= 1;
        }
        let node = &mut nodes[self.to];
        node.write(id, &own_segments(&slice), &bytes);
        let digest = digest(node, &slice);
        node.machine.leave(entry);
        node.machine.finish_slice(&slice, digest, now);
        true
    }
}

fn own_segments(slice: &Slice) -> Vec<Segment> {
    let mut segments = Vec::new();
    slice.work.segments(slice.pieces.clone(), &mut segments);
    segments
}

pub fn digest(node: &Node, slice: &Slice) -> Digest {
    let mut digest = Digest::default();
    for piece in slice.pieces.clone().filter(|_| slice.work.checksum) {
        let mut hasher = DefaultHasher::new();
        let one = Slice { work: slice.work.clone(), pieces: piece..piece + 1 };
        (piece, node.read(&own_segments(&one))).hash(&mut hasher);
        digest.add(slice.work.plan.layer_of(piece), hasher.finish());
    }
    digest
}
