//! Twelve bits a value: nearly all exponents of a block lie within 15 of its largest.
//!
//! The body is the lowest such exponent, the number of exceptions, and the packed values. Each
//! exception follows as its index and its bits.

use fearless_simd::{prelude::*, u16x16, u32x8};

use super::{
    Grid, UNIT_BYTES, load,
    packing::{Packer, Unpacker, packed_bytes},
    store,
};
use crate::Damaged;

const HEADER_BYTES: usize = 3;
const PAIR_BITS: u32 = 24;
const EXCEPTION_BYTES: usize = 4;

pub(super) fn bytes(grid: Grid) -> usize {
    HEADER_BYTES + packed_bytes(grid.units() * PAIR_BITS as usize)
}

/// Returns the bytes of the exceptions, unless `out` has no room for them.
#[inline(always)]
pub(super) fn encode<S: Simd>(
    simd: S,
    grid: Grid,
    largest: u16,
    raw: &[u8],
    out: &mut [u8],
) -> Option<usize> {
    let lowest = (largest >> 7).saturating_sub(15);
    let floor = u16x16::splat(simd, lowest << 7);
    let (body, exceptions) = out.split_at_mut(bytes(grid));
    let (header, body) = body.split_at_mut(HEADER_BYTES);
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
    header[0] = lowest as u8;
    header[1..].copy_from_slice(&count.to_le_bytes());
    Some(usize::from(count) * EXCEPTION_BYTES)
}

/// Returns the bytes of the exceptions, which are at the front of `rest`.
#[inline(always)]
pub(super) fn decode<S: Simd>(
    simd: S,
    grid: Grid,
    body: &[u8],
    rest: &[u8],
    raw: &mut [u8],
) -> Result<usize, Damaged> {
    let floor = u16x16::splat(simd, u16::from(body[0]) << 7);
    let mut unpacker = Unpacker::new(simd, &body[HEADER_BYTES..]);
    for row in 0..grid.rows {
        for unit in grid.row_mut(raw, row) {
            let pairs = unpacker.pop(PAIR_BITS);
            let codes: u16x16<S> = ((pairs & 0xfff) | ((pairs << 4) & 0xfff_0000)).bitcast();
            store((((codes & 0x7ff) + floor) | ((codes & 0x800) << 4)).bitcast(), unit);
        }
    }
    let count = usize::from(u16::from_le_bytes([body[1], body[2]]));
    let exceptions = rest.as_chunks::<EXCEPTION_BYTES>().0.get(..count).ok_or(Damaged)?;
    for &[low, high, first, second] in exceptions {
        let at = 2 * usize::from(u16::from_le_bytes([low, high]));
        if at >= grid.rows * grid.row_bytes {
            return Err(Damaged);
        }
        let row = grid.row_mut(raw, at / grid.row_bytes).as_flattened_mut();
        row[at % grid.row_bytes..][..2].copy_from_slice(&[first, second]);
    }
    Ok(count * EXCEPTION_BYTES)
}
