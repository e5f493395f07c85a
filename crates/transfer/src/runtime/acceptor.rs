//! Accepting connections. Those that cannot be answered yet wait in the kernel's backlog.

use std::{io, sync::Arc};

use mio::{Interest, Registry, Token, unix::SourceFd};

use super::Connector;
use crate::{
    link::{Listener, Socket},
    log::log,
    os::{
        clock::{self, Time},
        unless_blocked,
    },
};

pub(super) const LISTENER: Token = Token(usize::MAX - 1);
/// The listener reports each connection once, so after a shortage only a timer gets back to it.
const RETRY: Time = 50_000_000;

pub(super) struct Acceptor {
    listener: Listener,
    connector: Arc<Connector>,
    /// A connection that could not be answered yet.
    waiting: Option<Socket>,
    retry_at: Option<Time>,
}

impl Acceptor {
    pub fn new(
        listener: Listener,
        connector: Arc<Connector>,
        registry: &Registry,
    ) -> io::Result<Self> {
        registry.register(&mut SourceFd(&listener.fd()), LISTENER, Interest::READABLE)?;
        Ok(Self { listener, connector, waiting: None, retry_at: None })
    }

    pub fn accept_all(&mut self) {
        let was_short = self.retry_at.take().is_some();
        if let Err(error) = self.try_accept_all() {
            self.retry_at = Some(clock::now() + RETRY);
            if !was_short {
                log!(self.connector.core.context.log, WARN, %error, "cannot accept connections for now");
            }
        }
    }

    /// Tries again if that is due, and returns when it is due next.
    pub fn retry(&mut self, now: Time) -> Option<Time> {
        if self.retry_at.is_some_and(|due| due <= now) {
            self.accept_all();
        }
        self.retry_at
    }

    fn try_accept_all(&mut self) -> io::Result<()> {
        loop {
            let socket = match unless_blocked(
                self.waiting.take().map_or_else(|| self.listener.accept(), Ok),
            ) {
                Ok(Some(socket)) => self.waiting.insert(socket).clone(),
                Ok(None) => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => return Err(error),
            };
            self.connector.accept(socket)?;
            self.waiting = None;
        }
    }
}
