//! Noticing peers and paths that have gone silent.
//!
//! A peer is pinged whenever it has been quiet, which also finds a frozen process or
//! a proxy that has stopped forwarding. For every connection the kernel's own probes are read too.

use std::{os::fd::AsFd, sync::Arc, time::Duration};

use super::{EngineRuntime, link::Link};
use crate::{
    Cause, Error, Result,
    link::Socket,
    os::{
        clock::{self, Time},
        tcp::path_health,
    },
    payload::Runtime,
};

/// How often the links are looked at, at the least and with failover.
const LONGEST_TICK: Duration = Duration::from_secs(1);
const FAILOVER_TICK: Duration = Duration::from_millis(100);
/// Only the dialler can move a control connection, and it sees a dead path only when it sends.
const FAILOVER_PING: Duration = Duration::from_millis(300);
/// With failover a connection is given up after this many retransmissions: 0.6 s on a short path.
const FAILOVER_UNANSWERED: u8 = 2;
/// How long a link waits for a new control connection after its own has closed.
const RESUME_PATIENCE: Duration = Duration::from_secs(3);

/// The express worker's timer for looking at the links.
#[derive(Debug, Default)]
pub(super) struct Watchdog {
    /// When it last looked, and how long it then meant to wait.
    last: Option<(Time, Duration)>,
}

impl Watchdog {
    /// Looks if that is due, and returns when it is due next.
    pub fn tick(&mut self, runtime: &Arc<EngineRuntime>, now: Time) -> Option<Time> {
        let due = |(at, tick): (Time, Duration)| at + clock::nanos(tick);
        if self.last.is_none_or(|last| due(last) <= now) {
            let links = runtime.links();
            let failover = links.iter().any(|link| link.has_failover);
            let tick = runtime.context.config.peer_timeout / 10;
            let tick = tick.min(if failover { FAILOVER_TICK } else { LONGEST_TICK });
            let passed = |(at, meant)| Duration::from_nanos(now - at).min(2 * meant);
            for link in &links {
                if let Err(error) =
                    runtime.check_liveness(link, self.last.map_or(Duration::ZERO, passed), tick)
                {
                    runtime.close_link(link.info.link, error);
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

impl EngineRuntime {
    fn check_liveness(
        self: &Arc<Self>,
        link: &Arc<Link>,
        passed: Duration,
        tick: Duration,
    ) -> Result<()> {
        let timeout = self.context.config.peer_timeout;
        // The last sign of life may be a tick older than our knowledge of it.
        let (limit, mut liveness) = (timeout - tick, link.liveness.lock());
        let silence = || Cause::Silent.peer_lost(format_args!("no answer for {timeout:?}"));

        let received = link.control.received();
        let heard = std::mem::replace(&mut liveness.received, received) != received;
        liveness.silent = if heard { Duration::ZERO } else { liveness.silent + passed };
        liveness.since_ping += passed;
        if liveness.silent >= limit {
            return Err(silence());
        }
        let probing = link.failover.is_some() && liveness.since_ping >= FAILOVER_PING;
        if probing || liveness.silent.min(liveness.since_ping) >= timeout / 5 {
            liveness.since_ping = Duration::ZERO;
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
            self.abandon_lane(link, id, Cause::Silent.peer_lost("no answer on a data lane"));
        }
        let interruption = link.control.interruption();
        liveness.interrupted =
            interruption.as_ref().map_or(Duration::ZERO, |_| liveness.interrupted + passed);
        let failure = interruption.map(Error::PeerLost);
        if let Some(error) = failure.as_ref().filter(|it| it.root_cause() == Cause::ClosedByPeer) {
            // A peer that has left has closed its lanes as well.
            let left = link.info.has_lanes && lanes.is_empty();
            if left || liveness.interrupted >= RESUME_PATIENCE {
                return Err(error.clone());
            }
        }
        let stall = || Cause::Silent.peer_lost("no answer on the control connection");
        self.repair_if_needed(
            link,
            failure.or_else(|| stalled(&link.control.socket()).then(stall)),
        );
        Ok(())
    }
}
