//! Receiving slices from a data lane: straight into their pages, unless they are coded or
//! the pages are on a GPU.

use std::{
    io::{self, Read},
    os::fd::AsFd,
    sync::Arc,
};

use super::{
    calibrated::BlockSlice,
    coder::{self, most_coded_bytes},
    resources::LaneResources,
    upload::Upload,
};
use crate::{
    Pool,
    link::Stream,
    memory::{Cursor, cuda::Device, scatter},
    protocol::{LaneId, LinkId, Slice, SliceHeader, Violation},
    transport::{Driver, digest::coded_digest},
};

pub(super) struct Inbound {
    link: LinkId,
    lane: LaneId,
    header: [u8; SliceHeader::BYTES],
    header_read: usize,
    /// The payload still to come, and where it goes. Without a slice it is discarded.
    left: u64,
    pub slice: Option<Slice>,
    cursor: Cursor,
    coded: Option<Vec<u8>>,
    upload: Option<Upload>,
}

impl Inbound {
    pub fn new(link: LinkId, lane: LaneId, device: Option<&Arc<Device>>) -> Self {
        let upload = device.cloned().map(Upload::new);
        let (header, cursor) = ([0; SliceHeader::BYTES], Cursor::default());
        Self {
            link,
            lane,
            header,
            header_read: 0,
            left: 0,
            slice: None,
            cursor,
            coded: None,
            upload,
        }
    }

    /// Lands the whole slices that still wait in a buffer.
    pub fn flush(&mut self, driver: &Driver) {
        self.upload.iter_mut().for_each(|upload| upload.flush(driver));
    }

    /// Reads to the end of a slice, or fails with `WouldBlock` and goes on from there next time.
    pub fn step(&mut self, stream: &mut Stream, resources: &mut LaneResources) -> io::Result<()> {
        while self.header_read < SliceHeader::BYTES {
            self.header_read += stream.read(&mut self.header[self.header_read..])?;
            if self.header_read == SliceHeader::BYTES {
                self.begin(resources)?;
            }
        }
        while self.left > 0 {
            if let Some(coded) = &mut self.coded {
                let filled = coded.len() - self.left as usize;
                self.left -= stream.read(&mut coded[filled..])? as u64;
                continue;
            }
            if let Some(upload) = self.upload.as_mut().filter(|_| self.slice.is_some()) {
                let room = upload.room()?;
                let filled = room.len() - self.left as usize;
                self.left -= stream.read(&mut room[filled..])? as u64;
                continue;
            }
            let room = self.left.min(resources.buffer.len() as u64) as usize;
            let buffer = &mut resources.buffer[..room];
            let guard =
                self.slice.as_ref().and_then(|slice| resources.driver.enter(slice.work.job));
            let Some(guard) = guard else {
                self.slice = None;
                self.flush(&resources.driver);
                self.left -= stream.read(buffer)? as u64;
                // Back to the worker's loop, so that endless junk cannot hold the thread.
                return Ok(());
            };
            self.left -= self.land(guard.pools(), stream)? as u64;
            if let Some(slice) = self.slice.take_if(|_| self.left == 0) {
                guard.finish(&slice);
            }
        }
        self.header_read = 0;
        match (self.slice.take(), self.coded.take(), &mut self.upload) {
            (Some(slice), Some(coded), upload) => {
                let digest = coded_digest(&slice, &coded);
                if let Some(block) = BlockSlice::of(&slice, &resources.driver) {
                    block?.decode(&coded, &resources.driver)?;
                } else if let Some(upload) = upload {
                    coder::decode(&slice, &coded, upload.room()?)?;
                    upload.push(slice, Some(digest));
                } else {
                    resources.coder.decode(&resources.driver, &slice, &coded)?;
                    resources.driver.step(|machine, now| machine.finish_slice(&slice, digest, now));
                }
                resources.coder.give_back(coded);
            }
            (Some(slice), None, Some(upload)) => upload.push(slice, None),
            _ => self.flush(&resources.driver),
        }
        Ok(())
    }

    fn begin(&mut self, resources: &mut LaneResources) -> io::Result<()> {
        let header = SliceHeader::decode(&self.header);
        self.left = header.bytes;
        self.slice = resources
            .driver
            .step(|machine, now| machine.accept_slice(self.link, self.lane, &header, now))?;
        let Some(slice @ Slice { work, pieces }) = &self.slice else { return Ok(()) };
        let block = BlockSlice::of(slice, &resources.driver).transpose()?;
        match (&mut self.upload, &block) {
            (Some(upload), None) => upload.reserve(slice.raw_bytes(), &resources.driver)?,
            (Some(upload), Some(_)) => upload.flush(&resources.driver),
            (None, _) => {}
        }
        if work.coding.is_some() {
            let most = block.map_or_else(|| most_coded_bytes(slice), |it| it.most_coded_bytes());
            if header.bytes <= most as u64 {
                self.coded = Some(resources.coder.borrow(header.bytes as usize)?);
                return Ok(());
            }
        } else if self.cursor.refill(|list| work.segments(pieces.clone(), list)) as u64
            == header.bytes
        {
            return Ok(());
        }
        Err(Violation("a slice of the wrong size").into())
    }

    fn land(&mut self, pools: &[Pool], stream: &mut Stream) -> io::Result<usize> {
        let to = self.cursor.rest();
        let bytes = if let Some(landed) =
            stream.read_decrypted(|bytes| scatter::scatter(pools, to, bytes))
        {
            landed?
        } else {
            Stream::not_ended(scatter::receive(stream.socket.as_fd(), pools, to))?
        };
        self.cursor.advance(bytes);
        Ok(bytes)
    }
}
