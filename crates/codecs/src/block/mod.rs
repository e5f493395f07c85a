//! Codes one block: up to 32 tokens of one head's keys or values. Its first byte names the scheme, and
//! the next three are the scheme's own. All that follows is in 32-bit words, which suits a GPU.
//!
//! The unit of work is 16 values, held as 8 pairs in 32-bit lanes. Widening to `f32` is then a
//! shift or a mask, and packing works within lanes, so no scheme needs a shuffle.

mod bytes;
mod fp8;
mod grid;
mod integers;
mod lossless;
mod packing;

use std::ops::RangeInclusive;

use fearless_simd::{prelude::*, u16x16};

use crate::Damaged;
pub(crate) use grid::{Grid, MAX_ROWS, MAX_WIDTH, UNIT_BYTES};
use grid::{Unit, load, narrow, store, widen};

const HEADER_BYTES: usize = 4;
pub(crate) const BITS: RangeInclusive<u8> = 2..=8;
/// The bf16 magnitude of 2^120. From there up, NaN and infinity included, arithmetic may overflow.
const TOO_LARGE: u16 = (127 + 120) << 7;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scheme {
    Raw,
    Lossless,
    Fp8,
    /// Integers of this many bits, with a range for each channel.
    ByChannel(u8),
    /// Likewise for each token.
    ByToken(u8),
    /// For an fp8 cache. Its encoder chooses the bits itself.
    Bytes(u8),
}

impl Scheme {
    pub fn tag(self) -> u8 {
        match self {
            Self::Raw => 0,
            Self::Lossless => 1,
            Self::Fp8 => 2,
            Self::ByChannel(bits) => 0x10 | bits,
            Self::ByToken(bits) => 0x20 | bits,
            Self::Bytes(bits) => 0x30 | bits,
        }
    }

    fn from_tag(tag: u8) -> Option<Self> {
        let bits = tag & 0xf;
        let sized = [Self::ByChannel(bits), Self::ByToken(bits)].into_iter();
        let mut all = [Self::Raw, Self::Lossless, Self::Fp8]
            .into_iter()
            .chain(sized.filter(|_| BITS.contains(&bits)))
            .chain(bytes::BITS.map(Self::Bytes));
        all.find(|scheme| scheme.tag() == tag)
    }

    /// The bytes after the header, but for exceptions and escapes.
    fn bytes(self, grid: Grid) -> usize {
        match self {
            Self::Raw => grid.rows * grid.row_bytes,
            Self::Lossless => lossless::bytes(grid),
            Self::Fp8 => fp8::bytes(grid),
            Self::ByChannel(bits) => integers::bytes_by_channel(grid, bits),
            Self::ByToken(bits) => integers::bytes_by_token(grid, bits),
            Self::Bytes(bits) => bytes::bytes(grid, bits),
        }
    }

    fn code_bytes(self, grid: Grid, own: u32) -> usize {
        let exceptions = match self {
            Self::Lossless => lossless::exception_bytes(own),
            Self::Bytes(_) => bytes::escape_bytes(own),
            _ => 0,
        };
        HEADER_BYTES + self.bytes(grid) + exceptions
    }
}

