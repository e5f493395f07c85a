//! An engine's settings.

#[cfg(feature = "tls")]
mod tls;
pub mod transforms;

use std::{fmt, panic::RefUnwindSafe, sync::Arc, time::Duration};

#[cfg(feature = "tls")]
pub use tls::Tls;

use crate::{Codebook, Result, error::require};

/// The most bulk connections to one peer, and the most worker threads.
pub(crate) const MAX_LANES: usize = 64;
/// Longer leases and deadlines are refused, which keeps all time arithmetic in range.
pub(crate) const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);
pub(crate) const MIN_LEASE: Duration = Duration::from_millis(10);
/// Whoever sees a handshake can test guesses at the secret as fast as it can compute.
const MIN_SECRET_BYTES: usize = 16;
const MIN_PEER_TIMEOUT: Duration = Duration::from_millis(100);

/// When to use UCX. It opens the whole pool to a peer, and encrypts nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ucx {
    /// Where both hosts have an RDMA port up, TLS is off, and no same-host transport works.
    Auto,
    /// Not at all.
    Never,
    /// For every peer, over any lanes that UCX has. Starting or connecting fails otherwise.
    Always,
}

/// An engine's settings. Start from [`Config::default`] and change fields.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// `HOST:PORT` to accept peers on; by default loopback, on a port that the system picks.
    ///
    /// Any other address needs `secret`, `tls` or `allow_unauthenticated`.
    pub listen: String,
    /// At least 16 bytes that both peers must hold. It authenticates them and encrypts their control
    /// messages. Payload that goes straight from one to the other is not encrypted.
    pub secret: Option<Vec<u8>>,
    /// Listen beyond loopback with neither a secret nor TLS.
    pub allow_unauthenticated: bool,
    /// Encrypt every connection, with certificates checked both ways.
    #[cfg(feature = "tls")]
    pub tls: Option<Tls>,
    /// Let peers on this host read each other's pools directly. On by default.
    ///
    /// That opens the whole pool, so the peer must hold the secret or a certificate, or run as the
    /// same user. Otherwise, or when either side turns this off, both use TCP.
    pub same_host: bool,
    /// When to use UCX, and so RDMA. By default [`Ucx::Auto`].
    pub ucx: Ucx,
    /// Threads that move large requests: by default one for each CPU, up to four.
    pub threads: usize,
    /// Connections for large requests to each peer that this engine connects to.
    /// By default as many as the default threads.
    pub connections: usize,
    /// The TCP congestion control. By default the system's, and Reno within one host.
    pub congestion_control: Option<String>,
    /// How long an offer outlives its last sign of a live consumer. By default 30 s.
    pub lease: Duration,
    /// How long setting up one connection may take. By default 5 s.
    pub connect_timeout: Duration,
    /// How long a peer may stay silent before its link is closed. By default 10 s, at least 100 ms.
    pub peer_timeout: Duration,
    /// The most open offers, the most open claims, and the most claims by one peer.
    /// Beyond it calls fail with [`Error::Busy`](crate::Error::Busy). By default 4,096.
    pub max_requests: usize,
    /// For [`Codec::Calibrated`](crate::Codec::Calibrated), which both peers need it for. It must fit
    /// the layout, and a peer with another one is refused.
    pub codebook: Option<Codebook>,
    #[doc(hidden)]
    pub transforms: Option<Arc<dyn transforms::Transforms + RefUnwindSafe>>,
}

impl Default for Config {
    fn default() -> Self {
        let threads = std::thread::available_parallelism().map_or(1, |n| n.get().min(4));
        Self {
            listen: "127.0.0.1:0".into(),
            secret: None,
            allow_unauthenticated: false,
            #[cfg(feature = "tls")]
            tls: None,
            same_host: true,
            ucx: Ucx::Auto,
            threads,
            connections: threads,
            congestion_control: None,
            lease: Duration::from_secs(30),
            connect_timeout: Duration::from_secs(5),
            peer_timeout: Duration::from_secs(10),
            max_requests: 4096,
            codebook: None,
            transforms: None,
        }
    }
}

impl Config {
    pub(crate) fn validate(&self) -> Result<()> {
        for (name, count) in [("threads", self.threads), ("connections", self.connections)] {
            require!((1..=MAX_LANES).contains(&count), "{name} must be 1 to {MAX_LANES}: {count}");
        }
        for (name, time) in [("lease", self.lease), ("connect_timeout", self.connect_timeout)] {
            require!((MIN_LEASE..=MAX_DURATION).contains(&time), "{name} must be 10 ms to a year");
        }
        let in_range = (MIN_PEER_TIMEOUT..=MAX_DURATION).contains(&self.peer_timeout);
        require!(in_range, "peer_timeout must be 100 ms to a year");
        require!(
            !(self.uses_tls() && self.ucx == Ucx::Always),
            "TLS does not cover UCX; choose one"
        );
        require!(
            self.codebook.is_some() || self.transforms.is_none(),
            "transforms need a codebook"
        );
        require!(self.max_requests > 0, "max_requests must be at least 1");
        require!(
            self.secret.as_ref().is_none_or(|secret| secret.len() >= MIN_SECRET_BYTES),
            "the shared secret must have at least {MIN_SECRET_BYTES} bytes; make one with \
             `openssl rand -hex 32`"
        );
        Ok(())
    }

    /// Whether every peer has proved who it is.
    pub(crate) fn authenticates(&self) -> bool {
        self.secret.is_some() || self.uses_tls()
    }

    pub(crate) fn uses_tls(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.tls.is_some();
        #[cfg(not(feature = "tls"))]
        false
    }
}

/// Leaves out the secret.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("listen", &self.listen)
            .field("same_host", &self.same_host)
            .field("ucx", &self.ucx)
            .field("threads", &self.threads)
            .field("connections", &self.connections)
            .field("lease", &self.lease)
            .finish_non_exhaustive()
    }
}
