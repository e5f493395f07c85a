//! Keeping a link up while some of the peer's addresses are down.
//!
//! The dialling side moves the connections of a failed address to one that works, and moves lanes
//! back when their own address answers again. The accepting side only lets them in.

use std::{io, sync::Arc, thread};

use super::{Core, link::Link, mailbox::Command};
use crate::{
    Cause, Error,
    link::Redial,
    log::log,
    os::clock::{self, Time},
    payload::Runtime,
    protocol::LaneId,
    sync::Mutex,
};

/// How often an address that is down is tried again, while others work.
const RETRY: Time = 1_000_000_000;

pub(super) struct Failover {
    redial: Redial,
    slots: usize,
    state: Mutex<Repairs>,
}

struct Repairs {
    /// When each address last failed, unless it has worked since.
    failed_at: Vec<Option<Time>>,
    control_address: usize,
    attempts: u32,
    next_lane: u32,
    /// Whether a thread is at work. Dialling blocks, so it cannot be a worker's.
    running: bool,
}

impl Failover {
    pub fn new(redial: Redial, slots: usize) -> Self {
        let state = Repairs {
            failed_at: redial.unreachable.iter().map(|down| down.then(clock::now)).collect(),
            control_address: redial.control_address,
            attempts: 0,
            next_lane: slots as u32,
            running: false,
        };
        Self { redial, slots, state: Mutex::new(state) }
    }

    pub fn abandon_address(&self, core: &Core, link: &Link, at: usize, error: Error) {
        let is_news = self.state.lock().failed_at[at].replace(clock::now()).is_none();
        // A peer that leaves closes its connections too.
        if is_news && error.root_cause() != Cause::ClosedByPeer {
            let address = self.redial.addresses[at].clone();
            log!(core.context.log, WARN, address, %error, "one of the peer's addresses is down");
        }
        link.close_lanes(core, |_, lane| lane.address == at);
    }

    /// `control_failure` is what is wrong with the control connection, if anything.
    pub fn repair_if_needed(
        &self,
        core: &Arc<Core>,
        link: &Arc<Link>,
        control_failure: Option<Error>,
    ) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.running, true) {
            return;
        }
        let (control_failed, control_address) = (control_failure.is_some(), state.control_address);
        drop(state);
        if let Some(error) = control_failure {
            self.abandon_address(core, link, control_address, error);
        }
        let needed =
            control_failed || (0..self.slots).any(|slot| !self.candidates(link, slot).is_empty());
        let (core, link) = (core.clone(), link.clone());
        let repair = move || {
            let Some(failover) = &link.failover else { return };
            core.catch_panic(|| {
                if !control_failed || failover.move_control(&core, &link) {
                    failover.fill_slots(&core, &link);
                }
            });
            failover.state.lock().running = false;
        };
        // If no thread can be had, the next tick tries again.
        if !needed || thread::Builder::new().name("kvferry-redial".into()).spawn(repair).is_err() {
            self.state.lock().running = false;
        }
    }

    fn move_control(&self, core: &Core, link: &Link) -> bool {
        let (id, mut refused_everywhere) = (link.info.link, true);
        for at in self.healthiest_first(0) {
            let attempt = {
                let mut state = self.state.lock();
                state.attempts += 1;
                state.attempts
            };
            let result = self.redial.resume(&core.context, at, &link.control, attempt);
            if self.note_outcome(core, at, &result) {
                self.state.lock().control_address = at;
                core.mailboxes.send_to_control(Command::AddControl(id, link.control.clone()));
                return true;
            }
            let cause = result.err().map(|error| Cause::of(&error));
            refused_everywhere &= matches!(
                cause,
                Some(Cause::WrongEngine | Cause::Os(io::ErrorKind::ConnectionRefused))
            );
        }
        if refused_everywhere {
            core.close_link(id, Cause::ClosedByPeer.peer_lost("it closed the connection"));
        }
        false
    }

    fn fill_slots(&self, core: &Core, link: &Link) {
        for slot in 0..self.slots {
            let candidates = self.candidates(link, slot);
            let open = || link.info.check_open().is_ok();
            let filled =
                candidates.iter().any(|&at| open() && self.fill_slot(core, link, slot, at));
            if !filled && candidates.len() > 1 {
                return; // No address works.
            }
        }
    }

    fn fill_slot(&self, core: &Core, link: &Link, slot: usize, at: usize) -> bool {
        let result = self.redial.rejoin(&core.context, at, slot, || {
            let mut state = self.state.lock();
            state.next_lane += 1;
            LaneId(state.next_lane - 1)
        });
        let works = self.note_outcome(core, at, &result);
        if let Ok((id, lane)) = result {
            link.close_lanes(core, |_, lane| lane.slot == slot);
            core.step(|state, _| link.add_lane(core, state, id, slot, lane));
            core.mailboxes.wake();
        }
        works
    }

    /// True if the address works.
    fn note_outcome<T>(&self, core: &Core, at: usize, result: &io::Result<T>) -> bool {
        let failed_at = result.is_err().then(clock::now);
        let had_failed = std::mem::replace(&mut self.state.lock().failed_at[at], failed_at);
        if result.is_ok() && had_failed.is_some() {
            let address = self.redial.addresses[at].clone();
            log!(core.context.log, INFO, address, "one of the peer's addresses is up again");
        }
        result.is_ok()
    }

    /// All addresses from `first` on, but those that failed last.
    fn healthiest_first(&self, first: usize) -> Vec<usize> {
        let (state, count) = (self.state.lock(), self.redial.addresses.len());
        let mut addresses: Vec<_> = (first..first + count).map(|at| at % count).collect();
        addresses.sort_by_key(|&at| state.failed_at[at]);
        addresses
    }

    /// The addresses to try for a slot: any if it is empty, and its own if its lane is elsewhere.
    fn candidates(&self, link: &Link, slot: usize) -> Vec<usize> {
        let home = self.redial.home_address(slot);
        let at = link.lanes.lock().values().find(|lane| lane.slot == slot).map(|lane| lane.address);
        let rested = self.state.lock().failed_at[home].is_none_or(|at| clock::now() >= at + RETRY);
        match at {
            None => self.healthiest_first(home),
            Some(at) => Vec::from_iter((at != home && rested).then_some(home)),
        }
    }
}
