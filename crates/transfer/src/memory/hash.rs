//! Hashing pages, piece by piece.

use std::{hash::Hasher, io, ops::Range};

use twox_hash::XxHash3_64;

use super::{Pool, copy, scatter::view};
use crate::layout::Segment;

/// Its value does not depend on how the bytes are split.
pub(crate) fn of_bytes(parts: &[&[u8]]) -> u64 {
    if let [whole] = parts {
        return XxHash3_64::oneshot(whole);
    }
    let mut state = XxHash3_64::new();
    parts.iter().for_each(|part| state.write(part));
    state.finish()
}

/// The hash of each piece. The pieces' segments follow each other, and `ends` says where each stops.
pub(crate) fn of_pieces(
    pools: &[Pool],
    segments: &[Segment],
    ends: &[usize],
) -> io::Result<Vec<u64>> {
    let pieces = [0].iter().chain(ends).zip(ends).map(|(&start, &end)| start..end);
    view(pools, segments, |parts| {
        let of_piece = |piece: Range<usize>| {
            parts.get(piece.end).into_iter().for_each(|next| copy::prefetch_heads(next));
            of_bytes(&parts[piece])
        };
        pieces.map(of_piece).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_has_its_published_value_however_the_bytes_are_split() {
        assert_eq!(of_bytes(&[]), 0x2d06_8005_38d3_94c2);
        let bytes = Vec::from_iter((0..5000u32).map(|at| ((at * at) >> 3) as u8));
        for size in [1, 63, 256, 1025] {
            assert_eq!(of_bytes(&Vec::from_iter(bytes.chunks(size))), of_bytes(&[&bytes]));
        }
    }
}
