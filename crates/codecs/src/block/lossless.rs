//! Twelve bits a value: nearly all exponents of a block lie within 15 of its largest.
//!
//! The header has the lowest such exponent and the number of exceptions, and the body the packed
//! values. Each exception follows as its index and its bits.

use fearless_simd::{prelude::*, u16x16, u32x8};

use super::{
    Grid, UNIT_BYTES, load,
    packing::{Packer, Unpacker, packed_bytes},
    store,
};

const PAIR_BITS: u32 = 24;
const EXCEPTION_BYTES: usize = 4;

pub(super) fn bytes(grid: Grid) -> usize {
    packed_bytes(grid.units() * PAIR_BITS as usize)
}

pub(super) fn exception_bytes(header: u32) -> usize {
    (header >> 8) as usize * EXCEPTION_BYTES
}

pub(super) fn lie_within(exceptions: &[u8], grid: Grid) -> bool {
    exceptions.as_chunks().0.iter().all(|it| place_of(it) < grid.rows * grid.row_bytes)
}

/// In bytes, as if the rows had no gaps.
fn place_of(&[low, high, ..]: &[u8; EXCEPTION_BYTES]) -> usize {
    2 * usize::from(u16::from_le_bytes([low, high]))
}

/// Returns the header, unless `out` has no room for the exceptions.
#[inline(always)]
pub(super) fn encode<S: Simd>(
    simd: S,
    grid: Grid,
    largest: u16,
    raw: &[u8],
    out: &mut [u8],
) -> Option<u32> {
    let lowest = (largest >> 7).saturating_sub(15);
    let floor = u16x16::splat(simd, lowest << 7);
    let (body, exceptions) = out.split_at_mut(bytes(grid));
    let exceptions = exceptions.as_chunks_mut::<EXCEPTION_BYTES>().0;
    let (mut packer, mut count) = (Packer::new(simd, body), 0u16);
    for row in 0..grid.rows {
        for (column, unit) in grid.row(raw, row).iter().enumerate() {
            let values: u16x16<S> = load(simd, unit).bitcast();
            let magnitudes = values & 0x7fff;
            let too_small = magnitudes.simd_lt(floor);
            if too_small.any_true() {
                let mut lanes = too_small.to_bitmask();
                while lanes != 0 {
                    let lane = lanes.trailing_zeros() as usize;
                    let index = (row * grid.row_bytes + column * UNIT_BYTES) / 2 + lane;
                    let [low, high] = (index as u16).to_le_bytes();
                    *exceptions.get_mut(usize::from(count))? =
                        [low, high, unit[2 * lane], unit[2 * lane + 1]];
                    (count, lanes) = (count + 1, lanes & (lanes - 1));
                }
            }
            let codes: u32x8<S> =
                (magnitudes.saturating_sub(floor) | ((values & 0x8000) >> 4)).bitcast();
            packer.push((codes & 0xfff) | ((codes >> 4) & 0xff_f000), PAIR_BITS);
        }
    }
    packer.finish();
    Some(u32::from(count) << 8 | u32::from(lowest))
}

#[inline(always)]
pub(super) fn decode<S: Simd>(simd: S, grid: Grid, header: u32, body: &[u8], raw: &mut [u8]) {
    let floor = u16x16::splat(simd, u16::from(header as u8) << 7);
    let (body, exceptions) = body.split_at(bytes(grid));
    let mut unpacker = Unpacker::new(simd, body);
    for row in 0..grid.rows {
        for unit in grid.row_mut(raw, row) {
            let pairs = unpacker.pop(PAIR_BITS);
            let codes: u16x16<S> = ((pairs & 0xfff) | ((pairs << 4) & 0xfff_0000)).bitcast();
            store((((codes & 0x7ff) + floor) | ((codes & 0x800) << 4)).bitcast(), unit);
        }
    }
    for exception in exceptions.as_chunks().0 {
        let at = place_of(exception);
        let row = grid.row_mut(raw, at / grid.row_bytes).as_flattened_mut();
        row[at % grid.row_bytes..][..2].copy_from_slice(&exception[2..]);
    }
}
