//! The two-sided transport: the sender writes slices to data lanes.

mod inbound;
mod lane;
mod outbound;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use lane::Lane;

use super::Lanes;
use crate::{
    Cause,
    link::Stream,
    payload::{Buffers, Driver},
    protocol::{Class, LaneId, LinkId},
};

pub(super) struct TcpLanes {
    class: Class,
    lanes: BTreeMap<(LinkId, LaneId), Lane>,
    /// The lanes that may be able to make progress.
    active: BTreeSet<(LinkId, LaneId)>,
    buffers: Buffers,
}

impl TcpLanes {
    pub fn new(driver: Driver, class: Class) -> Self {
        Self {
            class,
            lanes: BTreeMap::new(),
            active: BTreeSet::new(),
            buffers: Buffers::new(driver),
        }
    }

    /// After an error the stream's framing is lost, so nothing more may be made of it.
    fn fail(&mut self, link: LinkId, id: LaneId, error: io::Error) {
        if let Some(lane) = self.lanes.remove(&(link, id)) {
            let unfinished = lane.into_unfinished(&self.buffers.driver);
            self.buffers.driver.0.lane_failed(link, id, unfinished, error);
        }
    }
}

impl Lanes for TcpLanes {
    fn add(&mut self, link: LinkId, lane: LaneId, stream: Stream) {
        self.lanes
            .insert((link, lane), Lane::new(link, lane, self.class, stream, &self.buffers.driver));
        self.active.insert((link, lane));
    }

    fn remove(&mut self, link: LinkId) {
        self.lanes.retain(|key, _| key.0 != link);
    }

    fn close(&mut self, link: LinkId, lane: LaneId) {
        self.fail(link, lane, Cause::Silent.io_error("no answer on a data lane"));
    }

    fn socket_ready(&mut self, link: LinkId, id: LaneId, readable: bool, writable: bool) {
        if let Some(lane) = self.lanes.get_mut(&(link, id)) {
            lane.readable |= readable;
            lane.writable |= writable;
            self.active.insert((link, id));
        }
    }

    fn wake(&mut self, link: LinkId) {
        for (&key, lane) in self.lanes.range_mut((link, LaneId(0))..=(link, LaneId(u32::MAX))) {
            lane.has_work = true;
            self.active.insert(key);
        }
    }

    fn take_turns(&mut self) {
        let (Self { lanes, active, buffers, .. }, mut failed) = (&mut *self, Vec::new());
        active.retain(|key| {
            let more = lanes.get_mut(key).map_or(Ok(false), |lane| lane.step(buffers));
            more.map_err(|error| failed.push((*key, error))).unwrap_or(false)
        });
        failed.into_iter().for_each(|((link, id), error)| self.fail(link, id, error));
    }

    fn has_work(&self) -> bool {
        !self.active.is_empty()
    }
}
