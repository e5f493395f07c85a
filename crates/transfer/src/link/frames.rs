//! The frames of the handshake. `docs/protocol.md` is the prose.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::{layout::Geometry, os::clock::Time, protocol::LaneId};

/// What a connection is for. `Rejoin` and `Resume` exist only on links with failover.
#[derive(BorshSerialize, BorshDeserialize)]
pub(super) enum Opening {
    Control {
        token: u128,
        lanes: u32,
        hello: Hello,
    },
    Lane {
        token: u128,
        index: u32,
    },
    /// A further lane for a link that is up, in the place of the lane `slot`.
    Rejoin {
        token: u128,
        lane: LaneId,
        slot: u32,
    },
    /// A new control connection, from a side that has received this many bytes of frames.
    Resume {
        token: u128,
        attempt: u32,
        received: u64,
    },
}

#[derive(BorshSerialize, BorshDeserialize)]
pub(super) struct Hello {
    pub id: u128,
    pub model: String,
    pub dtype: String,
    pub regions: Vec<Geometry>,
    pub lease: Time,
    pub clock_identity: String,
    pub clock_origin: u64,
    /// Whether this side could fail over. A dialler can only if it knows several addresses.
    pub failover: bool,
    /// The id of its codebook.
    pub codebook: Option<String>,
}

/// Whether the sender of this frame reads the other's pools.
#[derive(BorshSerialize, BorshDeserialize)]
pub(super) struct Verdict {
    pub reads: bool,
    /// Its reader can take the place of data lanes.
    pub carries_slices: bool,
    /// It asks for data lanes even so.
    pub wants_lanes: bool,
}
