//! Connections, and the handshake that turns several of them into a link.

mod access;
mod greeting;
mod handshake;
mod socket;
mod stream;
mod timed;
#[cfg(feature = "tls")]
mod tls;

pub(crate) use access::{Remote, open_fabric};
pub(crate) use handshake::{Established, Identity, Rendezvous, answer, dial};
pub(crate) use socket::listen;
pub(crate) use stream::Stream;
#[cfg(feature = "tls")]
pub use tls::Tls;
