//! A data lane: one connection that carries slices both ways.

use std::io;

use super::{
    Shared,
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
}

impl Tools {
    pub fn new(zero_copy: bool) -> Self {
        Self { buffer: vec![0; BUFFER_BYTES], pipes: Pipes::new(zero_copy) }
    }
}

#[derive(Debug)]
pub(super) struct Lane {
    link: LinkId,
    stream: Stream,
    inbound: Inbound,
    outbound: Outbound,
    /// Readiness is edge-triggered: each flag stays up until a call says otherwise.
    pub readable: bool,
    pub writable: bool,
    pub has_work: bool,
}

impl Lane {
    pub fn new(link: LinkId, class: Class, stream: Stream) -> Self {
        let (inbound, outbound) = (Inbound::default(), Outbound::new(Queue::Wire(link, class)));
        Self { link, stream, inbound, outbound, readable: true, writable: true, has_work: true }
    }

    /// Moves at most one slice each way. True if there may be more to do right away.
    pub fn step(&mut self, shared: &Shared, tools: &mut Tools) -> io::Result<bool> {
        if self.writable && self.has_work {
            match unless_blocked(self.outbound.step(shared, &mut self.stream, tools))? {
                Some(sent) => self.has_work = sent,
                None => self.writable = false,
            }
        }
        if self.readable {
            let received =
                self.inbound.step(shared, self.link, &mut self.stream, &mut tools.buffer);
            self.readable = unless_blocked(received)?.is_some();
        }
        Ok(self.readable || (self.writable && self.has_work))
    }
}
