//! Keeping a link up while some of the peer's addresses are down.
//!
//! The dialling side moves the connections of a failed address to one that works, and moves lanes
//! back when their own address answers again. The accepting side lets them in.

use std::{io, sync::Arc, thread};

use super::{
    EngineRuntime,
    link::{Failover, LaneSocket, Link},
    mailbox::Command,
};
use crate::{
    Cause, Error,
    config::MAX_LANES,
    link::{Rejoining, Resuming},
    log::log,
    os::clock,
    payload::Runtime,
    protocol::LaneId,
};

/// Leaves room for every lane to be replaced while the old one is still open.
const MAX_OPEN_LANES: usize = 4 * (1 + MAX_LANES);

/// The dialling side.
impl EngineRuntime {
    /// Gives up a lane that has failed, and with it the others on the same address.
    pub(super) fn abandon_lane(&self, link: &Link, id: LaneId, error: Error) {
        let Some(lane) = link.lanes.lock().get(&id).cloned() else { return };
        match &link.failover {
            Some(failover) => self.abandon_address(link, failover, lane.address, error),
            None => self.close_lanes(link, |other, _| other == id),
        }
    }

    fn abandon_address(&self, link: &Link, failover: &Failover, at: usize, error: Error) {
        let is_news = failover.state.lock().failed_at[at].replace(clock::now()).is_none();
        // A peer that leaves closes its connections too.
        if is_news && error.root_cause() != Cause::ClosedByPeer {
            let address = failover.redial.addresses[at].clone();
            log!(self.context.log, WARN, address, %error, "one of the peer's addresses is down");
        }
        self.close_lanes(link, |_, lane| lane.address == at);
    }

    fn close_lanes(&self, link: &Link, which: impl Fn(LaneId, &LaneSocket) -> bool) {
        let closed: Vec<_> =
            link.lanes.lock().extract_if(.., |&id, lane| which(id, lane)).collect();
        for (id, lane) in closed {
            // Its unsent bytes are dropped, rather than hold pages until the path returns.
            let _ = socket2::SockRef::from(&**lane.socket).set_linger(Some(Default::default()));
            self.mailboxes.send_to_all(|| Command::CloseLane(link.info.link, id));
        }
    }

    /// `control_failure` is what is wrong with the control connection, if anything.
    pub(super) fn repair_if_needed(
        self: &Arc<Self>,
        link: &Arc<Link>,
        control_failure: Option<Error>,
    ) {
        let Some(failover) = &link.failover else { return };
        let mut state = failover.state.lock();
        if std::mem::replace(&mut state.running, true) {
            return;
        }
        state.control_failed = control_failure.is_some();
        let (control_failed, control_address) = (state.control_failed, state.control_address);
        drop(state);
        if let Some(error) = control_failure {
            self.abandon_address(link, failover, control_address, error);
        }
        let needed = control_failed
            || (0..failover.slots).any(|slot| !failover.candidates(link, slot).is_empty());
        let (runtime, ours) = (self.clone(), link.clone());
        let repair = move || {
            let Some(failover) = &ours.failover else { return };
            runtime.catch_panic(|| runtime.repair(&ours, failover));
            failover.state.lock().running = false;
        };
        // If no thread can be had, the next tick tries again.
        if !needed || thread::Builder::new().name("kvferry-redial".into()).spawn(repair).is_err() {
            failover.state.lock().running = false;
        }
    }

    fn repair(&self, link: &Link, failover: &Failover) {
        if failover.state.lock().control_failed && !self.move_control(link, failover) {
            return;
        }
        for slot in 0..failover.slots {
            let candidates = failover.candidates(link, slot);
            let open = || link.info.check_open().is_ok();
            let filled =
                candidates.iter().any(|&at| open() && self.fill_slot(link, failover, slot, at));
            if !filled && candidates.len() > 1 {
                return; // No address works.
            }
        }
    }

    fn move_control(&self, link: &Link, failover: &Failover) -> bool {
        let (id, mut refused_everywhere) = (link.info.link, true);
        for at in failover.healthiest_first(0) {
            let attempt = {
                let mut state = failover.state.lock();
                state.attempts += 1;
                state.attempts
            };
            let result = failover.redial.resume(&self.context, at, &link.control, attempt);
            if self.note_outcome(failover, at, &result) {
                failover.state.lock().control_address = at;
                self.mailboxes.send_to_control(Command::AddControl(id, link.control.clone()));
                return true;
            }
            let cause = result.err().map(|error| Cause::of(&error));
            refused_everywhere &= matches!(
                cause,
                Some(Cause::WrongEngine | Cause::Os(io::ErrorKind::ConnectionRefused))
            );
        }
        if refused_everywhere {
            self.close_link(id, Cause::ClosedByPeer.peer_lost("it closed the connection"));
        }
        false
    }

    fn fill_slot(&self, link: &Link, failover: &Failover, slot: usize, at: usize) -> bool {
        let result = failover.redial.rejoin(&self.context, at, slot, || {
            let mut state = failover.state.lock();
            state.next_lane += 1;
            LaneId(state.next_lane - 1)
        });
        let works = self.note_outcome(failover, at, &result);
        if let Ok((id, lane)) = result {
            self.close_lanes(link, |_, lane| lane.slot == slot);
            self.step(|state, _| self.add_lane(state, link, id, slot, lane));
            self.mailboxes.wake();
        }
        works
    }

    /// True if the address works.
    fn note_outcome<T>(&self, failover: &Failover, at: usize, result: &io::Result<T>) -> bool {
        let failed_at = result.is_err().then(clock::now);
        let had_failed = std::mem::replace(&mut failover.state.lock().failed_at[at], failed_at);
        if result.is_ok() && had_failed.is_some() {
            let address = failover.redial.addresses[at].clone();
            log!(self.context.log, INFO, address, "one of the peer's addresses is up again");
        }
        result.is_ok()
    }
}

/// The accepting side.
impl EngineRuntime {
    fn link_with_failover(&self, token: u128) -> Option<Arc<Link>> {
        let accepted = |link: &Arc<Link>| link.has_failover && link.failover.is_none();
        self.links().into_iter().find(|link| link.info.token == token && accepted(link))
    }

    pub(super) fn admit_lane(&self, rejoining: Rejoining) -> io::Result<()> {
        let link = self.link_with_failover(rejoining.token);
        let link = link.filter(|link| link.lanes.lock().len() < MAX_OPEN_LANES);
        let (id, slot) = (rejoining.lane, rejoining.slot.min(MAX_LANES));
        let lane = rejoining.reply(link.is_some())?;
        if let Some(link) = link {
            self.step(|state, _| self.add_lane(state, &link, id, slot, lane));
            self.mailboxes.wake();
        }
        Ok(())
    }

    pub(super) fn admit_control(&self, resuming: Resuming) -> io::Result<()> {
        let link = self.link_with_failover(resuming.token);
        if let (true, Some(link)) = (resuming.reply(link.as_ref().map(|it| &*it.control))?, &link) {
            let command = Command::AddControl(link.info.link, link.control.clone());
            self.mailboxes.send_to_control(command);
        }
        Ok(())
    }
}
