//! Why something failed, as a value.

use std::{fmt, io, ops::Deref};

use super::Error;

/// What lies behind an [`Error`]: see [`Error::root_cause`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// A setting, layout or page list makes no sense.
    InvalidInput,
    /// Descriptors, threads or memory ran short. Trying again later may work.
    Exhausted,
    /// The operating system refused a call for another reason.
    Os(io::ErrorKind),
    /// The peer did not answer in time.
    Silent,
    /// The peer closed the link, or died.
    ClosedByPeer,
    /// [`Peer::close`](crate::Peer::close) closed the link.
    ClosedHere,
    /// The peer sent what no correct peer sends.
    ProtocolViolation,
    /// A direct read of the peer's memory failed.
    Unreadable,
    /// What answers at the address is no engine, or only one side uses TLS.
    NotAnEngine,
    /// The addresses belong to different engines.
    WrongEngine,
    /// A certificate was refused, or encrypted bytes were damaged.
    Tls,
    /// The peers' secrets differ.
    Unauthorized,
    /// The peers' caches or protocol versions do not suit each other.
    Mismatch,
    /// The peer has no such offer.
    UnknownOffer,
    /// The offer does not cover the tokens.
    NotOffered,
    /// The offer's lease ran out.
    LeaseExpired,
    /// The sender took the offer back.
    Withdrawn,
    /// The request was cancelled on this side.
    Cancelled,
    /// The request did not end in time.
    DeadlineExceeded,
    /// The bytes that landed are not those that were sent.
    ChecksumMismatch,
    /// Too many requests are open.
    Busy,
    /// The engine was dropped.
    ShutDown,
    /// One of the engine's threads panicked.
    Panicked,
    /// The engine belongs to the process that this one was forked from.
    Forked,
    /// Anything else; the message says what.
    Other,
}

/// A [`Cause`], with the words for it. It prints as those words, and can be used as a `str`.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Reason {
    pub(crate) cause: Cause,
    message: String,
}

impl Deref for Reason {
    type Target = str;

    fn deref(&self) -> &str {
        &self.message
    }
}

impl Cause {
    pub(crate) fn reason(self, message: impl fmt::Display) -> Reason {
        Reason { cause: self, message: message.to_string() }
    }

    /// An I/O error from which [`Cause::of`] gets this cause back.
    pub(crate) fn io_error(self, message: impl fmt::Display) -> io::Error {
        io::Error::other(self.reason(message))
    }

    pub(crate) fn peer_lost(self, message: impl fmt::Display) -> Error {
        Error::PeerLost(self.reason(message))
    }

    pub(crate) fn of(error: &io::Error) -> Self {
        if let Some(inner) = error.get_ref() {
            let ours = inner.downcast_ref::<Error>().map(Error::root_cause);
            return inner
                .downcast_ref::<Reason>()
                .map(|it| it.cause)
                .or(ours)
                .unwrap_or(Self::Other);
        }
        match error.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS | libc::EAGAIN) => {
                Self::Exhausted
            }
            Some(libc::ECONNRESET | libc::EPIPE) => Self::ClosedByPeer,
            Some(libc::ETIMEDOUT) => Self::Silent,
            Some(_) => Self::Os(error.kind()),
            None => Self::Other,
        }
    }
}

impl From<io::Error> for Reason {
    fn from(error: io::Error) -> Self {
        Cause::of(&error).reason(error)
    }
}

impl Error {
    /// Why this happened, for a caller that must decide whether to retry, reconnect or give up.
    ///
    /// It tells apart what one variant covers: a peer is lost, for example, because it is
    /// [silent](Cause::Silent) or because it [closed the link](Cause::ClosedByPeer).
    pub fn root_cause(&self) -> Cause {
        match self {
            Self::System { cause: why, .. }
            | Self::Connect { cause: why, .. }
            | Self::PeerLost(why) => why.cause,
            Self::Invalid(_) => Cause::InvalidInput,
            Self::Unauthorized => Cause::Unauthorized,
            Self::Mismatch { .. } => Cause::Mismatch,
            Self::UnknownOffer => Cause::UnknownOffer,
            Self::NotOffered => Cause::NotOffered,
            Self::LeaseExpired => Cause::LeaseExpired,
            Self::Withdrawn => Cause::Withdrawn,
            Self::Cancelled => Cause::Cancelled,
            Self::DeadlineExceeded => Cause::DeadlineExceeded,
            Self::ChecksumMismatch => Cause::ChecksumMismatch,
            Self::Busy => Cause::Busy,
            Self::ShutDown => Cause::ShutDown,
            Self::Panicked(_) => Cause::Panicked,
            Self::Forked => Cause::Forked,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_does_not_depend_on_the_words_for_it() {
        let cause = |error| Error::system("act")(error).root_cause();
        assert_eq!(cause(Cause::Tls.io_error("Broken pipe (os error 32)")), Cause::Tls);
        assert_eq!(cause(io::Error::other("no answer (os error 24)")), Cause::Other);
        let of = |number| cause(io::Error::from_raw_os_error(number));
        assert_eq!(of(libc::EMFILE), Cause::Exhausted);
        assert_eq!(of(libc::EADDRINUSE), Cause::Os(io::ErrorKind::AddrInUse));
    }
}
