//! The codecs that take each page by itself.

use std::io;

use kvferry_codecs::{Coding, Damaged};

use super::{
    Driver,
    coder::{Coder, damaged},
};
use crate::{os, protocol::Slice};

pub(super) struct BlockCoder(pub Coding);

impl Coder for BlockCoder {
    fn is_staged(&self, _: &Slice) -> bool {
        true
    }

    fn most_coded_bytes(&self, Slice { work, pieces }: &Slice, _: &Driver) -> io::Result<usize> {
        Ok(work.plan.shapes(pieces.clone()).map(|piece| piece.most_coded_bytes()).sum())
    }

    fn encode(
        &self,
        slice: &Slice,
        mut raw: &mut [u8],
        coded: &mut Vec<u8>,
        driver: &Driver,
    ) -> io::Result<()> {
        os::resize(coded, self.most_coded_bytes(slice, driver)?)?;
        let (end, mut written) = (slice.work.pages.read().written, 0);
        for piece in slice.work.plan.shapes(slice.pieces.clone()) {
            let (own, rest) = raw.split_at_mut(piece.raw_bytes());
            if !self.0.is_exact() {
                piece.mask_unwritten(end, own);
            }
            (raw, written) = (rest, written + piece.encode(&self.0, own, &mut coded[written..]));
        }
        coded.truncate(written);
        Ok(())
    }

    fn decode(
        &self,
        slice: &Slice,
        mut coded: &[u8],
        mut raw: &mut [u8],
        _: &Driver,
    ) -> io::Result<()> {
        for piece in slice.work.plan.shapes(slice.pieces.clone()) {
            let (own, rest) = raw.split_at_mut(piece.raw_bytes());
            (coded, raw) = (&coded[piece.decode(coded, own).map_err(damaged)?..], rest);
        }
        if coded.is_empty() { Ok(()) } else { Err(damaged(Damaged)) }
    }
}
