//! Sending slices on a data lane.
//!
//! The socket gets a copy, made under a [`PageGuard`]. `vmsplice` would save that copy, but the
//! kernel would then read the pages at a time of the peer's choosing, also after their release.

use std::{
    io::{self, IoSlice, Write},
    os::fd::AsFd,
    sync::Arc,
};

use socket2::SockRef;

use super::{
    calibrated::BlockSlice,
    coder::{self, most_coded_bytes},
    download::Download,
    resources::LaneResources,
};
use crate::{
    link::{BATCH_BYTES, Stream},
    memory::{Cursor, cuda::Device, scatter},
    protocol::{Class, JobId, LaneId, LinkId, Slice, SliceHeader},
    transport::{Driver, PageGuard, digest::coded_digest},
};

pub(super) struct Outbound {
    link: LinkId,
    lane: LaneId,
    class: Class,
    sending: Option<Sending>,
    cursor: Cursor,
    download: Option<Download>,
}

struct Sending {
    job: JobId,
    header: [u8; SliceHeader::BYTES],
    header_sent: usize,
    /// Payload that the socket has yet to take.
    left: usize,
    /// The payload, if it went through a codec.
    coded: Option<Vec<u8>>,
    /// Where the payload ends in the pinned buffer, if it came from a GPU.
    staged_end: usize,
}

impl Outbound {
    pub fn new(link: LinkId, lane: LaneId, class: Class, device: Option<&Arc<Device>>) -> Self {
        let download = device.cloned().map(Download::new);
        Self { link, lane, class, sending: None, cursor: Cursor::default(), download }
    }

    /// Lets go of the pages that are still being copied from a GPU.
    pub fn finish_copies(&mut self) -> io::Result<()> {
        self.download.as_mut().map_or(Ok(()), Download::finish_copies)
    }

    /// Sends to the end of a slice, or fails with `WouldBlock` and goes on from there next time.
    /// False when no slice waits.
    pub fn step(&mut self, stream: &mut Stream, resources: &mut LaneResources) -> io::Result<bool> {
        if self.sending.is_none() {
            stream.flush()?;
            self.sending = self.begin(resources)?;
        }
        let Some(sending) = &mut self.sending else { return Ok(false) };
        while sending.header_sent < SliceHeader::BYTES {
            let rest = &sending.header[sending.header_sent..];
            sending.header_sent += if stream.is_plain() {
                SockRef::from(&**stream.socket).send_with_flags(rest, libc::MSG_MORE)?
            } else {
                stream.write(rest)?
            };
        }
        while sending.left > 0 {
            match (&sending.coded, &mut self.download) {
                (Some(coded), _) => {
                    sending.left -= stream.write(&coded[coded.len() - sending.left..])?
                }
                (None, Some(download)) => {
                    let rest = sending.staged_end - sending.left..sending.staged_end;
                    sending.left -= stream.write(&download.buffer()?[rest])?;
                }
                (None, None) => sending.advance(stream, &mut self.cursor, resources)?,
            }
        }
        if let Some(buffer) = self.sending.take().and_then(|sent| sent.coded) {
            resources.coder.give_back(buffer);
        }
        Ok(true)
    }

    fn begin(&mut self, resources: &mut LaneResources) -> io::Result<Option<Sending>> {
        let (link, lane, class, driver) = (self.link, self.lane, self.class, &resources.driver);
        let take = || {
            let taken = driver.step(|machine, now| machine.next_slice_on(link, lane, class, now));
            taken.map(|(header, slice, entry)| (header, slice, PageGuard::new(driver, entry)))
        };
        if let Some(download) = &mut self.download {
            let Some((header, slice, place)) = download.next(take)? else { return Ok(None) };
            let Some(coding) = &slice.work.coding else {
                let sending = Sending::new(header, &slice, place.len());
                return Ok(Some(Sending { staged_end: place.end, ..sending }));
            };
            if let Some(block) = BlockSlice::of(&slice, driver) {
                return Ok(Some(Sending::coded(header, &slice, block?.encode(driver)?, driver)));
            }
            let room = resources.coder.borrow(most_coded_bytes(&slice))?;
            let coded = coder::encode(&slice, coding, &mut download.buffer()?[place], room);
            return Ok(Some(Sending::coded(header, &slice, coded, driver)));
        }
        let Some((header, slice, guard)) = take() else { return Ok(None) };
        if let Some(coding) = &slice.work.coding {
            let coded = match BlockSlice::of(&slice, driver) {
                Some(block) => block?.encode(driver)?,
                None => resources.coder.encode(guard, &slice, coding)?,
            };
            return Ok(Some(Sending::coded(header, &slice, coded, driver)));
        }
        let bytes = self.cursor.refill(|list| slice.work.segments(slice.pieces.clone(), list));
        // Summed before it is sent, so that a page which changes meanwhile is caught.
        guard.finish(&slice);
        Ok(Some(Sending::new(header, &slice, bytes)))
    }
}

impl Sending {
    fn new(header: SliceHeader, slice: &Slice, bytes: usize) -> Self {
        Self {
            job: slice.work.job,
            header: SliceHeader { bytes: bytes as u64, ..header }.encode(),
            header_sent: 0,
            left: bytes,
            coded: None,
            staged_end: 0,
        }
    }

    fn coded(header: SliceHeader, slice: &Slice, coded: Vec<u8>, driver: &Driver) -> Self {
        let digest = coded_digest(slice, &coded);
        driver.step(|machine, now| machine.finish_slice(slice, digest, now));
        let sending = Self::new(header, slice, coded.len());
        Self { coded: Some(coded), ..sending }
    }

    /// One system call's worth of payload, from pages on the host.
    fn advance(
        &mut self,
        stream: &mut Stream,
        cursor: &mut Cursor,
        resources: &mut LaneResources,
    ) -> io::Result<()> {
        let Some(guard) = resources.driver.enter(self.job) else {
            // The offer is gone and its pages may hold something else: pad the promised length.
            let room = self.left.min(resources.buffer.len());
            resources.buffer[..room].fill(0);
            self.left -= stream.write(&resources.buffer[..room])?;
            return Ok(());
        };
        let (pools, from) = (guard.pools(), cursor.rest());
        let bytes = if stream.is_plain() {
            scatter::send(stream.socket.as_fd(), pools, from)?
        } else {
            scatter::view(pools, scatter::covering(from, BATCH_BYTES), |parts| {
                stream.write_vectored(&Vec::from_iter(parts.iter().map(|it| IoSlice::new(it))))
            })??
        };
        cursor.advance(bytes);
        self.left -= bytes;
        Ok(())
    }
}
