//! Gathering pages into a pinned buffer, and scattering them from one.

use std::{io, mem::ManuallyDrop, sync::Arc};

use super::{Device, channel::Channel, pinned::Pinned};
use crate::{
    layout::Segment,
    memory::{Mode, Pool, RangeLock, locate},
};

/// A pinned buffer and a stream, on loan from their device. A copy runs while its caller does
/// something else, and whatever next uses the buffer, or drops it, first waits for that copy.
pub(crate) struct Staging {
    device: Arc<Device>,
    loan: ManuallyDrop<(Channel, Pinned)>,
    /// What the copy under way needs kept.
    in_use: Option<(RangeLock, Vec<Pool>)>,
}

impl Staging {
    /// One with room for at least `bytes`.
    pub fn borrow(device: &Arc<Device>, bytes: usize) -> io::Result<Self> {
        let _entered = device.enter()?;
        let loan = ManuallyDrop::new((device.borrow_channel()?, device.borrow_buffer(bytes)?));
        Ok(Self { device: device.clone(), loan, in_use: None })
    }

    pub fn capacity(&self) -> usize {
        self.loan.1.len
    }

    /// Starts copying the segments, one after another, to the front of the buffer.
    pub fn start_gather(&mut self, pools: &[Pool], from: &[Segment]) -> io::Result<()> {
        self.start(pools, from, &[(0, from.len())], Mode::Read)
    }

    /// Starts copying from the buffer to the segments. Each run says where in the buffer it
    /// begins, and how many of the segments it fills.
    pub fn start_scatter(
        &mut self,
        pools: &[Pool],
        to: &[Segment],
        runs: &[(usize, usize)],
    ) -> io::Result<()> {
        self.start(pools, to, runs, Mode::Write)
    }

    fn start(
        &mut self,
        pools: &[Pool],
        mut segments: &[Segment],
        runs: &[(usize, usize)],
        mode: Mode,
    ) -> io::Result<()> {
        self.wait()?;
        assert!(pools[0].device().is_some_and(|it| Arc::ptr_eq(it, &self.device)));
        self.in_use = Some((RangeLock::for_engine(pools, segments, mode), pools.into()));
        let (channel, buffer) = &mut *self.loan;
        let buffer = &*buffer;
        let copies = runs.iter().flat_map(|&(mut at, count)| {
            let run = segments.split_off(..count).expect("the runs cover the segments");
            run.iter().map(move |segment| {
                let (page, staged) = (locate(pools, segment), (buffer.address + at) as *mut u8);
                at += segment.len;
                assert!(at <= buffer.len, "a buffer is borrowed for the bytes that it stages");
                let (from, to) = if mode == Mode::Read { (page, staged) } else { (staged, page) };
                (from.cast_const(), to, segment.len)
            })
        });
        let _entered = self.device.enter()?;
        // SAFETY: both ends are in bounds. `in_use` and `loan` keep them until the next wait.
        unsafe { channel.start_over_bus(copies) }
    }

    /// The buffer, once the copy under way has ended.
    pub fn wait(&mut self) -> io::Result<&mut [u8]> {
        let (channel, buffer) = &mut *self.loan;
        if let Some(_in_use) = self.in_use.take() {
            let _entered = self.device.enter()?;
            channel.wait()?;
        }
        // SAFETY: the buffer is initialised, and with the stream idle nothing else touches it.
        Ok(unsafe { std::slice::from_raw_parts_mut(buffer.address as *mut u8, buffer.len) })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = self.wait();
        // SAFETY: `self` is not used again.
        let (channel, buffer) = unsafe { ManuallyDrop::take(&mut self.loan) };
        let mut spares = self.device.spares.lock();
        spares.channels.push(channel);
        spares.buffers.push(buffer);
    }
}
