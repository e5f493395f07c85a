//! What a transport does with a GPU once it has a slice's byte ranges, for the benchmark to time.

use std::{io, ops::Range};

use super::{
    Cursor, Pool,
    cuda::{STAGING_BYTES, Staging},
    foreign::MappedPools,
};
use crate::layout::Segment;

/// Bytes of a pool, in order.
#[derive(Debug)]
pub struct Ranges(Cursor);

impl Ranges {
    /// The engine has these ready before it copies.
    pub fn new(ranges: &[Range<usize>]) -> Self {
        let segment = |it: &Range<usize>| Segment { pool: 0, offset: it.start, len: it.len() };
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
        coming.start_gather(pools, &from.0.take(*len))?;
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
        let segments = to.0.take(len);
        buffers[0].start_scatter(pools, &segments, &[(0, segments.len())])?;
        buffers.swap(0, 1);
        left -= len;
    }
    buffers.iter_mut().try_for_each(|staging| staging.wait().map(drop))
}

fn borrow(pool: &Pool) -> io::Result<Staging> {
    Staging::borrow(pool.device().expect("the pool is on a GPU"), STAGING_BYTES)
}
