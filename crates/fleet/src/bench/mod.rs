//! The transfer sweep: requests of several sizes between processes, timed and checked, one
//! after another or as a [`Load`].
//!
//! [`run`] is the receiver, and a [`Listener`] is the sender, on this host or another. They agree
//! on the sweep over a call to the listener's port, which is then lent to the engine that is timed.

mod access;
mod arrivals;
mod cache;
mod calibrated;
mod child;
mod error;
mod geometry;
mod limits;
mod listener;
mod load;
mod messenger;
mod notes;
mod order;
mod pattern;
mod port;
mod receiver;
mod rotation;
mod servers;
mod session;
mod shape;
mod sizes;
mod sweep;
mod timing;
mod transport;

pub use access::Access;
pub use child::serve_parent;
pub use error::Error;
pub use kvferry_model::CacheDtype;
pub use kvferry_transfer::{Codebook, Tls};
pub use limits::MAX_SENDERS;
pub use listener::{ClientOutcome, Listener};
pub use load::Load;
pub(crate) use pattern::Pattern;
pub use receiver::{Sender, run};
pub use servers::Servers;
pub use shape::{DEFAULT_SHAPE, Shape, codebook_shape, model_shape, shape_of_size};
pub use sweep::{DEFAULT_POOL_MIB, DEFAULT_REPEAT, Placement, Sweep};
pub use transport::Transport;