/// Returns the bytes written. A block that the scheme would not shrink, or cannot hold, goes raw.
#[inline(always)]
pub(crate) fn encode<S: Simd>(
    simd: S,
    scheme: Scheme,
    grid: Grid,
    raw: &[u8],
    out: &mut [u8],
) -> usize {
    let (scheme, largest, window) = match scheme {
        Scheme::Bytes(_) => {
            let (bits, start) = bytes::choose_window(grid, raw);
            (Scheme::Bytes(bits), 0, start)
        }
        _ => (scheme, largest_magnitude(simd, grid, raw), 0),
    };
    let raw_bytes = Scheme::Raw.bytes(grid);
    let (header, out) = out[..HEADER_BYTES + raw_bytes].split_at_mut(HEADER_BYTES);
    if scheme.bytes(grid) < raw_bytes && largest < TOO_LARGE {
        // The scheme's part of the header.
        let own = match scheme {
            Scheme::Raw => None,
            Scheme::Bytes(bits) => bytes::encode(simd, grid, bits, window, raw, out),
            Scheme::Lossless => lossless::encode(simd, grid, largest, raw, out),
            Scheme::Fp8 => Some(fp8::encode(simd, grid, largest, raw, out)),
            // With the bits known, the packer's shifts are constants.
            Scheme::ByChannel(8) => {
                Some(integers::encode_by_channel(simd, grid, 8, largest, raw, out))
            }
            Scheme::ByChannel(bits) => {
                Some(integers::encode_by_channel(simd, grid, bits, largest, raw, out))
            }
            Scheme::ByToken(8) => {
                integers::encode_by_token(simd, grid, 8, raw, out);
                Some(0)
            }
            Scheme::ByToken(bits) => {
                integers::encode_by_token(simd, grid, bits, raw, out);
                Some(0)
            }
        };
        if let Some(own) = own {
            header.copy_from_slice(&(own << 8 | u32::from(scheme.tag())).to_le_bytes());
            return scheme.code_bytes(grid, own);
        }
    }
    header.copy_from_slice(&u32::from(Scheme::Raw.tag()).to_le_bytes());
    for (row, out) in out.chunks_exact_mut(grid.row_bytes).enumerate() {
        out.copy_from_slice(grid.row(raw, row).as_flattened());
    }
    HEADER_BYTES + raw_bytes
}

/// The scheme of the block at the front of `coded`, its part of the header, and its length. A block
/// that passes this is safe to decode.
#[inline(always)]
pub(crate) fn check(grid: Grid, coded: &[u8]) -> Result<(Scheme, u32, usize), Damaged> {
    let header = u32::from_le_bytes(*coded.first_chunk().ok_or(Damaged)?);
    let (scheme, own) = (Scheme::from_tag(header as u8).ok_or(Damaged)?, header >> 8);
    let (start, end) = (HEADER_BYTES + scheme.bytes(grid), scheme.code_bytes(grid, own));
    let exceptions = coded.get(start..end).ok_or(Damaged)?;
    (scheme != Scheme::Lossless || lossless::lie_within(exceptions, grid))
        .then_some((scheme, own, end))
        .ok_or(Damaged)
}

/// Returns the bytes read.
#[inline(always)]
pub(crate) fn decode<S: Simd>(
    simd: S,
    grid: Grid,
    coded: &[u8],
    raw: &mut [u8],
) -> Result<usize, Damaged> {
    let (scheme, own, read) = check(grid, coded)?;
    let body = &coded[HEADER_BYTES..read];
    match scheme {
        Scheme::Raw => {
            for (row, body) in body.chunks_exact(grid.row_bytes).enumerate() {
                grid.row_mut(raw, row).as_flattened_mut().copy_from_slice(body);
            }
        }
        Scheme::Lossless => lossless::decode(simd, grid, own, body, raw),
        Scheme::Bytes(bits) => bytes::decode(simd, grid, bits, own, body, raw),
        Scheme::Fp8 => fp8::decode(simd, grid, own, body, raw),
        Scheme::ByChannel(bits) => integers::decode_by_channel(simd, grid, bits, own, body, raw),
        Scheme::ByToken(bits) => integers::decode_by_token(simd, grid, bits, body, raw),
    }
    Ok(read)
}

/// As the bits of a bf16, whose order is that of the magnitudes, with NaN on top.
#[inline(always)]
fn largest_magnitude<S: Simd>(simd: S, grid: Grid, raw: &[u8]) -> u16 {
    let mut largest = u16x16::splat(simd, 0);
    for row in 0..grid.rows {
        for unit in grid.row(raw, row) {
            largest = largest.max(load(simd, unit).bitcast::<u16x16<S>>() & 0x7fff);
        }
    }
    largest.reduce_max()
}
