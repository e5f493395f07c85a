//! The numbers that name things inside an engine.

use borsh::{BorshDeserialize, BorshSerialize};

/// One link of this engine. It is never used twice.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LinkId(pub u64);

/// One data connection of a link, by the dialling side's count.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
pub(crate) struct LaneId(pub u32);

/// One claim, by its receiver's count. The top bits count how often its stream has restarted, which
/// tells what is said about the current pull from what was said about an earlier one.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
pub(crate) struct RequestId(pub u64);

impl RequestId {
    const RESTART: u64 = 1 << 48;

    /// The number that the claim began with.
    pub fn claim(self) -> Self {
        Self(self.0 % Self::RESTART)
    }

    pub fn restarted(self) -> Self {
        Self(self.0.wrapping_add(Self::RESTART))
    }
}

/// One side's part in one request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct JobId {
    pub link: LinkId,
    pub id: RequestId,
    /// Whether this engine is the request's sender.
    pub sending: bool,
}
