//! A piece's checksum: the wrapping sum of its 32-bit words, each times a factor for its place.
//!
//! Being a sum, it can be taken in any order and split anywhere, so thousands of a GPU's threads
//! can share it (`cuda/sums.cu`). A library's hash has a chain of steps instead. A word's factor is
//! an odd 32-bit key for its place in a row, times an odd 64-bit number for the piece and the row.
//! So a change within one word always shows, and so does a swap of two words of a row.

use fearless_simd::{Level, dispatch};
use kvferry_codecs::splitmix64;

use super::{Pool, copy, scatter::view};
use crate::layout::Segment;

const ROW_BYTES: usize = 2048;

/// Two to an entry, as the words lie in memory.
static KEYS: [u64; ROW_BYTES / 8] = {
    let (mut keys, mut word) = ([0; ROW_BYTES / 8], 0);
    while word < ROW_BYTES / 4 {
        keys[word / 2] |= ((splitmix64(word as u64 + 1) as u32 | 1) as u64) << (word % 2 * 32);
        word += 1;
    }
    keys
};

/// Where some bytes belong in a request.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Position {
    pub piece: u64,
    pub offset: usize,
}

impl Position {
    pub(super) fn seed(self) -> u64 {
        splitmix64(self.piece)
    }
}

pub(crate) fn of_bytes(position: Position, bytes: &[u8]) -> u64 {
    dispatch!(Level::new(), _ => of_rows(position.seed(), position.offset, bytes))
}

/// The sum of each segment of pools on the host.
pub(crate) fn of_segments(
    pools: &[Pool],
    segments: &[Segment],
    positions: &[Position],
) -> Vec<u64> {
    let sums = |parts: &[&[u8]]| {
        let sum = |(index, &position): (usize, &Position)| {
            parts.get(index + 1).into_iter().for_each(|next| copy::prefetch_heads(next));
            of_bytes(position, parts[index])
        };
        positions.iter().enumerate().map(sum).collect()
    };
    view(pools, segments, sums).expect("the host's memory can always be read")
}

#[inline(always)]
fn of_rows(seed: u64, mut offset: usize, mut bytes: &[u8]) -> u64 {
    let mut sum = 0u64;
    while !bytes.is_empty() {
        let (row, at) = ((offset / ROW_BYTES) as u64, offset % ROW_BYTES);
        let part;
        (part, bytes) = bytes.split_at(bytes.len().min(ROW_BYTES - at));
        let factor = splitmix64(seed.wrapping_add(row)) | 1;
        sum = sum.wrapping_add(keyed(at, part).wrapping_mul(factor));
        offset += part.len();
    }
    sum
}

/// For bytes of one row, from `at` on.
#[inline(always)]
fn keyed(at: usize, bytes: &[u8]) -> u64 {
    let (head, rest) = bytes.split_at(bytes.len().min(at.next_multiple_of(8) - at));
    let ((whole, tail), keys) = (rest.as_chunks::<8>(), &KEYS[at.div_ceil(8)..]);
    let mut sum = 0u64;
    for (words, &keys) in whole.iter().zip(keys) {
        sum = sum.wrapping_add(products(u64::from_le_bytes(*words), keys));
    }
    for (start, edge) in [(at, head), (at + bytes.len() - tail.len(), tail)] {
        for (at, &byte) in (start..).zip(edge) {
            sum = sum.wrapping_add(products(u64::from(byte) << (at % 8 * 8), KEYS[at / 8]));
        }
    }
    sum
}

#[inline(always)]
fn products(words: u64, keys: u64) -> u64 {
    ((words & 0xffff_ffff) * (keys & 0xffff_ffff)).wrapping_add((words >> 32) * (keys >> 32))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use rand::{RngCore, SeedableRng, rngs::SmallRng};

    use super::*;

    fn sum(piece: u64, offset: usize, bytes: &[u8]) -> u64 {
        of_bytes(Position { piece, offset }, bytes)
    }

    fn bytes() -> Vec<u8> {
        let mut bytes = vec![0; 5001];
        SmallRng::seed_from_u64(1).fill_bytes(&mut bytes);
        bytes
    }

    #[test]
    fn a_sum_does_not_depend_on_how_the_bytes_are_split() {
        let bytes = bytes();
        for size in [1, 3, 63, 256, 2049] {
            let parts = bytes.chunks(size).enumerate().map(|(at, part)| sum(7, at * size, part));
            assert_eq!(parts.fold(0, u64::wrapping_add), sum(7, 0, &bytes));
        }
    }

    #[test]
    fn any_flipped_bit_swap_or_other_piece_gives_another_sum() {
        let bytes = bytes();
        let mut sums = HashSet::from([sum(0, 0, &bytes)]);
        let mut changed = |change: &dyn Fn(&mut [u8])| {
            let mut copy = bytes.clone();
            change(&mut copy);
            sums.insert(sum(0, 0, &copy))
        };
        assert!((0..8 * bytes.len()).all(|bit| changed(&|it| it[bit / 8] ^= 1 << (bit % 8))));
        assert!((1..1250).all(|word| changed(&|it| it.as_chunks_mut::<4>().0.swap(0, word))));
        assert!(changed(&|it| it.as_chunks_mut::<ROW_BYTES>().0.swap(0, 1)));
        assert!((1..1000).all(|piece| sums.insert(sum(piece, 0, &bytes))));
        let keys = HashSet::<_>::from_iter(bytemuck::cast_slice::<u64, u32>(&KEYS));
        assert_eq!(keys.len(), ROW_BYTES / 4);
    }
}
