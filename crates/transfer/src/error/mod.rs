//! The ways a call or a request can fail.

mod cause;

use std::io;

pub use cause::{Cause, Reason};

/// The result of an engine call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call or a request failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting, layout or page list makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// The operating system refused a call.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was tried.
        action: String,
        /// What the system answered.
        cause: Reason,
    },
    /// One of a peer's connections could not be set up.
    #[error("cannot open the {lane} to {address}: {cause}")]
    Connect {
        /// The control connection, or which data lane.
        lane: String,
        /// Where it was to go.
        address: String,
        /// What went wrong.
        cause: Reason,
    },
    /// The peers do not hold the same secret.
    #[error("the peers' shared secrets differ; give both the same one")]
    Unauthorized,
    /// The peers hold different caches, or speak different protocol versions.
    #[error("the peers differ in {field}: {ours} here, {theirs} there")]
    Mismatch {
        /// The first field that differs.
        field: String,
        /// Its value in this engine.
        ours: String,
        /// Its value in the peer.
        theirs: String,
    },
    /// The peer died, closed the link or broke the protocol.
    #[error("lost the peer ({0}); connect again")]
    PeerLost(Reason),
    /// The peer holds no offer for us under this ticket.
    #[error("the peer has no such offer: it never made it, has released it, or has restarted")]
    UnknownOffer,
    /// The pull asks for tokens that the offer does not cover.
    #[error("the pull asks for tokens that were not offered; check its groups and token ranges")]
    NotOffered,
    /// The offer's lease ran out, so its pages may have been reused.
    #[error("the offer's lease expired; claim it sooner or lengthen the sender's lease")]
    LeaseExpired,
    /// The sender took the offer back.
    #[error("the sender withdrew the offer")]
    Withdrawn,
    /// The request was cancelled on this side.
    #[error("the request was cancelled")]
    Cancelled,
    /// The request did not end in time.
    #[error("the request missed its deadline; check the peer and the link, or allow more time")]
    DeadlineExceeded,
    /// The bytes that landed are not those that were sent.
    #[error("checksum mismatch: the pages changed during the transfer or were damaged on the way")]
    ChecksumMismatch,
    /// Too many requests are open, here or at the peer.
    #[error("too many open requests; wait for some to end, then try again")]
    Busy,
    /// The engine was dropped.
    #[error("the engine has shut down")]
    ShutDown,
    /// One of the engine's threads panicked. Its links are closed, and it can connect again.
    #[error("{0}; this is a bug in kvferry")]
    Panicked(String),
    /// The engine was made before this process was forked, and its threads stayed with the parent.
    #[error("this engine belongs to the parent process; after a fork, make a new one")]
    Forked,
}

impl Error {
    /// For `map_err`: names the action that an I/O error belongs to.
    pub(crate) fn system<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { action: action.into(), cause: cause.into().into() }
    }

    /// For the current thread's panic, with its payload if it has been caught.
    pub(crate) fn panicked(payload: Option<&(dyn std::any::Any + Send)>) -> Self {
        let thread = std::thread::current();
        let text = payload.and_then(|it| {
            it.downcast_ref::<&str>().copied().or(it.downcast_ref::<String>().map(String::as_str))
        });
        let text = text.map(|text| format!(": {text}")).unwrap_or_default();
        Self::Panicked(format!("the thread {} panicked{text}", thread.name().unwrap_or("at work")))
    }

    pub(crate) fn mismatch(field: &str, ours: impl ToString, theirs: impl ToString) -> Self {
        // The peer's text ends up in logs and terminals.
        let theirs = theirs.to_string().escape_debug().to_string();
        Self::Mismatch { field: field.into(), ours: ours.to_string(), theirs }
    }
}

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use require;
