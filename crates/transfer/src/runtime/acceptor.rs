//! Accepting connections. Each handshake blocks, so it gets a short-lived thread.

use std::{net::TcpListener, sync::Arc};

use super::{Shared, unless_blocked};
use crate::net::{Rendezvous, answer};

/// Connections beyond this many unfinished handshakes are dropped.
const MAX_HANDSHAKES: usize = 1024;

#[derive(Debug)]
pub(super) struct Acceptor {
    pub listener: TcpListener,
    /// Each handshake holds a clone, which also counts them.
    rendezvous: Arc<Rendezvous>,
}

impl Acceptor {
    pub fn new(listener: TcpListener) -> Self {
        Self { listener, rendezvous: Arc::default() }
    }

    pub fn accept_all(&self, shared: &Arc<Shared>) {
        loop {
            let (socket, peer) = match unless_blocked(self.listener.accept()) {
                Ok(Some(accepted)) => accepted,
                Ok(None) => return,
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => continue,
                Err(error) => return tracing::warn!(%error, "cannot accept a connection"),
            };
            if Arc::strong_count(&self.rendezvous) > MAX_HANDSHAKES {
                tracing::warn!(%peer, "too many unfinished handshakes; dropped a connection");
                continue;
            }
            let (shared, rendezvous) = (shared.clone(), self.rendezvous.clone());
            let serve = move || match answer(&shared.identity, socket, &rendezvous) {
                // Installing fails only when the engine is going away.
                Ok(Some(link)) => drop(shared.install(link, true)),
                Ok(None) => {}
                Err(error) => tracing::warn!(%peer, %error, "refused a connection"),
            };
            if let Err(error) =
                std::thread::Builder::new().name("kvferry-accept".into()).spawn(serve)
            {
                tracing::warn!(%peer, %error, "cannot start a handshake");
            }
        }
    }
}
