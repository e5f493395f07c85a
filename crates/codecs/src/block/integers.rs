//! Evenly spaced levels from a group's least value up: `value = least + level * step`.
//!
//! A group is one channel of a block, which keeps the keys' outlier channels to themselves, or one
//! token. The least value is exact. A step is rounded up to what can be stored, and is short
//! enough for `level * step` to be exact, so every CPU decodes alike.

use fearless_simd::{f32x8, prelude::*, u32x8};

use super::{
    Grid, UNIT_BYTES, Unit, load, narrow,
    packing::{Packer, Unpacker, packed_bytes},
    store, widen,
};

/// Adding it to a small `f32` leaves the nearest integer in the low bits.
const ROUNDER: f32 = (1 << 23) as f32;
/// Keeps the inverse of a step finite.
const LEAST_STEP: f32 = 1e-30;
/// A channel's step keeps the bits of an `f32` above these: its exponent and three more.
const STEP_SHIFT: u32 = 20;
/// For a pair of channels: two least values and two steps.
const CHANNEL_RANGE_BITS: usize = 2 * (16 + 8);
const TOKEN_RANGE_BYTES: usize = 4;

/// The header has the lowest step. The body has for each 16 channels their ranges and levels.
pub(super) fn bytes_by_channel(grid: Grid, bits: u8) -> usize {
    let column = CHANNEL_RANGE_BITS + grid.rows * 2 * usize::from(bits);
    packed_bytes(grid.row_bytes / UNIT_BYTES * column)
}

/// The body is each token's least value and step, as bf16; then the levels.
pub(super) fn bytes_by_token(grid: Grid, bits: u8) -> usize {
    grid.rows * TOKEN_RANGE_BYTES + packed_bytes(grid.units() * 2 * usize::from(bits))
}

/// The levels of a unit's even values and of its odd ones.
#[derive(Clone, Copy)]
struct Levels<S: Simd> {
    least: [f32x8<S>; 2],
    /// The step for decoding, and its inverse for encoding.
    factor: [f32x8<S>; 2],
    bits: u32,
}

impl<S: Simd> Levels<S> {
    #[inline(always)]
    fn alike(simd: S, least: f32, factor: f32, bits: u32) -> Self {
        let (least, factor) = (f32x8::splat(simd, least), f32x8::splat(simd, factor));
        Self { least: [least; 2], factor: [factor; 2], bits }
    }

    #[inline(always)]
    fn encode(self, simd: S, unit: &Unit, packer: &mut Packer<'_, S>) {
        let [even, odd] = widen(load(simd, unit));
        let even = ((even - self.least[0]) * self.factor[0] + ROUNDER).to_bits() & 0xff;
        let odd = ((odd - self.least[1]) * self.factor[1] + ROUNDER).to_bits() & 0xff;
        packer.push(even | (odd << self.bits), 2 * self.bits);
    }

    #[inline(always)]
    fn decode(self, unpacker: &mut Unpacker<'_, S>, unit: &mut Unit) {
        let pairs = unpacker.pop(2 * self.bits);
        let even: f32x8<S> = (pairs & ((1 << self.bits) - 1)).cast_signed().to_float();
        let odd: f32x8<S> = (pairs >> self.bits).cast_signed().to_float();
        let even = even.mul_add(self.factor[0], self.least[0]);
        store(narrow([even, odd.mul_add(self.factor[1], self.least[1])]), unit);
    }
}

fn steps_in(bits: u32) -> f32 {
    ((1 << bits) - 1) as f32
}

#[inline(always)]
pub(super) fn encode_by_channel<S: Simd>(
    simd: S,
    grid: Grid,
    bits: u8,
    largest: u16,
    raw: &[u8],
    out: &mut [u8],
) -> u32 {
    let bits = u32::from(bits);
    let per_step = steps_in(bits).recip();
    // A step is stored as one of the 256 below the widest that this block could need.
    let widest = 2.0 * f32::from_bits(u32::from(largest) << 16) * per_step;
    let lowest = (widest.to_bits().div_ceil(1 << STEP_SHIFT).saturating_sub(255))
        .max(LEAST_STEP.to_bits() >> STEP_SHIFT);

    let mut packer = Packer::new(simd, out);
    for column in 0..grid.row_bytes / UNIT_BYTES {
        let mut least = widen(load(simd, &grid.row(raw, 0)[column]));
        let mut most = least;
        for row in 1..grid.rows {
            let [even, odd] = widen(load(simd, &grid.row(raw, row)[column]));
            least = [least[0].min(even), least[1].min(odd)];
            most = [most[0].max(even), most[1].max(odd)];
        }
        // Adding zero turns -0 into 0, whichever of the two a processor picked.
        (least, most) = ([least[0] + 0.0, least[1] + 0.0], [most[0] + 0.0, most[1] + 0.0]);
        let mut factor = least;
        for half in 0..2 {
            let step = ((most[half] - least[half]) * per_step).to_bits();
            let step = ((step + ((1 << STEP_SHIFT) - 1)) >> STEP_SHIFT).max(lowest);
            factor[half] = f32x8::splat(simd, 1.0) / f32x8::from_bits(step << STEP_SHIFT);
            packer.push((least[half].to_bits() >> 8) | (step - lowest), 24);
        }
        let levels = Levels { least, factor, bits };
        for row in 0..grid.rows {
            levels.encode(simd, &grid.row(raw, row)[column], &mut packer);
        }
    }
    packer.finish();
    lowest
}

