//! An open link's connections.

use std::{collections::BTreeMap, sync::Arc};

use super::{Core, core::State, failover::Failover, mailbox::Command, peer::PeerInfo};
use crate::{
    Error,
    link::{Control, NewLane, Socket},
    protocol::LaneId,
    sync::Mutex,
};

pub(super) struct Link {
    pub info: Arc<PeerInfo>,
    /// Whether it outlives the loss of single connections.
    pub has_failover: bool,
    pub control: Arc<Control>,
    /// The lanes in use. Each one's worker owns its stream.
    pub lanes: Mutex<BTreeMap<LaneId, LaneSocket>>,
    /// On the dialling side of a link with failover.
    pub failover: Option<Failover>,
}

#[derive(Clone)]
pub(super) struct LaneSocket {
    pub socket: Socket,
    /// 0 for the express lane. A lane that replaces another takes its slot.
    pub slot: usize,
    /// Which of the peer's addresses it goes to, on the dialling side.
    pub address: usize,
}

impl Link {
    /// Hands a lane to its worker. Then wake the mailboxes.
    pub fn add_lane(&self, core: &Core, state: &mut State, id: LaneId, slot: usize, lane: NewLane) {
        let NewLane { stream, address } = lane;
        if state.machine.open_lane(self.info.link, id) {
            let socket = stream.socket.clone();
            self.lanes.lock().insert(id, LaneSocket { socket, slot, address });
            let command = Command::AddLane(self.info.link, id, stream);
            core.mailboxes.for_lane(self.info.token, slot).post(command);
        }
    }

    /// Gives up a lane that has failed, and with it the others on the same address.
    pub fn abandon_lane(&self, core: &Core, id: LaneId, error: Error) {
        let Some(lane) = self.lanes.lock().get(&id).cloned() else { return };
        match &self.failover {
            Some(failover) => failover.abandon_address(core, self, lane.address, error),
            None => self.close_lanes(core, |other, _| other == id),
        }
    }

    pub fn close_lanes(&self, core: &Core, which: impl Fn(LaneId, &LaneSocket) -> bool) {
        let closed: Vec<_> =
            self.lanes.lock().extract_if(.., |&id, lane| which(id, lane)).collect();
        for (id, lane) in closed {
            // Its unsent bytes are dropped, rather than hold pages until the path returns.
            let _ = socket2::SockRef::from(&**lane.socket).set_linger(Some(Default::default()));
            core.mailboxes.send_to_all(|| Command::CloseLane(self.info.link, id));
        }
    }
}
