//! The dialling side of a handshake, and dialling again when one of a peer's addresses has failed.

use std::{io, time::Duration};

use super::{
    Control, EngineContext, Established, Handshakes, Negotiator, NewLane, Stream,
    frames::{Hello, Opening},
    greeting::{Role, greet},
    handshake::{Handshake, Redial, warm},
    socket,
    timed::Timed,
};
use crate::{
    Cause, Error, Result,
    log::log,
    os::host,
    protocol::{LaneId, Message, write_frame},
};

/// The least time that an address gets while others remain to be tried.
const MIN_ATTEMPT: Duration = Duration::from_millis(250);

/// Connects to one engine, spreading the bulk lanes over those of its addresses that answer.
pub(crate) fn dial<N: Negotiator>(
    us: &EngineContext,
    transports: &N,
    others: &Handshakes,
    addresses: &[&str],
) -> Result<Established<N::Reader>> {
    let (token, lanes) = (host::random(), 1 + us.config.connections.max(addresses.len()));
    let (addresses, unreachable) =
        (addresses.iter().map(|&it| it.into()).collect(), vec![false; addresses.len()]);
    let mut peer = Redial { addresses, unreachable, control_address: 0, token };

    let (at, control) = peer.open_any(us, 0, "control connection")?;
    let address = peer.addresses[at].clone();
    let on_control = |error| connect_error("control connection", &address, error);
    let (role, failover) = (Role::Dialler, peer.addresses.len() > 1);
    let handshake = Handshake { us, transports, others, control, role, token, failover };
    let mut link = begin_link(handshake, lanes).map_err(on_control)?;
    peer.control_address = at;

    for slot in 0..if link.needs_lanes { lanes } else { 0 } {
        let name = format!("data lane {slot}");
        let (address, lane) = peer.open_any(us, peer.home_address(slot), &name)?;
        let stream = join(lane, &Opening::Lane { token, index: slot as u32 });
        let stream = stream.and_then(|lane| warm(lane, Role::Dialler));
        let stream =
            stream.map_err(|error| connect_error(&name, &peer.addresses[address], error))?;
        link.lanes.push(NewLane { stream, address });
    }
    // The acceptor's first frame says that it serves the link.
    let (mut control, mut frame) =
        (Timed::new(link.control, us.config.connect_timeout), Vec::new());
    write_frame(&control.receive::<Message>().map_err(on_control)?, &mut frame);
    let redial = link.terms.failover.then_some(peer);
    Ok(Established {
        control: control.stream,
        control_received: frame.len() as u64,
        redial,
        ..link
    })
}

fn begin_link<N: Negotiator>(
    mut handshake: Handshake<'_, N>,
    lanes: usize,
) -> io::Result<Established<N::Reader>> {
    let (token, hello) = (handshake.token, handshake.hello());
    handshake.control.send(&Opening::Control { token, lanes: lanes as u32, hello })?;
    let theirs: Hello = handshake.control.receive()?;
    let turn = handshake.lock_attaching(theirs.id)?;
    handshake.negotiate(theirs, turn)
}

fn join(mut lane: Timed, opening: &Opening) -> io::Result<Timed> {
    lane.send(opening)?;
    let welcome = lane.receive()?;
    lane.stream.begin_payload();
    if welcome { Ok(lane) } else { Err(wrong_engine()) }
}

fn wrong_engine() -> io::Error {
    Cause::WrongEngine.io_error("another engine answers at this address")
}

impl Redial {
    /// The address that a lane belongs on. The express lane shares the first bulk lane's.
    pub fn home_address(&self, slot: usize) -> usize {
        slot.saturating_sub(1) % self.addresses.len()
    }

    /// Together, the attempts leave the peer half of its patience.
    fn attempt_time(&self, us: &EngineContext) -> Duration {
        let whole = us.config.connect_timeout;
        (whole / (2 * self.addresses.len() as u32)).max(MIN_ATTEMPT).min(whole)
    }

    /// Tries the addresses from `first` on. One that answers wrongly is an error, not a failed NIC.
    fn open_any(&mut self, us: &EngineContext, first: usize, name: &str) -> Result<(usize, Timed)> {
        let count = self.addresses.len();
        let mut untried: Vec<_> = (first..first + count).rev().map(|at| at % count).collect();
        untried.retain(|&at| !self.unreachable[at]);
        loop {
            let at = untried.pop().expect("the last address is never marked as unreachable");
            let time =
                if untried.is_empty() { us.config.connect_timeout } else { self.attempt_time(us) };
            match self.open(us, at, time) {
                Ok(mut connection) => {
                    connection.set_timeout(us.config.connect_timeout);
                    return Ok((at, connection));
                }
                Err(error) if !untried.is_empty() && is_unreachable(&error) => {
                    let address = self.addresses[at].clone();
                    log!(us.log, WARN, address, %error, "one of the peer's addresses is down");
                    self.unreachable[at] = true;
                }
                Err(error) => return Err(connect_error(name, &self.addresses[at], error)),
            }
        }
    }

    fn open(&self, us: &EngineContext, at: usize, timeout: Duration) -> io::Result<Timed> {
        let address = &self.addresses[at];
        let socket = socket::connect(address, timeout, &us.config)?;
        let mut connection = Timed::new(Stream::new(socket, Some(address), &us.config)?, timeout);
        greet(&mut connection, Role::Dialler, us.config.secret.as_deref())?;
        Ok(connection)
    }

    /// Opens a further lane at one address. `number` is called only once that has answered.
    pub fn rejoin(
        &self,
        us: &EngineContext,
        address: usize,
        slot: usize,
        number: impl FnOnce() -> LaneId,
    ) -> io::Result<(LaneId, NewLane)> {
        let connection = self.open(us, address, self.attempt_time(us))?;
        let lane = number();
        let joined =
            join(connection, &Opening::Rejoin { token: self.token, lane, slot: slot as u32 })?;
        Ok((lane, NewLane { stream: joined.stream, address }))
    }

    /// Moves the control connection to one address. Attempts are numbered upwards from 1.
    pub fn resume(
        &self,
        us: &EngineContext,
        address: usize,
        control: &Control,
        attempt: u32,
    ) -> io::Result<()> {
        let mut connection = self.open(us, address, self.attempt_time(us))?;
        let received = control.suspend(attempt).ok_or_else(wrong_engine)?;
        connection.send(&Opening::Resume { token: self.token, attempt, received })?;
        let theirs = connection.receive::<Option<u64>>()?.ok_or_else(wrong_engine)?;
        control.resume(attempt, connection.stream, theirs)
    }
}

/// Whether the network failed, rather than the address being malformed or its engine refusing us.
pub(super) fn is_unreachable(error: &io::Error) -> bool {
    let refusal = error.get_ref().is_some_and(|inner| inner.is::<Error>());
    let wrong = matches!(Cause::of(error), Cause::NotAnEngine | Cause::Tls | Cause::Exhausted);
    !(refusal || wrong || error.kind() == io::ErrorKind::InvalidInput)
}

pub(super) fn connect_error(lane: &str, address: &str, error: io::Error) -> Error {
    let (lane, address) = (lane.into(), address.into());
    error.downcast().unwrap_or_else(|cause| Error::Connect { lane, address, cause: cause.into() })
}