#[inline(always)]
pub(super) fn decode_by_channel<S: Simd>(
    simd: S,
    grid: Grid,
    bits: u8,
    lowest: u32,
    body: &[u8],
    raw: &mut [u8],
) {
    let mut unpacker = Unpacker::new(simd, body);
    for column in 0..grid.row_bytes / UNIT_BYTES {
        let (even, odd) = (unpacker.pop(24), unpacker.pop(24));
        let levels = Levels {
            least: [least_of(even), least_of(odd)],
            factor: [step_of(even, lowest), step_of(odd, lowest)],
            bits: bits.into(),
        };
        for row in 0..grid.rows {
            levels.decode(&mut unpacker, &mut grid.row_mut(raw, row)[column]);
        }
    }
}

#[inline(always)]
fn least_of<S: Simd>(range: u32x8<S>) -> f32x8<S> {
    f32x8::from_bits((range >> 8) << 16)
}

#[inline(always)]
fn step_of<S: Simd>(range: u32x8<S>, lowest: u32) -> f32x8<S> {
    f32x8::from_bits(((range & 0xff) + lowest) << STEP_SHIFT)
}

#[inline(always)]
pub(super) fn encode_by_token<S: Simd>(simd: S, grid: Grid, bits: u8, raw: &[u8], out: &mut [u8]) {
    let bits = u32::from(bits);
    let per_step = steps_in(bits).recip();
    let (ranges, levels) = out.split_at_mut(grid.rows * TOKEN_RANGE_BYTES);
    let ranges = ranges.as_chunks_mut::<TOKEN_RANGE_BYTES>().0;
    // All ranges come first, so that their long chains of dependent steps overlap.
    for (row, range) in ranges.iter_mut().enumerate() {
        let (mut least, mut most) = (f32x8::splat(simd, f32::MAX), f32x8::splat(simd, f32::MIN));
        for unit in grid.row(raw, row) {
            let [even, odd] = widen(load(simd, unit));
            (least, most) = (least.min(even.min(odd)), most.max(even.max(odd)));
        }
        let least = least.reduce_min() + 0.0;
        let step = ((most.reduce_max() - least) * per_step).max(LEAST_STEP);
        *range = ((least.to_bits() >> 16) | ((step.to_bits() + 0xffff) & !0xffff)).to_le_bytes();
    }
    let mut packer = Packer::new(simd, levels);
    for (row, range) in ranges.iter().enumerate() {
        let (least, step) = token_range(*range);
        let levels = Levels::alike(simd, least, step.recip(), bits);
        for unit in grid.row(raw, row) {
            levels.encode(simd, unit, &mut packer);
        }
    }
    packer.finish();
}

#[inline(always)]
pub(super) fn decode_by_token<S: Simd>(simd: S, grid: Grid, bits: u8, body: &[u8], raw: &mut [u8]) {
    let (ranges, levels) = body.split_at(grid.rows * TOKEN_RANGE_BYTES);
    let mut unpacker = Unpacker::new(simd, levels);
    for (row, range) in ranges.as_chunks().0.iter().enumerate() {
        let (least, step) = token_range(*range);
        let levels = Levels::alike(simd, least, step, bits.into());
        for unit in grid.row_mut(raw, row) {
            levels.decode(&mut unpacker, unit);
        }
    }
}

#[inline(always)]
fn token_range(stored: [u8; TOKEN_RANGE_BYTES]) -> (f32, f32) {
    let pair = u32::from_le_bytes(stored);
    (f32::from_bits(pair << 16), f32::from_bits(pair & !0xffff))
}
