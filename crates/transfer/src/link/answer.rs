//! The accepting side of a handshake.

use std::{io, sync::mpsc};

use super::{
    Control, EngineContext, Established, Handshakes, Negotiator, NewLane, Socket, Stream,
    frames::{Hello, Opening},
    greeting::{Role, greet},
    handshake::{Handshake, warm},
    timed::Timed,
};
use crate::{
    Cause,
    config::MAX_LANES,
    protocol::{LaneId, violation},
};

/// What an accepted connection turned out to be.
pub(crate) enum Answer<R> {
    /// A control connection, with all its lanes.
    Link(Established<R>),
    /// A lane, which has gone to the thread that sets up its link.
    Lane,
    Rejoin(Rejoining),
    Resume(Resuming),
}

/// A lane that asks to join a link that is up.
pub(crate) struct Rejoining {
    connection: Timed,
    pub token: u128,
    pub lane: LaneId,
    pub slot: usize,
}

impl Rejoining {
    pub fn reply(mut self, welcome: bool) -> io::Result<NewLane> {
        self.connection.send(&welcome)?;
        self.connection.stream.begin_payload();
        Ok(NewLane { stream: self.connection.stream, address: 0 })
    }
}

/// A connection that asks to become a link's control connection.
pub(crate) struct Resuming {
    connection: Timed,
    pub token: u128,
    attempt: u32,
    received: u64,
}

impl Resuming {
    /// True if it has taken the place of `control`'s connection.
    pub fn reply(mut self, control: Option<&Control>) -> io::Result<bool> {
        let received = control.and_then(|control| control.suspend(self.attempt));
        self.connection.send(&received)?;
        let Some(control) = control.filter(|_| received.is_some()) else { return Ok(false) };
        control.resume(self.attempt, self.connection.stream, self.received).map(|()| true)
    }
}

pub(crate) fn answer<N: Negotiator>(
    us: &EngineContext,
    transports: &N,
    others: &Handshakes,
    socket: Socket,
) -> io::Result<Answer<N::Reader>> {
    let mut connection =
        Timed::new(Stream::new(socket, None, &us.config)?, us.config.connect_timeout);
    greet(&mut connection, Role::Acceptor, us.config.secret.as_deref())?;
    match connection.receive()? {
        Opening::Control { token, lanes, hello } => {
            let (sender, arrivals) = mpsc::channel();
            others.awaiting_lanes.lock().insert(token, sender);
            let (control, role) = (connection, Role::Acceptor);
            let handshake =
                Handshake { us, transports, others, control, role, token, failover: true };
            let link = accept_link(handshake, hello, lanes as usize, &arrivals);
            others.awaiting_lanes.lock().remove(&token);
            link.map(Answer::Link)
        }
        Opening::Lane { token, index } => {
            let link = others.awaiting_lanes.lock().get(&token).cloned();
            connection.send(&link.is_some())?;
            connection.stream.begin_payload();
            let link = link.ok_or_else(|| io::Error::other("a lane for no link"))?;
            link.send((index, warm(connection, Role::Acceptor)?)).map_err(io::Error::other)?;
            Ok(Answer::Lane)
        }
        Opening::Rejoin { token, lane, slot } => {
            Ok(Answer::Rejoin(Rejoining { connection, token, lane, slot: slot as usize }))
        }
        Opening::Resume { token, attempt, received } => {
            Ok(Answer::Resume(Resuming { connection, token, attempt, received }))
        }
    }
}

fn accept_link<N: Negotiator>(
    mut handshake: Handshake<'_, N>,
    theirs: Hello,
    lanes: usize,
    arrivals: &mpsc::Receiver<(u32, Stream)>,
) -> io::Result<Established<N::Reader>> {
    if !(2..=1 + MAX_LANES).contains(&lanes) {
        return Err(violation(format!("a request for {lanes} lanes")));
    }
    let (timeout, turn) =
        (handshake.us.config.connect_timeout, handshake.lock_attaching(theirs.id)?);
    // Sent even if the layouts differ, so that both sides can name the field.
    let hello = handshake.hello();
    handshake.control.restart_clock();
    handshake.control.send(&hello)?;
    let mut link = handshake.negotiate(theirs, turn)?;
    let mut joined = Vec::new();
    while link.needs_lanes && joined.len() < lanes {
        let missing =
            |_| Cause::Silent.io_error(format_args!("no answer from data lane {}", joined.len()));
        joined.push(arrivals.recv_timeout(timeout).map_err(missing)?);
    }
    joined.sort_by_key(|lane| lane.0);
    link.lanes = joined.into_iter().map(|(_, stream)| NewLane { stream, address: 0 }).collect();
    Ok(link)
}
