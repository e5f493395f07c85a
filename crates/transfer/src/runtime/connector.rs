//! Turns connections into links.

use std::{
    io,
    sync::{Arc, OnceLock},
    thread,
};

use super::{Core, failover::Failover, link::Link, mailbox::Command, peer::PeerInfo};
use crate::{
    Cause, Error, Result, Transport,
    config::MAX_LANES,
    link::{self, Answer, Control, Established, Handshakes, Rejoining, Resuming, Socket},
    log::log,
    protocol::{LaneId, Message},
    sync::Mutex,
    transport::{Attached, Feed, Reader, Transports},
};

/// Leaves room for every lane to be replaced while the old one is still open.
const MAX_OPEN_LANES: usize = 4 * (1 + MAX_LANES);
const MAX_HANDSHAKES: usize = 1024;

pub(crate) struct Connector {
    pub core: Arc<Core>,
    pub(super) transports: Transports,
    handshakes: Handshakes,
    /// Each accepted connection holds a clone during its handshake, which counts them.
    tally: Arc<()>,
}

impl Connector {
    pub(super) fn new(core: Arc<Core>, transports: Transports) -> Self {
        Self { core, transports, handshakes: Handshakes::default(), tally: Arc::default() }
    }

    pub fn connect(&self, addresses: &[&str]) -> Result<Arc<PeerInfo>> {
        self.core.check_process()?;
        let link = link::dial(&self.core.context, &self.transports, &self.handshakes, addresses);
        let peer = link.and_then(|link| self.install(link, false));
        self.core.context.log.flush();
        peer
    }

    /// Answers a connection. Its handshake blocks, so it gets a short-lived thread.
    pub fn accept(self: &Arc<Self>, socket: Socket) -> io::Result<()> {
        if Arc::strong_count(&self.tally) > MAX_HANDSHAKES {
            return Err(Cause::Exhausted.io_error("too many handshakes are unfinished"));
        }
        let (connector, tally) = (self.clone(), self.tally.clone());
        let answer = move || {
            connector.answer(socket);
            drop(tally);
        };
        thread::Builder::new().name("kvferry-accept".into()).spawn(answer).map(drop)
    }

    fn answer(&self, socket: Socket) {
        let Ok(peer) = socket.peer_addr() else { return }; // It has left already.
        let answer = link::answer(&self.core.context, &self.transports, &self.handshakes, socket);
        let served = answer.and_then(|answer| match answer {
            Answer::Link(link) => {
                // This fails only when the engine is going away.
                let _ = self.install(link, true);
                Ok(())
            }
            Answer::Lane => Ok(()),
            Answer::Rejoin(lane) => self.admit_lane(lane),
            Answer::Resume(control) => self.admit_control(control),
        });
        if let Err(error) = served {
            log!(self.core.context.log, WARN, %peer, %error, "refused a connection");
        }
    }

    /// Starts serving a link. The accepting side tells the dialling one so.
    fn install(&self, link: Established<Attached>, accepted: bool) -> Result<Arc<PeerInfo>> {
        let core = &self.core;
        let Established { peer_id, address, mut terms, reader, lanes, token, .. } = link;
        let transport = reader.as_ref().map_or(Transport::Tcp, |it| it.transport);
        let reader = reader.map(|it| it.reader);
        terms.reads = reader.as_ref().map(Reader::read_by);
        terms.directory = reader.as_ref().and_then(Reader::directory);
        let has_failover = terms.failover;
        let control = Arc::new(Control::new(
            link.control,
            link.control_received,
            has_failover,
            core.context.config.peer_timeout,
        ));
        if accepted {
            control.queue(&Message::Heartbeat);
        }
        let info = core.step(|state, now| {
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
                takes_slices: link.reader_carries_slices || !lanes.is_empty(),
                reader_carries_slices: link.reader_carries_slices,
                shares_codebook: terms.shares_codebook,
                caller_can_copy: matches!(&reader, Some(Reader::Inline(_)))
                    && core.context.device().is_none(),
                clock_origin: link.peer_clock_origin,
                inbound: terms.inbound.clone(),
                process: core.process,
                closed: OnceLock::new(),
            });
            let link = Arc::new(Link {
                info: info.clone(),
                has_failover,
                control,
                lanes: Mutex::default(),

                failover: link.redial.map(|redial| Failover::new(redial, lanes.len())),
            });
            state.machine.open_link(id, terms, now);
            for (slot, lane) in lanes.into_iter().enumerate() {
                link.add_lane(core, state, LaneId(slot as u32), slot, lane);
            }
            if info.reader_carries_slices {
                state.machine.open_lane(id, Feed::LANE);
            }
            if let Some(Reader::Queued(reader)) = &reader {
                reader.start(Feed::new(core.driver(), id, token, accepted));
            }
            core.mailboxes.control().post(Command::AddControl(id, link.control.clone()));
            state.links.insert(id, link);
            state.readers.extend(reader.clone().map(|reader| (id, reader)));
            Ok(info)
        })?;
        core.mailboxes.wake();
        core.metrics.count_link();
        let encrypted = info.encrypted;
        log!(core.context.log, INFO, peer = %address, id = %format_args!("{peer_id:032x}"), %transport, encrypted, "connected");
        Ok(info)
    }

    fn link_with_failover(&self, token: u128) -> Option<Arc<Link>> {
        let accepted = |link: &Arc<Link>| link.has_failover && link.failover.is_none();
        self.core.links().into_iter().find(|link| link.info.token == token && accepted(link))
    }

    fn admit_lane(&self, rejoining: Rejoining) -> io::Result<()> {
        let link = self.link_with_failover(rejoining.token);
        let link = link.filter(|link| link.lanes.lock().len() < MAX_OPEN_LANES);
        let (id, slot) = (rejoining.lane, rejoining.slot.min(MAX_LANES));
        let lane = rejoining.reply(link.is_some())?;
        if let Some(link) = link {
            self.core.step(|state, _| link.add_lane(&self.core, state, id, slot, lane));
            self.core.mailboxes.wake();
        }
        Ok(())
    }

    fn admit_control(&self, resuming: Resuming) -> io::Result<()> {
        let link = self.link_with_failover(resuming.token);
        if let (true, Some(link)) = (resuming.reply(link.as_ref().map(|it| &*it.control))?, &link) {
            let command = Command::AddControl(link.info.link, link.control.clone());
            self.core.mailboxes.send_to_control(command);
        }
        Ok(())
    }
}
