//! Who may take part in a sweep, and the engine settings that follow.

use std::time::Duration;

use kvferry_transfer::{Config, Tls, Ucx};

use super::{Sweep, Transport};

/// How long one side waits for the other's next step.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);

/// How the two sides know each other. With none of these, a listener stays on loopback.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Access {
    /// A secret that both sides hold.
    pub secret: Option<Vec<u8>>,
    /// Certificates, checked both ways; the connections are encrypted.
    pub tls: Option<Tls>,
    /// Listen beyond loopback with neither.
    pub allow_unauthenticated: bool,
}

impl Access {
    /// For a listener's port, or with no `listen` for a call to one.
    pub(super) fn config(&self, listen: Option<&str>) -> Config {
        let mut config = Config::default();
        if let Some(listen) = listen {
            config.listen = listen.into();
        }
        config.secret.clone_from(&self.secret);
        config.tls.clone_from(&self.tls);
        config.allow_unauthenticated = self.allow_unauthenticated;
        (config.same_host, config.ucx) = (false, Ucx::Never);
        config
    }

    /// For an engine that is timed. What the sweep does not name keeps the engine's default.
    pub(super) fn config_for(&self, sweep: &Sweep) -> Config {
        let mut config = self.config(None);
        config.same_host = sweep.transport != Transport::Tcp;
        if sweep.transport == Transport::Ucx {
            config.ucx = Ucx::Always;
        }
        config.connections = sweep.connections.unwrap_or(config.connections);
        // An offer lies unclaimed while the receiver checks the last request and idles.
        config.lease = PATIENCE + sweep.gap;
        config
    }
}
