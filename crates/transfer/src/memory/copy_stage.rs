//! What a transport does with a GPU once it has a slice's byte ranges, for the benchmark to time.

use std::{
    io,
    ops::Range,
    time::{Duration, Instant},
};

use kvferry_codecs::{Coding, Piece};

use super::{
    Cursor, Mode, Pool,
    checksum::Position,
    cuda::{CheckedCode, STAGING_BYTES, SliceBlocks, Staging, Worklist},
    foreign::MappedPools,
};
use crate::layout::Segment;

/// Bytes of a pool, in order.
#[derive(Debug)]
pub struct Ranges(Cursor);

impl Ranges {
    /// The engine has these ready before it copies.
    pub fn new(ranges: &[Range<usize>]) -> Self {
        Self(Cursor::over(&Vec::from_iter(ranges.iter().map(segment))))
    }
}

/// As `cuda-ipc` copies.
pub fn within_gpu(
    source: &Pool,
    from: &mut Ranges,
    target: &Pool,
    to: &mut Ranges,
) -> io::Result<()> {
    let source = MappedPools::on_our_gpu(vec![source.clone()]);
    source.read(&mut from.0, std::slice::from_ref(target), &mut to.0, false)
}

/// As one TCP lane sends, through two pinned buffers. `send` sees each one full.
pub fn to_host(pool: &Pool, from: &mut Ranges, mut send: impl FnMut(&[u8])) -> io::Result<()> {
    let (pools, mut left) = (std::slice::from_ref(pool), Segment::total(from.0.rest()));
    let mut buffers = [(borrow(pool)?, 0), (borrow(pool)?, 0)];
    while left + buffers[1].1 > 0 {
        let [(coming, len), (arrived, bytes)] = &mut buffers;
        *len = left.min(STAGING_BYTES);
        left -= *len;
        coming.start(&Worklist::copying(pools, &from.0.take(*len), Mode::Read))?;
        send(&arrived.wait()?[..*bytes]);
        buffers.swap(0, 1);
    }
    Ok(())
}

/// As one TCP lane receives. `receive` may fill each buffer before it is copied.
pub fn from_host(
    pool: &Pool,
    to: &mut Ranges,
    mut receive: impl FnMut(&mut [u8]),
) -> io::Result<()> {
    let (pools, mut left) = (std::slice::from_ref(pool), Segment::total(to.0.rest()));
    let mut buffers = [borrow(pool)?, borrow(pool)?];
    while left > 0 {
        let len = left.min(STAGING_BYTES);
        receive(&mut buffers[0].wait()?[..len]);
        buffers[0].start(&Worklist::copying(pools, &to.0.take(len), Mode::Write))?;
        buffers.swap(0, 1);
        left -= len;
    }
    buffers.iter_mut().try_for_each(|staging| staging.wait().map(drop))
}

/// The time of one run of the kernel that encodes these pieces, and of the one that decodes them
/// into `to`. It is what further runs add, so it leaves out the bus and the host. Each range is one
/// `piece`.
pub fn codec_kernels(
    coding: &Coding,
    piece: &Piece,
    from: (&Pool, &[Range<usize>]),
    to: (&Pool, &[Range<usize>]),
    runs: u32,
) -> io::Result<[Duration; 2]> {
    // As many as a slice has.
    const PIECES: usize = 64;
    let room = PIECES * piece.most_coded_bytes();
    let device = from.0.device().expect("the pool is on a GPU");
    let mut staging = Staging::borrow(device, from.1.len().div_ceil(PIECES) * room)?;
    let mut times = [Duration::ZERO; 2];
    for (((pool, ranges), mode), time) in
        [(from, Mode::Read), (to, Mode::Write)].into_iter().zip(&mut times)
    {
        let mut list = Worklist::new(std::slice::from_ref(pool), mode);
        for (index, ranges) in ranges.chunks(PIECES).enumerate() {
            let mut pieces = std::iter::repeat_n(piece.clone(), ranges.len());
            let find = &|at: usize, list: &mut Vec<Segment>| *list = vec![segment(&ranges[at])];
            let (position, place) = (Position { piece: 0, offset: 0 }, index * room);
            if mode == Mode::Read {
                let outcome = list.new_outcome();
                list.encode(
                    SliceBlocks { coding, position, pieces: &mut pieces, find },
                    u32::MAX,
                    place,
                    outcome,
                );
            } else {
                let bytes = staging.outcomes()?[index].bytes as usize;
                let code = CheckedCode::new(pieces.clone(), &staging.wait()?[place..][..bytes])
                    .map_err(io::Error::other)?;
                list.decode(
                    SliceBlocks { coding, position, pieces: &mut pieces, find },
                    &code,
                    place,
                    None,
                );
            }
        }
        let mut timed = |repeats| {
            let began = Instant::now();
            staging.start_repeating(&list, repeats)?;
            staging.wait().map(|_| began.elapsed())
        };
        let (_warm, once) = (timed(1)?, timed(1)?);
        *time = timed(1 + runs as usize)?.saturating_sub(once) / runs;
    }
    Ok(times)
}

fn segment(range: &Range<usize>) -> Segment {
    Segment { pool: 0, offset: range.start, len: range.len() }
}

fn borrow(pool: &Pool) -> io::Result<Staging> {
    Staging::borrow(pool.device().expect("the pool is on a GPU"), STAGING_BYTES)
}
