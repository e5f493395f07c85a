//! The handles that users hold.

mod claim;
mod engine;
mod offer;
mod peer;
mod transfer;

pub use claim::{Claim, ClaimOptions, Pull};
pub use engine::{Engine, Notice};
pub use offer::{Offer, OfferOptions};
pub use peer::Peer;
pub use transfer::{Receipt, Transfer};
