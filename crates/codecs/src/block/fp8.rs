//! E4M3 floats, scaled by the power of two that puts the block's largest value in `128..256`.
//!
//! The header has the largest value's exponent, and the body the packed values.

use fearless_simd::{f32x8, prelude::*, u32x8};

use super::{
    Grid, load, narrow,
    packing::{Packer, Unpacker, packed_bytes},
    store, widen,
};

const PAIR_BITS: u32 = 16;
/// From the exponent bias of `f32` to that of E4M3.
const REBIAS: u32 = (127 - 7) << 23;
const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
/// An `f32` of this size counts in the steps of E4M3's subnormals, 2^-9.
const SUBNORMAL_GRID: f32 = 16384.0;
/// Keeps the scale and its inverse finite.
const LEAST_EXPONENT: u8 = 32;

pub(super) fn bytes(grid: Grid) -> usize {
    packed_bytes(grid.units() * PAIR_BITS as usize)
}

/// What an E4M3 value of 1 stands for.
fn unit_of(exponent: u8) -> f32 {
    f32::from_bits(u32::from(exponent.max(LEAST_EXPONENT) - 7) << 23)
}

#[inline(always)]
pub(super) fn encode<S: Simd>(
    simd: S,
    grid: Grid,
    largest: u16,
    raw: &[u8],
    out: &mut [u8],
) -> u32 {
    let exponent = (largest >> 7) as u8;
    let scale = unit_of(exponent).recip();
    let mut packer = Packer::new(simd, out);
    for row in 0..grid.rows {
        for unit in grid.row(raw, row) {
            let [even, odd] = widen(load(simd, unit));
            packer.push(to_e4m3(even * scale) | (to_e4m3(odd * scale) << 8), PAIR_BITS);
        }
    }
    packer.finish();
    exponent.into()
}

#[inline(always)]
pub(super) fn decode<S: Simd>(simd: S, grid: Grid, header: u32, body: &[u8], raw: &mut [u8]) {
    let (scale, mut unpacker) = (unit_of(header as u8), Unpacker::new(simd, body));
    for row in 0..grid.rows {
        for unit in grid.row_mut(raw, row) {
            let pairs = unpacker.pop(PAIR_BITS);
            store(narrow([from_e4m3(pairs) * scale, from_e4m3(pairs >> 8) * scale]), unit);
        }
    }
}

/// Rounds to the nearest, and ties to even.
#[inline(always)]
fn to_e4m3<S: Simd>(value: f32x8<S>) -> u32x8<S> {
    let magnitude = value.abs();
    let bits = magnitude.to_bits();
    let normal = (bits - (REBIAS - 0x7_ffff) + ((bits >> 20) & 1)) >> 20;
    let subnormal = (magnitude + SUBNORMAL_GRID).to_bits() & 0xf;
    magnitude.simd_lt(SMALLEST_NORMAL).select(subnormal, normal) | ((value.to_bits() >> 24) & 0x80)
}

/// Reads the low byte of each lane.
#[inline(always)]
fn from_e4m3<S: Simd>(codes: u32x8<S>) -> f32x8<S> {
    let magnitude = codes & 0x7f;
    let normal = f32x8::from_bits((magnitude << 20) + REBIAS);
    let subnormal = f32x8::from_bits(magnitude | SUBNORMAL_GRID.to_bits()) - SUBNORMAL_GRID;
    let value = normal.simd_lt(SMALLEST_NORMAL).select(subnormal, normal);
    f32x8::from_bits(value.to_bits() | ((codes & 0x80) << 24))
}
