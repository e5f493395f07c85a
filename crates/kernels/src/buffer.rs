//! Memory aligned to cache lines, so that no vector load straddles two.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};

use crate::simd::Simd;

/// Words in a cache line.
pub(crate) const LINE: usize = 16;

/// Words that start on a cache line.
#[derive(Default)]
pub(crate) struct Aligned {
    storage: Vec<f32>,
    start: usize,
}

impl Aligned {
    pub(crate) fn zeroed(len: usize) -> Self {
        let mut storage = vec![0.0; len + LINE];
        let start = (storage.as_ptr().addr() / size_of::<f32>()).wrapping_neg() % LINE;
        storage.truncate(start + len);
        Self { storage, start }
    }
}

impl Deref for Aligned {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &self.storage[self.start..]
    }
}

impl DerefMut for Aligned {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.storage[self.start..]
    }
}

/// Starts fetching `words`, where the hardware would not guess that they come next.
#[inline(always)]
pub(crate) fn prefetch_all<S: Simd>(s: S, words: &[f32]) {
    // The last word may lie in one line more, if the first is not aligned.
    for at in (0..words.len()).step_by(LINE) {
        s.prefetch(&words[at]);
    }
    s.prefetch(words.as_ptr_range().end.wrapping_sub(1));
}

/// Fetches a range of memory into the cache a little at a time.
#[derive(Clone, Copy)]
pub(crate) struct Lookahead {
    at: *const f32,
    stride: usize,
}

impl Lookahead {
    /// Covers `words` in `steps` steps, or as much of it as one line a step can.
    #[inline(always)]
    pub(crate) fn new(words: &[f32], steps: usize) -> Self {
        Self { at: words.as_ptr(), stride: words.len().div_ceil(steps.max(1)).min(LINE) }
    }

    #[inline(always)]
    pub(crate) fn step<S: Simd>(&mut self, s: S) {
        s.prefetch(self.at);
        self.at = self.at.wrapping_add(self.stride);
    }
}

/// Lends `work` aligned slices of the given lengths, which hold whatever this thread last left.
pub(crate) fn with_scratch<const N: usize>(
    lengths: [usize; N],
    work: impl FnOnce([&mut [f32]; N]),
) {
    thread_local!(static SCRATCH: Cell<Aligned> = Cell::default());
    let total = lengths.iter().map(|len| len.next_multiple_of(LINE)).sum();
    let mut scratch = SCRATCH.take();
    if scratch.len() < total {
        scratch = Aligned::zeroed(total);
    }
    let mut rest = &mut scratch[..];
    work(lengths.map(|len| {
        let part = rest.split_off_mut(..len.next_multiple_of(LINE)).expect("counted in the total");
        &mut part[..len]
    }));
    SCRATCH.set(scratch);
}
