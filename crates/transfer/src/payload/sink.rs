//! Where a lane puts the slices that it receives.

use std::{io, mem};

use super::{Buffers, Driver, blocks, checksum::coded_digest, choice::Payload, upload::Upload};
use crate::{
    Pool,
    layout::Segment,
    memory::{Cursor, scatter::scatter},
    os,
    protocol::{LaneId, LinkId, Slice, SliceHeader, violation},
};

/// Where the rest of a slice goes. It may be written only until the call that shows it returns.
pub(crate) enum Room<'a> {
    /// On the host.
    Pages(&'a [Pool], &'a [Segment]),
    Staged(&'a mut [u8]),
}

pub(crate) struct Sink {
    link: LinkId,
    lane: LaneId,
    /// Present if the pages are on a GPU.
    upload: Option<Upload>,
    /// The slice that has begun and not landed. Without one, what is left is discarded.
    slice: Option<Slice>,
    left: u64,
    cursor: Cursor,
    /// The slice's code, if the host decodes it.
    coded: Option<Vec<u8>>,
}

impl Sink {
    pub fn new(link: LinkId, lane: LaneId, driver: &Driver) -> Self {
        let upload = driver.0.context().device().cloned().map(Upload::new);
        Self { link, lane, upload, slice: None, left: 0, cursor: Cursor::default(), coded: None }
    }

    pub fn begin(&mut self, header: &SliceHeader, buffers: &mut Buffers) -> io::Result<()> {
        let Buffers { driver, spare, .. } = buffers;
        self.left = header.bytes;
        self.slice =
            driver.step(|machine, now| machine.accept_slice(self.link, self.lane, header, now))?;
        let Some(slice @ Slice { work, pieces }) = &self.slice else {
            self.pause(driver);
            return Ok(());
        };
        let (payload, bytes) = (Payload::of(slice), header.bytes as usize);
        let fits = match payload {
            Payload::Raw => bytes == self.cursor.refill(|list| work.segments(pieces.clone(), list)),
            Payload::Blocks(_) => bytes <= blocks::most_coded_bytes(slice),
            Payload::Calibrated(coder) => bytes <= coder.most_coded_bytes(slice, driver)?,
        };
        if !fits {
            return Err(violation("a slice of the wrong size"));
        }
        match (&mut self.upload, payload) {
            (Some(upload), Payload::Raw | Payload::Blocks(_)) => upload.reserve(bytes, driver)?,
            (None, Payload::Raw) => {}
            (upload, _) => {
                upload.iter_mut().for_each(|upload| upload.flush(driver));
                os::resize(spare, bytes)?;
                self.coded = Some(mem::take(spare));
            }
        }
        self.land_if_whole(buffers)
    }

    /// The bytes of the slice that are yet to be read.
    pub fn left(&self) -> u64 {
        self.left
    }

    /// Whether those belong to a request that has ended.
    pub fn is_discarding(&self) -> bool {
        self.left > 0 && self.slice.is_none()
    }

    /// Shows `read` where the rest of the slice goes, and moves on by as many bytes as that writes.
    pub fn read_with(
        &mut self,
        buffers: &mut Buffers,
        read: impl FnOnce(Room<'_>) -> io::Result<usize>,
    ) -> io::Result<()> {
        let left = self.left as usize;
        let staged = match (&mut self.coded, &mut self.upload, &self.slice) {
            (Some(coded), ..) => &mut coded[..],
            (None, Some(upload), Some(_)) => upload.room()?,
            (None, None, Some(slice)) if let Some(guard) = buffers.driver.enter(slice.work.job) => {
                let bytes = read(Room::Pages(guard.pools(), self.cursor.rest()))?;
                self.cursor.advance(bytes);
                self.left -= bytes as u64;
                if let Some(slice) = self.slice.take_if(|_| self.left == 0) {
                    guard.finish(&slice);
                }
                return Ok(());
            }
            _ => {
                self.slice = None;
                &mut buffers.scratch[..]
            }
        };
        let filled = staged.len().saturating_sub(left);
        self.left -= read(Room::Staged(&mut staged[filled..]))? as u64;
        self.land_if_whole(buffers)
    }

    fn land_if_whole(&mut self, buffers: &mut Buffers) -> io::Result<()> {
        let Some(slice) = self.slice.take_if(|_| self.left == 0) else { return Ok(()) };
        let Some(coded) = self.coded.take() else {
            return self
                .upload
                .as_mut()
                .expect("other slices are staged only for a GPU")
                .push(slice);
        };
        if let Payload::Calibrated(coder) = Payload::of(&slice) {
            coder.decode(&slice, &coded, &buffers.driver)?;
        } else {
            buffers.fit(&slice)?;
            blocks::decode(&slice, &coded, &mut buffers.raw)?;
            if let Some(guard) = buffers.driver.enter(slice.work.job) {
                scatter(guard.pools(), &buffers.segments, &buffers.raw)?;
                guard.finish_with(&slice, coded_digest(&slice, &coded));
            }
        }
        buffers.spare = coded;
        Ok(())
    }

    /// Lands the whole slices that still wait in a buffer. Call this before waiting for the peer.
    pub fn pause(&mut self, driver: &Driver) {
        self.upload.iter_mut().for_each(|upload| upload.flush(driver));
    }

    /// The slice that has begun to arrive and not landed.
    pub fn into_unfinished(mut self, driver: &Driver) -> Option<Slice> {
        self.pause(driver);
        self.slice
    }
}
