//! The end-to-end checksum.
//!
//! Each side reads its own pool. A request's digest is a sum over its pieces, so it does not depend
//! on how they were sliced or in which order they arrived. Under a codec the pools may rightly
//! differ, so it sums the coded slices.

use kvferry_codecs::splitmix64;

use crate::{
    Pool,
    memory::hash,
    os::host,
    protocol::{Digest, Slice},
};

/// The slice's share of the digest.
pub(super) fn digest(pools: &[Pool], Slice { work, pieces }: &Slice) -> Digest {
    let mut digest = Digest::default();
    if !work.checksum {
        return digest;
    }
    let (mut segments, mut ends, mut own) = (Vec::new(), Vec::new(), Vec::new());
    for piece in pieces.clone() {
        work.segments(piece..piece + 1, &mut own);
        segments.extend(&own);
        ends.push(segments.len());
    }
    // A page that cannot be read must match nothing.
    let hashes =
        hash::of_pieces(pools, &segments, &ends).unwrap_or_else(|_| vec![host::random() as u64]);
    for (piece, value) in pieces.clone().zip(hashes) {
        digest.add(work.plan.layer_of(piece), term(piece, value));
    }
    digest
}

pub(super) fn coded_digest(Slice { work, pieces }: &Slice, coded: &[u8]) -> Digest {
    let mut digest = Digest::default();
    if work.checksum {
        digest.add(work.plan.layer_of(pieces.start), term(pieces.start, hash::of_bytes(&[coded])));
    }
    digest
}

/// Without the piece's number, two pieces that swapped places would leave the sum alone.
fn term(piece: u64, value: u64) -> u64 {
    splitmix64(splitmix64(piece) ^ value)
}
