//! Takes a slice through a codec that needs nothing but its own pages, on the host or on a GPU.

use std::io;

use kvferry_codecs::{Coding, Damaged};

use super::checksum::{Sums, position_of_code};
use crate::{
    Cause,
    layout::Segment,
    memory::cuda::{CheckedCode, SliceBlocks, Worklist},
    os,
    protocol::Slice,
};

pub(super) fn most_coded_bytes(Slice { work, pieces }: &Slice) -> usize {
    work.plan.shapes(pieces.clone()).map(|piece| piece.most_coded_bytes()).sum()
}

/// Replaces what `coded` holds. `raw` is spoilt.
pub(super) fn encode(
    slice: &Slice,
    coding: &Coding,
    mut raw: &mut [u8],
    coded: &mut Vec<u8>,
) -> io::Result<()> {
    os::resize(coded, most_coded_bytes(slice))?;
    let (end, mut written) = (slice.work.pages.read().written, 0);
    for piece in slice.work.plan.shapes(slice.pieces.clone()) {
        let (own, rest) = raw.split_at_mut(piece.raw_bytes());
        if !coding.is_exact() {
            piece.mask_unwritten(end, own);
        }
        (raw, written) = (rest, written + piece.encode(coding, own, &mut coded[written..]));
    }
    coded.truncate(written);
    Ok(())
}

pub(super) fn decode(slice: &Slice, mut coded: &[u8], mut raw: &mut [u8]) -> io::Result<()> {
    for piece in slice.work.plan.shapes(slice.pieces.clone()) {
        let (own, rest) = raw.split_at_mut(piece.raw_bytes());
        (coded, raw) = (&coded[piece.decode(coded, own).map_err(damaged)?..], rest);
    }
    if coded.is_empty() { Ok(()) } else { Err(damaged(Damaged)) }
}

/// Returns the outcome that will have the code's length, the slice's sums, and where its room ends.
pub(super) fn list_encoding(
    slice: &Slice,
    coding: &Coding,
    place: usize,
    list: &mut Worklist,
) -> (usize, Sums, usize) {
    let (outcome, written) = (list.new_outcome(), slice.work.pages.read().written);
    let end = with_blocks(slice, coding, |blocks| list.encode(blocks, written, place, outcome));
    (outcome, Sums::of_code(slice, Some(outcome)), end)
}

pub(super) fn check(Slice { work, pieces }: &Slice, coded: &[u8]) -> io::Result<CheckedCode> {
    CheckedCode::new(work.plan.shapes(pieces.clone()), coded).map_err(damaged)
}

pub(super) fn list_decoding(
    slice: &Slice,
    coding: &Coding,
    code: &CheckedCode,
    place: usize,
    list: &mut Worklist,
) -> Sums {
    let outcome = slice.work.checksum.then(|| list.new_outcome());
    with_blocks(slice, coding, |blocks| list.decode(blocks, code, place, outcome));
    Sums::of_code(slice, outcome)
}

fn with_blocks<T>(slice: &Slice, coding: &Coding, call: impl FnOnce(SliceBlocks<'_>) -> T) -> T {
    let Slice { work, pieces } = slice;
    let find = &|index: usize, segments: &mut Vec<Segment>| {
        let piece = pieces.start + index as u64;
        work.segments(piece..piece + 1, segments);
    };
    let pieces = &mut work.plan.shapes(pieces.clone());
    call(SliceBlocks { coding, position: position_of_code(slice), pieces, find })
}

pub(super) fn damaged(error: Damaged) -> io::Error {
    Cause::ProtocolViolation.io_error(format_args!("it broke the protocol: {error}"))
}
