//! Noticing peers and paths that have gone silent.
//!
//! A peer is pinged whenever it has been quiet, which also finds a frozen process or
//! a proxy that has stopped forwarding. For every connection the kernel's own probes are read too.

use std::{collections::HashMap, os::fd::AsFd, sync::Arc, time::Duration};

use super::{Core, link::Link};
use crate::{
    Cause, Error, Result,
    link::Socket,
    os::{
        clock::{self, Time},
        tcp::path_health,
    },
    payload::Runtime,
    protocol::LinkId,
};

/// How often the links are looked at, at the least and with failover.
const LONGEST_TICK: Duration = Duration::from_secs(1);
const FAILOVER_TICK: Duration = Duration::from_millis(100);
/// Only the dialler can move a control connection, and it sees a dead path only when it sends.
const FAILOVER_PING: Duration = Duration::from_millis(300);
/// With failover a connection is given up after this many retransmissions: 0.6 s on a short path.
const FAILOVER_UNANSWERED: u8 = 2;

/// The express worker's timer for looking at the links.
#[derive(Debug, Default)]
pub(super) struct Watchdog {
    /// When it last looked, and how long it then meant to wait.
    last: Option<(Time, Duration)>,
    links: HashMap<LinkId, Liveness>,
}

impl Watchdog {
    /// Looks if that is due, and returns when it is due next.
    pub fn tick(&mut self, core: &Arc<Core>, now: Time) -> Option<Time> {
        let due = |(at, tick): (Time, Duration)| at + clock::nanos(tick);
        if self.last.is_none_or(|last| due(last) <= now) {
            let links = core.links();
            let failover = links.iter().any(|link| link.has_failover);
            let tick = core.context.config.peer_timeout / 10;
            let tick = tick.min(if failover { FAILOVER_TICK } else { LONGEST_TICK });
            let passed = |(at, meant)| Duration::from_nanos(now - at).min(2 * meant);
            let (passed, mut known) =
                (self.last.map_or(Duration::ZERO, passed), std::mem::take(&mut self.links));
            for link in &links {
                let mut liveness = known.remove(&link.info.link).unwrap_or_default();
                match liveness.check(core, link, passed, tick) {
                    Ok(()) => _ = self.links.insert(link.info.link, liveness),
                    Err(error) => core.close_link(link.info.link, error),
                }
            }
            self.last = (!links.is_empty()).then_some((now, tick));
        }
        self.last.map(due)
    }

    /// A new link may need quicker ticks than those so far.
    pub fn tick_now(&mut self) {
        self.last = self.last.map(|(at, tick)| (at, tick.min(FAILOVER_TICK)));
    }
}

/// Times are sums of ticks rather than readings of the clock, so that a pause of this process is
/// not held against the peer.
#[derive(Debug, Default)]
struct Liveness {
    received: u64,
    silent: Duration,
    since_ping: Duration,
}

impl Liveness {
    fn check(
        &mut self,
        core: &Arc<Core>,
        link: &Arc<Link>,
        passed: Duration,
        tick: Duration,
    ) -> Result<()> {
        let timeout = core.context.config.peer_timeout;
        // The last sign of life may be a tick older than our knowledge of it.
        let limit = timeout - tick;
        let silence = || Cause::Silent.peer_lost(format_args!("no answer for {timeout:?}"));

        let received = link.control.received();
        let heard = std::mem::replace(&mut self.received, received) != received;
        self.silent = if heard { Duration::ZERO } else { self.silent + passed };
        self.since_ping += passed;
        if self.silent >= limit {
            let closed = link.control.interruption().filter(|it| it.cause == Cause::ClosedByPeer);
            return Err(closed.map_or_else(silence, Error::PeerLost));
        }
        let probing = link.failover.is_some() && self.since_ping >= FAILOVER_PING;
        if probing || self.silent.min(self.since_ping) >= timeout / 5 {
            self.since_ping = Duration::ZERO;
            link.control.ping().map_err(|error| Error::PeerLost(error.into()))?;
        }

        let lanes = link.lanes.lock().clone();
        if !link.has_failover {
            let mut sockets =
                lanes.into_values().map(|lane| lane.socket).chain([link.control.socket()]);
            let dead = |socket: Socket| {
                let health = path_health(socket.as_fd());
                // One probe is briefly unanswered even on a good path.
                health.unanswered > 1 && health.quiet >= limit
            };
            return if sockets.any(dead) { Err(silence()) } else { Ok(()) };
        }

        let stalled =
            |socket: &Socket| path_health(socket.as_fd()).unanswered >= FAILOVER_UNANSWERED;
        for (&id, _) in lanes.iter().filter(|(_, lane)| stalled(&lane.socket)) {
            link.abandon_lane(core, id, Cause::Silent.peer_lost("no answer on a data lane"));
        }
        let failure = link.control.interruption().map(Error::PeerLost);
        let stall = || Cause::Silent.peer_lost("no answer on the control connection");
        let failure = failure.or_else(|| stalled(&link.control.socket()).then(stall));
        if let Some(failover) = &link.failover {
            failover.repair_if_needed(core, link, failure);
        }
        Ok(())
    }
}
