//! What the lanes of one worker share.

use super::coder::Coder;
use crate::transport::Driver;

/// Padding and discarded payload pass through a buffer of this size.
const BUFFER_BYTES: usize = 64 << 10;

pub(super) struct LaneResources {
    pub driver: Driver,
    pub buffer: Vec<u8>,
    pub coder: Coder,
}

impl LaneResources {
    pub fn new(driver: Driver) -> Self {
        Self { driver, buffer: vec![0; BUFFER_BYTES], coder: Coder::default() }
    }
}
