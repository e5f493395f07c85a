//! Eight bit streams side by side, one in each 32-bit lane.

use std::slice;

use fearless_simd::{prelude::*, u32x8};

use super::{UNIT_BYTES, Unit, load, store};

/// The size of a stream that holds this many bits in each lane.
pub(super) fn packed_bytes(lane_bits: usize) -> usize {
    lane_bits.div_ceil(32) * UNIT_BYTES
}

pub(super) struct Packer<'a, S: Simd> {
    out: slice::IterMut<'a, Unit>,
    held: u32x8<S>,
    filled: u32,
}

impl<'a, S: Simd> Packer<'a, S> {
    #[inline(always)]
    pub fn new(simd: S, out: &'a mut [u8]) -> Self {
        Self { out: out.as_chunks_mut().0.iter_mut(), held: u32x8::splat(simd, 0), filled: 0 }
    }

    /// Each lane must fit in `bits`, which is below 32.
    #[inline(always)]
    pub fn push(&mut self, lanes: u32x8<S>, bits: u32) {
        self.held |= lanes << self.filled;
        self.filled += bits;
        if self.filled >= 32 {
            self.write();
            self.filled -= 32;
            self.held = lanes >> (bits - self.filled);
        }
    }

    #[inline(always)]
    pub fn finish(mut self) {
        if self.filled > 0 {
            self.write();
        }
    }

    #[inline(always)]
    fn write(&mut self) {
        store(self.held, self.out.next().expect("a block's size is checked first"));
    }
}

pub(super) struct Unpacker<'a, S: Simd> {
    simd: S,
    input: slice::Iter<'a, Unit>,
    held: u32x8<S>,
    left: u32,
}

impl<'a, S: Simd> Unpacker<'a, S> {
    #[inline(always)]
    pub fn new(simd: S, input: &'a [u8]) -> Self {
        Self { simd, input: input.as_chunks().0.iter(), held: u32x8::splat(simd, 0), left: 0 }
    }

    #[inline(always)]
    pub fn pop(&mut self, bits: u32) -> u32x8<S> {
        let mut lanes = self.held;
        if self.left >= bits {
            self.held >>= bits;
        } else {
            let next = load(self.simd, self.input.next().expect("a block's size is checked first"));
            lanes |= next << self.left;
            self.held = next >> (bits - self.left);
            self.left += 32;
        }
        self.left -= bits;
        lanes & ((1 << bits) - 1)
    }
}
