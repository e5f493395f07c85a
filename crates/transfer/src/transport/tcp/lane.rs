//! A data lane: one connection that carries slices both ways.

use std::io;

use super::{inbound::Inbound, outbound::Outbound};
use crate::{
    link::Stream,
    os::unless_blocked,
    payload::{Buffers, Driver, Sink, Source},
    protocol::{Class, LaneId, LinkId, Slice},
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
    pub fn new(link: LinkId, lane: LaneId, class: Class, stream: Stream, driver: &Driver) -> Self {
        let inbound = Inbound::new(Sink::new(link, lane, driver));
        let outbound = Outbound::new(Source::new(link, lane, class, driver));
        Self { stream, inbound, outbound, readable: true, writable: true, has_work: true }
    }

    /// The slice that has begun to arrive and not landed.
    pub fn into_unfinished(self, driver: &Driver) -> Option<Slice> {
        self.inbound.sink.into_unfinished(driver)
    }

    /// Moves at most one slice each way. True if there may be more to do right away.
    pub fn step(&mut self, buffers: &mut Buffers) -> io::Result<bool> {
        if self.writable && self.has_work {
            match unless_blocked(self.outbound.step(&mut self.stream, buffers))? {
                Some(sent) => self.has_work = sent,
                None => {
                    self.writable = false;
                    self.outbound.source.pause()?;
                }
            }
        }
        if self.readable {
            let received = self.inbound.step(&mut self.stream, buffers);
            self.readable = unless_blocked(received)?.is_some();
            if !self.readable {
                self.inbound.sink.pause(&buffers.driver);
            }
        }
        Ok(self.readable || (self.writable && self.has_work))
    }
}
