//! Where a lane gets the slices that it sends.

use std::{io, mem};

use super::{
    Buffers, Driver, PageGuard, blocks,
    checksum::{coded_digest, digest},
    choice::Payload,
    download::Download,
};
use crate::{
    Pool,
    layout::Segment,
    memory::{Cursor, scatter::gather},
    protocol::{Class, Digest, LaneId, LinkId, Slice, SliceHeader},
};

/// The rest of a slice. It must be copied before the call that shows it returns, since pages may
/// be released from then on.
pub(crate) enum Outgoing<'a> {
    /// On the host.
    Pages(&'a [Pool], &'a [Segment]),
    Staged(&'a [u8]),
}

pub(crate) struct Source {
    link: LinkId,
    lane: LaneId,
    class: Class,
    /// Present if the pages are on a GPU.
    download: Option<Download>,
    body: Option<Body>,
    /// The bytes of the body that are yet to be written.
    left: usize,
    cursor: Cursor,
}

enum Body {
    /// In its pages, at the cursor.
    Pages(Slice, Digest),
    /// In the download's buffer, where it ends here.
    Downloaded(usize),
    Coded(Vec<u8>),
}

impl Source {
    pub fn new(link: LinkId, lane: LaneId, class: Class, driver: &Driver) -> Self {
        let download = driver.0.context().device().cloned().map(Download::new);
        Self { link, lane, class, download, body: None, left: 0, cursor: Cursor::default() }
    }

    /// Begins the next slice, if one waits. The lane must then send all of it.
    pub fn next(&mut self, buffers: &mut Buffers) -> io::Result<Option<SliceHeader>> {
        let (link, lane, class, driver) = (self.link, self.lane, self.class, &buffers.driver);
        let take = || {
            let taken = driver.step(|machine, now| machine.next_slice_on(link, lane, class, now));
            taken.map(|(header, slice, permit)| (header, slice, PageGuard::new(driver, permit)))
        };
        let (header, (body, left)) = if let Some(download) = &mut self.download {
            let Some((header, slice, place)) = download.next(take)? else { return Ok(None) };
            match Payload::of(&slice) {
                Payload::Calibrated(coder) => {
                    (header, report(&slice, coder.encode(&slice, driver)?, driver))
                }
                _ => (header, (Body::Downloaded(place.end), place.len())),
            }
        } else {
            let Some((header, slice, guard)) = take() else { return Ok(None) };
            (header, self.begin_on_host(slice, guard, buffers)?)
        };
        (self.body, self.left) = (Some(body), left);
        Ok(Some(SliceHeader { bytes: left as u64, ..header }))
    }

    fn begin_on_host(
        &mut self,
        slice: Slice,
        guard: PageGuard,
        buffers: &mut Buffers,
    ) -> io::Result<(Body, usize)> {
        let coded = match Payload::of(&slice) {
            Payload::Raw => {
                let bytes =
                    self.cursor.refill(|list| slice.work.segments(slice.pieces.clone(), list));
                // Summed before it is sent, so that a page which changes meanwhile is caught.
                let digest = digest(guard.pools(), &slice);
                return Ok((Body::Pages(slice, digest), bytes));
            }
            Payload::Blocks(coding) => {
                buffers.fit(&slice)?;
                gather(guard.pools(), &buffers.segments, &mut buffers.raw)?;
                drop(guard);
                blocks::encode(&slice, coding, &mut buffers.raw, &mut buffers.spare)?;
                mem::take(&mut buffers.spare)
            }
            Payload::Calibrated(coder) => {
                drop(guard);
                coder.encode(&slice, &buffers.driver)?
            }
        };
        Ok(report(&slice, coded, &buffers.driver))
    }

    pub fn left(&self) -> usize {
        self.left
    }

    /// Shows `write` the rest of the slice, and moves on by as many bytes as that takes.
    pub fn write_with(
        &mut self,
        Buffers { driver, scratch, spare, .. }: &mut Buffers,
        write: impl FnOnce(Outgoing<'_>) -> io::Result<usize>,
    ) -> io::Result<()> {
        let left = self.left;
        match self.body.as_mut().expect("a slice has begun") {
            Body::Coded(coded) => {
                self.left -= write(Outgoing::Staged(&coded[coded.len() - left..]))?
            }
            Body::Downloaded(end) => {
                let buffer = self.download.as_mut().expect("it was downloaded").buffer()?;
                self.left -= write(Outgoing::Staged(&buffer[*end - left..*end]))?;
            }
            Body::Pages(slice, digest) => {
                if let Some(guard) = driver.enter(slice.work.job) {
                    let bytes = write(Outgoing::Pages(guard.pools(), self.cursor.rest()))?;
                    self.cursor.advance(bytes);
                    self.left -= bytes;
                    if self.left == 0 {
                        guard.finish_with(slice, mem::take(digest));
                    }
                } else {
                    // The offer is gone and its pages may hold something else: pad the promised length.
                    let room = left.min(scratch.len());
                    scratch[..room].fill(0);
                    self.left -= write(Outgoing::Staged(&scratch[..room]))?;
                }
            }
        }
        if let Some(Body::Coded(buffer)) = self.body.take_if(|_| self.left == 0) {
            *spare = buffer;
        }
        Ok(())
    }

    /// Lets go of all pages. Call this before waiting for the peer.
    pub fn pause(&mut self) -> io::Result<()> {
        self.download.as_mut().map_or(Ok(()), Download::finish_copies)
    }
}

/// Tells the engine that the slice has left its pages as this code.
fn report(slice: &Slice, coded: Vec<u8>, driver: &Driver) -> (Body, usize) {
    let (digest, bytes) = (coded_digest(slice, &coded), coded.len());
    driver.step(|machine, now| machine.finish_slice(slice, digest, now));
    (Body::Coded(coded), bytes)
}
