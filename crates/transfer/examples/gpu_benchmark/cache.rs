//! The cache that is moved: 48 layers of 4 KV heads of 128 bf16 values, in pages of 16 tokens.

use std::ops::Range;

use kvferry_codecs::splitmix64;
use kvferry_transfer::{Layout, PagedCache, Pool};
use rand::{SeedableRng, rngs::SmallRng, seq::SliceRandom};

pub const PAGE_TOKENS: usize = 16;
const PIECE_BYTES: usize = 16 << 10;
const REGIONS: usize = 96;
pub const TOKEN_BYTES: usize = REGIONS * PIECE_BYTES / PAGE_TOKENS;

#[derive(Clone, Copy)]
pub struct Cache {
    pub pages: usize,
}

impl Cache {
    pub fn layout(self) -> Layout {
        PagedCache::new(48, 4, 256, self.pages as u32).layout("benchmark", "bf16").unwrap()
    }

    pub fn bytes(self) -> usize {
        self.pages * REGIONS * PIECE_BYTES
    }

    /// Each request takes other pages than the one before, so they are not in the GPU's cache.
    pub fn request(self, tokens: usize, number: usize, shuffle_seed: Option<u64>) -> Vec<u32> {
        let (mut ids, len) = (Vec::from_iter(0..self.pages as u32), tokens / PAGE_TOKENS);
        shuffle_seed.into_iter().for_each(|seed| ids.shuffle(&mut SmallRng::seed_from_u64(seed)));
        ids[number % (self.pages / len) * len..][..len].into()
    }

    /// Where these pages lie, region by region.
    pub fn pieces(self, ids: &[u32]) -> Vec<Range<usize>> {
        let start = |region, id| (region * self.pages + id as usize) * PIECE_BYTES;
        let starts = (0..REGIONS).flat_map(|region| ids.iter().map(move |&id| start(region, id)));
        starts.map(|start| start..start + PIECE_BYTES).collect()
    }
}

/// Joins neighbours, as the engine does.
pub fn merged(pieces: &[Range<usize>]) -> Vec<Range<usize>> {
    let runs = pieces.chunk_by(|a, b| a.end == b.start);
    runs.map(|run| run[0].start..run[run.len() - 1].end).collect()
}

/// The source pool's content: bf16 values of 1/8 to 2 and either sign, which tell their place.
pub fn pattern(bytes: Range<usize>) -> Vec<u8> {
    let word =
        |at| (splitmix64(at as u64) & 0x81ff_81ff_81ff_81ff | 0x3e00_3e00_3e00_3e00).to_le_bytes();
    Vec::from_iter((bytes.start / 8..bytes.end / 8).map(word)).into_flattened()
}

pub fn fill(pool: &Pool) {
    let step = REGIONS * PIECE_BYTES;
    for at in (0..pool.size()).step_by(step) {
        pool.write(at, &pattern(at..at + step)).unwrap();
    }
}

/// Checks that each piece holds its source's bytes, and clears it.
pub fn check_and_clear(pool: &Pool, from: &[Range<usize>], to: &[Range<usize>]) {
    let mut whole = vec![0; pool.size()];
    pool.read(0, &mut whole).unwrap();
    for (from, to) in from.iter().zip(to) {
        assert!(whole[to.clone()] == pattern(from.clone()), "wrong bytes landed at {to:?}");
        whole[to.clone()].fill(0);
    }
    pool.write(0, &whole).unwrap();
}
