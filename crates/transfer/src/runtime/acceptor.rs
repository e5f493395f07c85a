//! Accepting connections. Each handshake blocks, so it gets a short-lived thread.

use std::{io, sync::Arc, thread};

use mio::{Interest, Registry, Token, unix::SourceFd};

use super::EngineRuntime;
use crate::{
    link::{Answer, Listener, Socket, answer},
    log::log,
    os::{
        clock::{self, Time},
        unless_blocked,
    },
};

pub(super) const LISTENER: Token = Token(usize::MAX - 1);
/// Further connections wait in the kernel's backlog.
pub(crate) const MAX_HANDSHAKES: usize = 1024;
/// The listener reports each connection once, so after a shortage only a timer gets back to it.
const RETRY: Time = 50_000_000;

#[derive(Debug)]
pub(super) struct Acceptor {
    listener: Listener,
    /// Each handshake holds a clone, which counts them.
    tally: Arc<()>,
    /// A connection for which no thread could be had.
    waiting: Option<Socket>,
    retry_at: Option<Time>,
}

impl Acceptor {
    pub fn new(listener: Listener, registry: &Registry) -> io::Result<Self> {
        registry.register(&mut SourceFd(&listener.fd()), LISTENER, Interest::READABLE)?;
        Ok(Self { listener, tally: Arc::default(), waiting: None, retry_at: None })
    }

    pub fn accept_all(&mut self, runtime: &Arc<EngineRuntime>) {
        let was_short = self.retry_at.take().is_some();
        if let Err(error) = self.try_accept_all(runtime) {
            self.retry_at = Some(clock::now() + RETRY);
            if !was_short {
                log!(runtime.context.log, WARN, %error, "cannot accept connections for now");
            }
        }
    }

    /// Tries again if that is due, and returns when it is due next.
    pub fn retry(&mut self, runtime: &Arc<EngineRuntime>, now: Time) -> Option<Time> {
        if self.retry_at.is_some_and(|due| due <= now) {
            self.accept_all(runtime);
        }
        self.retry_at
    }

    fn try_accept_all(&mut self, runtime: &Arc<EngineRuntime>) -> io::Result<()> {
        loop {
            if Arc::strong_count(&self.tally) > MAX_HANDSHAKES {
                return Err(io::Error::other("too many handshakes are unfinished"));
            }
            let socket = match unless_blocked(
                self.waiting.take().map_or_else(|| self.listener.accept(), Ok),
            ) {
                Ok(Some(socket)) => self.waiting.insert(socket).clone(),
                Ok(None) => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => return Err(error),
            };
            let (runtime, tally) = (runtime.clone(), self.tally.clone());
            thread::Builder::new().name("kvferry-accept".into()).spawn(move || {
                serve(&runtime, socket);
                drop(tally);
            })?;
            self.waiting = None;
        }
    }
}

pub(crate) fn serve(runtime: &Arc<EngineRuntime>, socket: Socket) {
    let Ok(peer) = socket.peer_addr() else { return }; // It has left already.
    let answer = answer(&runtime.context, &runtime.transports, &runtime.handshakes, socket);
    let served = answer.and_then(|answer| match answer {
        Answer::Link(link) => {
            // This fails only when the engine is going away.
            let _ = runtime.install(link, true);
            Ok(())
        }
        Answer::Lane | Answer::Call => Ok(()),
        Answer::Rejoin(lane) => runtime.admit_lane(lane),
        Answer::Resume(control) => runtime.admit_control(control),
    });
    if let Err(error) = served {
        log!(runtime.context.log, WARN, %peer, %error, "refused a connection");
    }
}
