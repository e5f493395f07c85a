//! A data lane: one connection that carries slices both ways.

use std::io;

use super::{
    Shared,
    coder::Coder,
    inbound::Inbound,
    outbound::{Outbound, Pipes},
    unless_blocked,
};
use crate::{
    net::Stream,
    protocol::{Class, LinkId, Queue},
};

/// Encrypted and discarded payload passes through a buffer of this size.
const BUFFER_BYTES: usize = 64 << 10;

/// What the lanes of one worker share.
#[derive(Debug)]
pub(super) struct Tools {
    pub buffer: Vec<u8>,
    pub pipes: Pipes,
    pub coder: Coder,
}

impl Tools {
    pub fn new(zero_copy: bool) -> Self {
        Self {
            buffer: vec![0; BUFFER_BYTES],
            pipes: Pipes::new(zero_copy),
            coder: Coder::default(),
        }
    }
}

#[derive(Debug)]
pub(super) struct Lane {
    link: LinkId,
    stream: Stream,
    inbound: Inbound,
    outbound: Outbound,
    failed: bool,
    /// Readiness is edge-triggered: each flag stays up until a call says otherwise.
    pub readable: bool,
    pub writable: bool,
    pub has_work: bool,
}

impl Lane {
    pub fn new(link: LinkId, class: Class, stream: Stream) -> Self {
        let (inbound, outbound) = (Inbound::new(), Outbound::new(Queue::Wire(link, class)));
        Self {
            link,
            stream,
            inbound,
            outbound,
            failed: false,
            readable: true,
            writable: true,
            has_work: true,
        }
    }

    /// Moves at most one slice each way. True if there may be more to do right away.
    pub fn step(&mut self, shared: &Shared, tools: &mut Tools) -> bool {
        // After an error the stream's framing is lost, so nothing more may be made of it.
        !self.failed
            && self.try_step(shared, tools).unwrap_or_else(|error| {
                self.failed = true;
                shared.lose_lane(self.link, error);
                false
            })
    }

    fn try_step(&mut self, shared: &Shared, tools: &mut Tools) -> io::Result<bool> {
        if self.writable && self.has_work {
            match unless_blocked(self.outbound.step(shared, &mut self.stream, tools))? {
                Some(sent) => self.has_work = sent,
                None => self.writable = false,
            }
        }
        if self.readable {
            let received = self.inbound.step(shared, self.link, &mut self.stream, tools);
            self.readable = unless_blocked(received)?.is_some();
        }
        Ok(self.readable || (self.writable && self.has_work))
    }
}
