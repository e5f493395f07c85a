//! Connections, and the handshake that turns several of them into a link.

mod answer;
mod congestion;
mod context;
mod control;
mod dial;
mod frames;
mod greeting;
mod handshake;
mod negotiator;
mod noise;
mod socket;
mod stream;
mod timed;
#[cfg(feature = "tls")]
mod tls;

pub(crate) use answer::{Answer, Rejoining, Resuming, answer};
pub(crate) use context::EngineContext;
pub(crate) use control::Control;
pub(crate) use dial::dial;
pub use greeting::PROTOCOL_VERSION;
pub(crate) use handshake::Redial;
pub(crate) use handshake::{Established, Handshakes, NewLane};
pub(crate) use negotiator::{Advert, Negotiator, Path, RemoteEngine};
pub(crate) use socket::BATCH_BYTES;
pub(crate) use socket::{Listener, Socket, adopt};
pub(crate) use stream::Stream;
