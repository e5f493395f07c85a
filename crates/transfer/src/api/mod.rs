//! The handles that users hold.

mod capabilities;
mod claim;
mod completions;
mod connecting;
mod engine;
mod offer;
mod peer;
mod pull;
mod stream;
mod transfer;

pub use capabilities::Capabilities;
pub use claim::{Claim, ClaimOptions};
pub use completions::{Completion, CompletionQueue, Outcome};
pub use connecting::Connecting;
pub use engine::{Engine, Notice};
pub use offer::{Offer, OfferOptions};
pub use peer::Peer;
pub use pull::Pull;
pub use stream::Stream;
pub use transfer::{Receipt, Transfer};
