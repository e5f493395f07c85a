//! The bounds within which the state machine works.

use crate::os::clock::Time;

/// Requests up to this size take the express lane, unless that many already wait for it.
pub(super) const EXPRESS_BYTES: u64 = 4 << 20;
pub(super) const EXPRESS_BACKLOG: usize = 2;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Limits {
    pub lease: Time,
    pub max_requests: usize,
    /// One more than the last layer in the pools.
    pub layers: u32,
    pub slice_bytes: u64,
    /// Each visit to the pools costs a kernel launch, so slices are cut coarser.
    pub pools_on_gpu: bool,
}
