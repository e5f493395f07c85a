//! An fp8 cache, exactly, in seven or six bits a value: most magnitudes lie in a narrow window.
//!
//! A code is a sign and a place in the window, whose last place is an escape. The header has the
//! window's start and the number of escapes. The body has the packed codes, and then each escape's
//! byte, padded with zeros to a whole word. Seven bits suit E4M3, and six E5M2.

use fearless_simd::{prelude::*, u8x32, u32x8};

use super::{
    Grid, load,
    packing::{Packer, Unpacker, packed_bytes},
    store,
};

pub(super) const BITS: [u8; 2] = [6, 7];
const MAGNITUDES: usize = 128;
/// The window is chosen from one row in this many.
const SAMPLED_ROWS: usize = 4;
const EACH_BYTE: u32 = 0x0101_0101;

pub(super) fn bytes(grid: Grid, bits: u8) -> usize {
    packed_bytes(grid.units() * 4 * usize::from(bits))
}

pub(super) fn escape_bytes(header: u32) -> usize {
    (header as usize >> 8).next_multiple_of(4)
}

/// Also the number of magnitudes in the window.
fn escape_of(bits: u8) -> u8 {
    (1 << (bits - 1)) - 1
}

/// The bits and the window's start that save most. Of equals, it takes more bits and the lower start.
pub(super) fn choose_window(grid: Grid, raw: &[u8]) -> (u8, u8) {
    let mut below = [0u32; MAGNITUDES + 1];
    for row in (0..grid.rows).step_by(SAMPLED_ROWS) {
        grid.row(raw, row)
            .as_flattened()
            .iter()
            .for_each(|byte| below[1 + usize::from(byte & 0x7f)] += 1);
    }
    (1..=MAGNITUDES).for_each(|at| below[at] += below[at - 1]);
    let rank = |bits: u8| {
        let windows = below.iter().zip(&below[escape_of(bits).into()..]).zip(0u32..);
        let score = |inside: u32| 8 * inside + u32::from(8 - bits) * below[MAGNITUDES];
        windows
            .map(|((low, high), start)| {
                score(high - low) << 8 | u32::from(bits - 6) << 7 | (127 - start)
            })
            .fold(0, u32::max)
    };
    let best = rank(BITS[0]).max(rank(BITS[1])) as u8;
    (6 + (best >> 7), 127 - (best & 127))
}

/// Returns the header, unless `out` has no room for the escapes.
#[inline(always)]
pub(super) fn encode<S: Simd>(
    simd: S,
    grid: Grid,
    bits: u8,
    start: u8,
    raw: &[u8],
    out: &mut [u8],
) -> Option<u32> {
    let (body, escapes) = out.split_at_mut(bytes(grid, bits));
    let (escape, bits) = (u8x32::splat(simd, escape_of(bits)), u32::from(bits));
    let (mut packer, mut count) = (Packer::new(simd, body), 0);
    for row in 0..grid.rows {
        for unit in grid.row(raw, row) {
            let values = load(simd, unit);
            let places = ((values.bitcast::<u8x32<S>>() & 0x7f) - start).min(escape);
            let mut lanes = places.simd_eq(escape).to_bitmask();
            while lanes != 0 {
                *escapes.get_mut(count)? = unit[lanes.trailing_zeros() as usize];
                (count, lanes) = (count + 1, lanes & (lanes - 1));
            }
            let codes =
                places.bitcast::<u32x8<S>>() | ((values & (0x80 * EACH_BYTE)) >> (8 - bits));
            let pairs = (codes & 0x00ff_00ff) | ((codes & 0xff00_ff00) >> (8 - bits));
            packer.push((pairs & 0xffff) | ((pairs >> 16) << (2 * bits)), 4 * bits);
        }
    }
    packer.finish();
    escapes[count..count.next_multiple_of(4)].fill(0);
    Some((count as u32) << 8 | u32::from(start))
}

#[inline(always)]
pub(super) fn decode<S: Simd>(
    simd: S,
    grid: Grid,
    bits: u8,
    header: u32,
    body: &[u8],
    raw: &mut [u8],
) {
    let (body, escapes) = body.split_at(bytes(grid, bits));
    let (escape, bits) = (u8x32::splat(simd, escape_of(bits)), u32::from(bits));
    let (mut unpacker, mut escapes) = (Unpacker::new(simd, body), escapes.iter());
    let code_in_each_half = ((1 << bits) - 1) * 0x0001_0001;
    for row in 0..grid.rows {
        for unit in grid.row_mut(raw, row) {
            let field = unpacker.pop(4 * bits);
            let pairs = (field & ((1 << (2 * bits)) - 1)) | ((field >> (2 * bits)) << 16);
            let codes = (pairs & code_in_each_half) | (((pairs >> bits) & code_in_each_half) << 8);
            let places = codes.bitcast::<u8x32<S>>() & escape;
            let magnitudes: u32x8<S> = ((places + header as u8) & 0x7f).bitcast();
            store(magnitudes | ((codes << (8 - bits)) & (0x80 * EACH_BYTE)), unit);
            let mut lanes = places.simd_eq(escape).to_bitmask();
            while lanes != 0 {
                unit[lanes.trailing_zeros() as usize] = escapes.next().copied().unwrap_or(0);
                lanes &= lanes - 1;
            }
        }
    }
}
