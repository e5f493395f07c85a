//! What the sender's pool holds, and the check that it arrived.

use std::ops::Range;

use kvferry_codecs::{Coding, Piece};

const WORD: usize = size_of::<u64>();
/// 2^64 over the golden ratio: its multiples stay far apart, so each word tells its place.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// Which bits of each word vary, and which are set. No byte is zero, so that even one byte that
/// never arrived differs from a cleared page.
#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    free_bits: u64,
    set_bits: u64,
}

impl Pattern {
    /// Each two bytes are a bf16 of 1/8 to 2, of either sign, for the codecs.
    pub const BF16: Self =
        Self { free_bits: 0x81fe_81fe_81fe_81fe, set_bits: 0x3e01_3e01_3e01_3e01 };
    /// Each byte has one of 64 magnitudes, which `lossless` shrinks about as it does real E4M3.
    pub const FP8: Self =
        Self { free_bits: 0xbfbf_bfbf_bfbf_bfbf, set_bits: 0x4040_4040_4040_4040 };

    /// The words of the sender's pool from byte `offset` on, which is a multiple of eight.
    fn words(self, offset: usize) -> impl Iterator<Item = u64> {
        let mut count = ((offset / WORD) as u64).wrapping_mul(STEP);
        std::iter::repeat_with(move || {
            count = count.wrapping_add(STEP);
            count & self.free_bits | self.set_bits
        })
    }

    /// Fills the part of the sender's pool that starts at `offset`.
    pub fn fill(self, bytes: &mut [u8], offset: usize) {
        for (place, word) in bytes.as_chunks_mut::<WORD>().0.iter_mut().zip(self.words(offset)) {
            *place = word.to_le_bytes();
        }
    }

    /// Whether these are the bytes at `offset` in the sender's pool.
    pub fn matches(self, bytes: &[u8], offset: usize) -> bool {
        if !offset.is_multiple_of(WORD) {
            return bytes == self.at(offset, bytes.len());
        }
        let (whole, rest) = bytes.as_chunks::<WORD>();
        let mut expected = self.words(offset);
        // No early exit, so that the loop is vectorised.
        let differences = whole.iter().zip(&mut expected);
        let differences =
            differences.fold(0, |all, (got, word)| all | u64::from_le_bytes(*got) ^ word);
        differences == 0 && expected.next().is_some_and(|word| word.to_le_bytes().starts_with(rest))
    }

    fn at(self, offset: usize, len: usize) -> Vec<u8> {
        let skipped = offset % WORD;
        let mut bytes = vec![0; (skipped + len).next_multiple_of(WORD)];
        self.fill(&mut bytes, offset - skipped);
        bytes.truncate(skipped + len);
        bytes.drain(..skipped);
        bytes
    }

    /// What a codec makes of the piece that has these parts of the sender's pool.
    pub fn through(self, coding: &Coding, piece: &Piece, parts: &[Range<usize>]) -> Vec<u8> {
        let mut raw =
            Vec::from_iter(parts.iter().map(|part| self.at(part.start, part.len()))).concat();
        let mut coded = vec![0; piece.most_coded_bytes()];
        piece.encode(coding, &raw, &mut coded);
        piece.decode(&coded, &mut raw).expect("it was just encoded");
        raw
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool() -> Vec<u8> {
        let mut pool = vec![0; 4096];
        Pattern::BF16.fill(&mut pool, 0);
        pool
    }

    #[test]
    fn a_piece_matches_only_its_own_place() {
        let pool = pool();
        for offset in 0..3968 {
            assert_eq!(Pattern::BF16.matches(&pool[512..640], offset), offset == 512);
            assert_eq!(Pattern::BF16.matches(&pool[515..640], offset), offset == 515);
        }
    }

    #[test]
    fn any_one_wrong_or_missing_byte_is_found() {
        let piece = pool()[512..615].to_vec();
        assert!(Pattern::BF16.matches(&piece, 512));
        for place in 0..piece.len() {
            for damage in [0, piece[place] ^ 0x80, piece[place] ^ 1] {
                let mut damaged = piece.clone();
                damaged[place] = damage;
                assert!(!Pattern::BF16.matches(&damaged, 512), "byte {place}");
            }
        }
    }
}
