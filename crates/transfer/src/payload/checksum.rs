//! The end-to-end checksum.
//!
//! Each side reads its own pool. A request's digest is a sum over its pieces, so it does not depend
//! on how they were sliced or in which order they arrived. Under a codec the pools may rightly
//! differ, so it sums the coded slices.

use std::io;

use crate::{
    Pool,
    layout::Segment,
    memory::{
        Mode,
        checksum::{self, Position},
        cuda::{Outcome, Staging, Worklist},
    },
    os::host,
    protocol::{Digest, Slice},
};

/// The slice's share of the digest.
pub(super) fn digest(pools: &[Pool], slice: &Slice) -> Digest {
    let mut digest = Digest::default();
    if !slice.work.checksum {
        return digest;
    }
    if let Some(device) = pools[0].device() {
        let on_gpu = || -> io::Result<Digest> {
            let (mut list, mut staging) =
                (Worklist::new(pools, Mode::Read), Staging::borrow(device, 0)?);
            let sums = Sums::of_pages(slice, &mut list);
            staging.start(&list)?;
            Ok(sums.digest(staging.outcomes()?))
        };
        return on_gpu().unwrap_or_else(|_| {
            // A page that cannot be read must match nothing.
            digest.add(0, host::random() as u64);
            digest
        });
    }
    let (mut segments, mut positions) = (Vec::new(), Vec::new());
    for_each_segment(slice, |segment, position| {
        segments.push(segment);
        positions.push(position);
    });
    for (sum, position) in
        checksum::of_segments(pools, &segments, &positions).into_iter().zip(positions)
    {
        digest.add(slice.work.plan.layer_of(position.piece), sum);
    }
    digest
}

pub(super) fn coded_digest(slice: &Slice, coded: &[u8]) -> Digest {
    let (mut digest, position) = (Digest::default(), position_of_code(slice));
    if slice.work.checksum {
        digest.add(slice.work.plan.layer_of(position.piece), checksum::of_bytes(position, coded));
    }
    digest
}

pub(super) fn position_of_code(slice: &Slice) -> Position {
    Position { piece: slice.pieces.start, offset: 0 }
}

/// A slice's share of the digest, while a GPU takes it: each layer with the number of its outcome.
pub(super) struct Sums(Vec<(u32, usize)>);

impl Sums {
    pub fn of_pages(slice: &Slice, list: &mut Worklist) -> Self {
        let mut sums = Vec::<(u32, usize)>::new();
        if slice.work.checksum {
            for_each_segment(slice, |segment, position| {
                let layer = slice.work.plan.layer_of(position.piece);
                if sums.last().is_none_or(|last| last.0 != layer) {
                    sums.push((layer, list.new_outcome()));
                }
                list.sum(segment, position, sums[sums.len() - 1].1);
            });
        }
        Self(sums)
    }

    pub fn of_code(Slice { work, pieces }: &Slice, outcome: Option<usize>) -> Self {
        let outcome = outcome.filter(|_| work.checksum);
        Self(Vec::from_iter(outcome.map(|outcome| (work.plan.layer_of(pieces.start), outcome))))
    }

    pub fn digest(&self, outcomes: &[Outcome]) -> Digest {
        let mut digest = Digest::default();
        self.0.iter().for_each(|&(layer, outcome)| digest.add(layer, outcomes[outcome].sum));
        digest
    }
}

fn for_each_segment(Slice { work, pieces }: &Slice, mut visit: impl FnMut(Segment, Position)) {
    let mut segments = Vec::new();
    for piece in pieces.clone() {
        work.segments(piece..piece + 1, &mut segments);
        segments.iter().fold(0, |offset, &segment| {
            visit(segment, Position { piece, offset });
            offset + segment.len
        });
    }
}
