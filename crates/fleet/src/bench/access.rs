//! Who may take part in a sweep, and the engine settings that follow.

use std::time::Duration;

use kvferry_transfer::{Codebook, Config, Tls, Ucx};

use super::Transport;

/// How long one side waits for the other's next step.
pub(super) const TIMEOUT: Duration = Duration::from_secs(60);

/// An offer may lie unclaimed for all of a run, and ends with its link.
const LEASE: Duration = Duration::from_secs(30 * 24 * 3600);
/// Room for every offer of every sender.
const MAX_REQUESTS: usize = 1 << 15;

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
    /// For an engine that carries only messages.
    pub(super) fn config(&self) -> Config {
        let mut config = Config::default();
        config.secret.clone_from(&self.secret);
        config.tls.clone_from(&self.tls);
        config.allow_unauthenticated = self.allow_unauthenticated;
        (config.same_host, config.ucx) = (false, Ucx::Never);
        config
    }

    pub(super) fn allows_other_hosts(&self) -> bool {
        self.secret.is_some() || self.tls.is_some() || self.allow_unauthenticated
    }

    /// For an engine that is timed.
    pub(super) fn config_for(&self, transport: Transport, codebook: Option<&Codebook>) -> Config {
        let mut config = self.config();
        config.codebook = codebook.cloned();
        config.same_host = transport != Transport::Tcp;
        if transport == Transport::Ucx {
            config.ucx = Ucx::Always;
        }
        (config.lease, config.max_requests) = (LEASE, MAX_REQUESTS);
        config
    }
}
