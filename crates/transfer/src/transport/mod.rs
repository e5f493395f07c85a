//! The ways in which payload travels.
//!
//! A one-sided transport implements [`OneSided`] in a file or folder of its own, and has a line in
//! the list below. Where none of them reaches a peer, [`Lanes`] carry the payload over TCP.

mod batch;
mod cma;
mod cuda_ipc;
mod interface;
mod negotiation;
mod same_host;
mod shm;
mod tcp;
#[cfg(feature = "test-transport")]
mod testing;
#[allow(unsafe_code)]
pub(crate) mod ucx;

use std::{fmt, sync::Arc};

pub(crate) use batch::{Batch, Feed};
pub(crate) use negotiation::{Attached, Transports};

use crate::{Result, link::EngineContext, payload::Driver, protocol::Class};
pub(crate) use interface::{InlineReader, Lanes, OneSided, QueuedReader, Reader, Unavailable};

/// Makes the public enum and the list of one-sided transports from one line for each.
macro_rules! transports {
    ($(#[doc = $doc:literal] $(#[cfg($only:meta)])? $variant:ident = $number:literal, $name:literal, $module:ident;)*) => {
        /// How payload reaches this engine from a peer.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Transport {
            /// The peer sends over TCP.
            Tcp = 0,
            $(#[doc = $doc] $(#[cfg($only)])? $variant = $number,)*
        }

        const ONE_SIDED: &[Listing] = &[$($(#[cfg($only)])? Listing {
            transport: Transport::$variant,
            name: $name,
            needs: $module::NEEDS,
            open: $module::open,
        },)*];
    };
}

// In order of preference.
transports! {
    /// Exists only in this crate's own tests.
    #[cfg(feature = "test-transport")] Testing = 255, "testing", testing;
    /// This engine copies from the peer's GPU memory, on this host.
    CudaIpc = 3, "cuda-ipc", cuda_ipc;
    /// This engine copies from a mapping of the peer's [`Pool::shared`](crate::Pool::shared).
    SharedMemory = 1, "shm", shm;
    /// This engine reads the peer's private memory with `process_vm_readv`.
    ProcessMemory = 2, "cma", cma;
    /// This engine reads the peer's registered pools through UCX.
    Ucx = 4, "ucx", ucx;
}

struct Listing {
    transport: Transport,
    name: &'static str,
    /// What a user must arrange for it to be chosen.
    needs: &'static str,
    open: fn(&Arc<EngineContext>) -> Result<Box<dyn OneSided>>,
}

/// The transports that are faster than TCP, each with what it needs.
pub(crate) fn conditions() -> Vec<(Transport, &'static str)> {
    ONE_SIDED.iter().map(|listing| (listing.transport, listing.needs)).collect()
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(ONE_SIDED.iter().find(|it| it.transport == *self).map_or("tcp", |it| it.name))
    }
}

pub(crate) fn lanes(driver: Driver, class: Class) -> Box<dyn Lanes> {
    Box::new(tcp::TcpLanes::new(driver, class))
}
