//! What a codec does for the slices of one pull.

use std::io;

use kvferry_codecs::Damaged;

use super::Driver;
use crate::{Cause, protocol::Slice};

pub(super) trait Coder: Send + Sync {
    /// Whether the slice's bytes pass through `raw`. If not, `raw` is empty: the coder reads the
    /// pages itself, and writes and reports them when it can.
    fn is_staged(&self, slice: &Slice) -> bool;

    fn most_coded_bytes(&self, slice: &Slice, driver: &Driver) -> io::Result<usize>;

    /// Replaces what `coded` holds. `raw` is spoilt.
    fn encode(
        &self,
        slice: &Slice,
        raw: &mut [u8],
        coded: &mut Vec<u8>,
        driver: &Driver,
    ) -> io::Result<()>;

    fn decode(
        &self,
        slice: &Slice,
        coded: &[u8],
        raw: &mut [u8],
        driver: &Driver,
    ) -> io::Result<()>;
}

pub(super) fn damaged(error: Damaged) -> io::Error {
    Cause::ProtocolViolation.io_error(format_args!("it broke the protocol: {error}"))
}
