//! Opening and closing links.

use std::{
    io,
    sync::{Arc, OnceLock},
};

use super::{
    EngineRuntime,
    link::{Failover, LaneSocket, Link},
    mailbox::Command,
    peer::PeerInfo,
    state::State,
};
use crate::{
    Cause, Error, Result, Transport,
    link::{self, Control, EngineContext, Established, NewLane},
    log::log,
    os::clock::Time,
    payload::{Driver, Runtime},
    protocol::{LaneId, LinkId, Machine, Message, Slice},
    sync::Mutex,
    transport::{Attached, Feed, Reader},
};

impl EngineRuntime {
    pub fn connect(self: &Arc<Self>, addresses: &[&str]) -> Result<Arc<PeerInfo>> {
        self.check_process()?;
        let link = link::dial(&self.context, &self.transports, &self.handshakes, addresses);
        let peer = link.and_then(|link| self.install(link, false));
        self.context.log.flush();
        peer
    }

    /// Starts serving a link. The accepting side tells the dialling one so.
    pub(super) fn install(
        self: &Arc<Self>,
        link: Established<Attached>,
        accepted: bool,
    ) -> Result<Arc<PeerInfo>> {
        let Established { peer_id, address, mut terms, reader, lanes, token, .. } = link;
        let transport = reader.as_ref().map_or(Transport::Tcp, |it| it.transport);
        let reader = reader.map(|it| it.reader);
        terms.reads = reader.as_ref().map(Reader::read_by);
        if let Some(Reader::Inline(reader)) = &reader {
            terms.directory = reader.directory();
        }
        let has_failover = terms.failover;
        let control = Arc::new(Control::new(link.control, link.control_received, has_failover));
        if accepted {
            control.queue(&Message::Heartbeat);
        }
        let info = self.step(|state, now| {
            if state.shut_down {
                return Err(Error::ShutDown);
            }
            let id = state.next_link;
            state.next_link.0 += 1;
            let info = Arc::new(PeerInfo {
                link: id,
                token,
                id: peer_id,
                address,
                transport,
                leaves_host: link.leaves_host,
                encrypted: link.encrypted,
                has_lanes: !lanes.is_empty(),
                shares_codebook: terms.shares_codebook,
                caller_can_copy: matches!(&reader, Some(Reader::Inline(_)))
                    && self.context.device().is_none(),
                clock_origin: link.peer_clock_origin,
                inbound: terms.inbound.clone(),
                process: self.process,
                closed: OnceLock::new(),
            });
            let link = Arc::new(Link {
                info: info.clone(),
                has_failover,
                control,
                lanes: Mutex::default(),
                liveness: Mutex::default(),
                failover: link.redial.map(|redial| Failover::new(redial, lanes.len())),
            });
            state.machine.open_link(id, terms, now);
            for (slot, lane) in lanes.into_iter().enumerate() {
                self.add_lane(state, &link, LaneId(slot as u32), slot, lane);
            }
            self.mailboxes.control().post(Command::AddControl(id, link.control.clone()));
            state.links.insert(id, link);
            state.readers.extend(reader.clone().map(|reader| (id, reader)));
            Ok(info)
        })?;
        if let Some(Reader::Queued(reader)) = reader {
            reader.start(Feed::new(self.driver(), info.link));
        }
        self.mailboxes.wake();
        self.metrics.count_link();
        let encrypted = info.encrypted;
        log!(self.context.log, INFO, peer = %address, id = %format_args!("{peer_id:032x}"), %transport, encrypted, "connected");
        Ok(info)
    }

    /// Hands a lane to its worker. Then wake the mailboxes.
    pub(super) fn add_lane(
        &self,
        state: &mut State,
        link: &Link,
        id: LaneId,
        slot: usize,
        lane: NewLane,
    ) {
        let NewLane { stream, address } = lane;
        if state.machine.open_lane(link.info.link, id) {
            link.lanes
                .lock()
                .insert(id, LaneSocket { socket: stream.socket.clone(), slot, address });
            let command = Command::AddLane(link.info.link, id, stream);
            self.mailboxes.for_lane(link.info.token, slot).post(command);
        }
    }

    pub(super) fn link(&self, id: LinkId) -> Option<Arc<Link>> {
        self.step(|state, _| state.links.get(&id).cloned())
    }

    pub(super) fn links(&self) -> Vec<Arc<Link>> {
        self.step(|state, _| state.links.values().cloned().collect())
    }

    pub fn disconnect(&self, peer: &PeerInfo) {
        if self.process.is_current() {
            self.close_link(peer.link, Cause::ClosedHere.peer_lost("this side closed the link"));
        }
    }

    pub(super) fn lose(&self, link: LinkId, cause: io::Error) {
        self.close_link(link, Error::PeerLost(cause.into()));
    }

    /// The open links, oldest first.
    pub fn peers(&self) -> Vec<Arc<PeerInfo>> {
        let links = if self.process.is_current() { self.links() } else { Vec::new() };
        links.iter().map(|link| link.info.clone()).collect()
    }

    pub(super) fn driver(self: &Arc<Self>) -> Driver {
        Driver(self.clone())
    }
}

impl Runtime for EngineRuntime {
    fn context(&self) -> &EngineContext {
        &self.context
    }

    fn with_machine(&self, input: &mut dyn FnMut(&mut Machine, Time)) {
        self.step(|state, now| input(&mut state.machine, now));
    }

    fn close_link(&self, link: LinkId, error: Error) {
        let closed = self.step(|state, _| {
            let closed = state.links.remove(&link)?;
            closed.info.closed.get_or_init(|| error.clone());
            state.machine.close_link(link, &error);
            Some((closed, state.readers.remove(&link)))
        });
        let Some((closed, reader)) = closed else { return };
        let _ = closed.control.flush(); // The last `Done` may still be queued.
        closed.control.shut_down();
        closed.lanes.lock().clear();
        self.mailboxes.send_to_all(|| Command::Close(link));
        if let Some(Reader::Queued(reader)) = &reader {
            reader.wake();
        }
        let peer = closed.info.address;
        log!(self.context.log, INFO, %peer, %error, "disconnected");
        // Unmapping many gigabytes takes a while, and closing a GPU's handle waits for the GPU.
        self.mailboxes.for_lane(0, 1).post(Command::Dispose(Box::new(reader)));
        self.mailboxes.wake();
    }

    fn lane_failed(&self, id: LinkId, lane: LaneId, unfinished: Option<Slice>, cause: io::Error) {
        let Some(link) = self.link(id) else { return };
        let error = Error::PeerLost(cause.into());
        if link.has_failover
            && !matches!(error.root_cause(), Cause::ProtocolViolation | Cause::Other)
        {
            self.abandon_lane(&link, lane, error);
            self.step(|state, _| state.machine.lose_lane(id, lane, unfinished.as_ref()));
        } else {
            // The control worker closes the link, after reading what the peer said before it left.
            self.mailboxes.send_to_control(Command::LaneFailed(id, error));
        }
    }
}
