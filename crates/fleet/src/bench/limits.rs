//! The limits that sweeps, loads and listeners share.

/// The most senders of a load.
pub const MAX_SENDERS: usize = 64;

pub(super) const MAX_TOKENS: u32 = 1 << 22;

pub(super) const MAX_REQUESTS: u64 = 1_000_000;
