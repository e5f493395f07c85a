//! A data lane: one connection that carries slices both ways.

use std::{io, sync::Arc};

use super::{inbound::Inbound, outbound::Outbound, resources::LaneResources};
use crate::{
    link::Stream,
    memory::cuda::Device,
    os::unless_blocked,
    protocol::{Class, LaneId, LinkId, Slice},
    transport::Driver,
};

pub(super) struct Lane {
    stream: Stream,
    inbound: Inbound,
    outbound: Outbound,
    /// Readiness is edge-triggered: each flag stays up until a call says otherwise.
    pub readable: bool,
    pub writable: bool,
    pub has_work: bool,
}

impl Lane {
    pub fn new(
        link: LinkId,
        lane: LaneId,
        class: Class,
        stream: Stream,
        device: Option<&Arc<Device>>,
    ) -> Self {
        let (inbound, outbound) =
            (Inbound::new(link, lane, device), Outbound::new(link, lane, class, device));
        Self { stream, inbound, outbound, readable: true, writable: true, has_work: true }
    }

    /// The slice that has begun to arrive and not landed.
    pub fn into_unfinished(mut self, driver: &Driver) -> Option<Slice> {
        self.inbound.flush(driver);
        self.inbound.slice
    }

    /// Moves at most one slice each way. True if there may be more to do right away.
    pub fn step(&mut self, resources: &mut LaneResources) -> io::Result<bool> {
        if self.writable && self.has_work {
            match unless_blocked(self.outbound.step(&mut self.stream, resources))? {
                Some(sent) => self.has_work = sent,
                None => {
                    self.writable = false;
                    self.outbound.finish_copies()?;
                }
            }
        }
        if self.readable {
            let received = self.inbound.step(&mut self.stream, resources);
            self.readable = unless_blocked(received)?.is_some();
            if !self.readable {
                self.inbound.flush(&resources.driver);
            }
        }
        Ok(self.readable || (self.writable && self.has_work))
    }
}
