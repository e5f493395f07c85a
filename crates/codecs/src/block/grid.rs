//! A block's values as they lie in a page, and how they are loaded and stored.

use fearless_simd::{f32x8, prelude::*, u8x32, u32x8};

pub(crate) const MAX_ROWS: usize = 32;

/// In values. It keeps a value's index in its block within 16 bits.
pub(crate) const MAX_WIDTH: usize = 1024;

pub(crate) const UNIT_BYTES: usize = 32;

/// Where a block's rows lie.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Grid {
    pub rows: usize,
    pub row_bytes: usize,
    pub stride: usize,
}

pub(super) type Unit = [u8; UNIT_BYTES];

impl Grid {
    pub(super) fn units(self) -> usize {
        self.rows * self.row_bytes / UNIT_BYTES
    }

    #[inline(always)]
    pub(super) fn row(self, raw: &[u8], row: usize) -> &[Unit] {
        raw[row * self.stride..][..self.row_bytes].as_chunks().0
    }

    #[inline(always)]
    pub(super) fn row_mut(self, raw: &mut [u8], row: usize) -> &mut [Unit] {
        raw[row * self.stride..][..self.row_bytes].as_chunks_mut().0
    }
}

#[inline(always)]
pub(super) fn load<S: Simd>(simd: S, unit: &Unit) -> u32x8<S> {
    u8x32::load_array_ref(simd, unit).bitcast()
}

#[inline(always)]
pub(super) fn store<S: Simd>(pairs: u32x8<S>, unit: &mut Unit) {
    pairs.bitcast::<u8x32<S>>().store_array(unit);
}

/// The even values of a unit, and the odd ones.
#[inline(always)]
pub(super) fn widen<S: Simd>(pairs: u32x8<S>) -> [f32x8<S>; 2] {
    [(pairs << 16).bitcast(), (pairs & 0xffff_0000).bitcast()]
}

/// The inverse of [`widen`], rounding to the nearest bf16.
#[inline(always)]
pub(super) fn narrow<S: Simd>([even, odd]: [f32x8<S>; 2]) -> u32x8<S> {
    ((even.to_bits() + 0x8000) >> 16) | ((odd.to_bits() + 0x8000) & 0xffff_0000)
}
