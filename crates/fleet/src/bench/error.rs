//! The ways a sweep can fail.

use std::io;

/// Why a sweep was refused, or stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The sweep makes no sense, whatever the machine.
    #[error("{0}")]
    Invalid(String),
    /// The pools do not fit.
    #[error(
        "the pools for {tokens} tokens need {needed_mib} MiB, but only {usable_mib} MiB of memory \
         can be used; ask for fewer tokens or a smaller pool"
    )]
    TooLittleMemory {
        /// The largest request.
        tokens: u32,
        /// What the pools would take.
        needed_mib: u64,
        /// What they may take.
        usable_mib: u64,
    },
    /// The second process did not come up.
    #[error("cannot start the sending process: {0}")]
    Spawn(#[source] io::Error),
    /// A listener beyond loopback would let anyone in.
    #[error("listening beyond loopback needs a secret, TLS or an explicit opt-out")]
    Unguarded,
    /// The address belongs to an engine that takes no sweep at present.
    #[error(
        "{0} is busy with another client, or is not a `kvferry bench --listen`; try again later"
    )]
    Busy(String),
    /// The port cannot be opened.
    #[error("cannot listen on {0:?} (HOST:PORT): {1}")]
    Listen(String, #[source] io::Error),
    /// The sender will not serve this sweep.
    #[error("the sender refused the sweep: {0}")]
    Refused(String),
    /// The other side broke off or made no sense.
    #[error("the other side {0}")]
    OtherSide(&'static str),
    /// Shared memory was asked for between processes that cannot share any.
    #[error("shm needs both processes on one host, under one user; use tcp")]
    NoSharedMemory,
    /// A request succeeded, but did not bring what was sent.
    #[error(
        "a request of {tokens} tokens brought wrong bytes to page {page} of region {region}; \
         this is a fault in kvferry or in the hardware"
    )]
    WrongBytes {
        /// The request's size.
        tokens: u32,
        /// The region of the first wrong page.
        region: usize,
        /// That page's id in the receiver's pool.
        page: u32,
    },
    /// A server cannot be used.
    #[error(transparent)]
    Server(#[from] crate::ServerError),
    /// The engine failed.
    #[error(transparent)]
    Engine(#[from] kvferry_transfer::Error),
}

pub(super) type Result<T> = std::result::Result<T, Error>;

/// Returns [`Error::Invalid`] unless the condition holds.
pub(super) fn require(condition: bool, message: impl ToString) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::Invalid(message.to_string())) }
}
