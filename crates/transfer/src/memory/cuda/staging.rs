//! Carries a worklist out between pages and a pinned buffer.

use std::{io, mem::ManuallyDrop, sync::Arc};

use bytemuck::cast_slice;

use super::{Device, Outcome, Worklist, channel::Channel, pinned::Pinned, workspace::Workspace};
use crate::memory::{Mode, Pool, RangeLock, locate};

/// Enough to fill the bus, and few enough to leave most of the GPU to the model meanwhile.
const PACKING_TEAMS: usize = 256;

/// A pinned buffer and a stream, on loan from their device. Work runs while its caller does
/// something else, and whatever next uses the buffer, or drops it, first waits for that work.
pub(crate) struct Staging {
    device: Arc<Device>,
    loan: ManuallyDrop<(Channel, Pinned)>,
    /// What the work under way needs kept.
    in_use: Option<(RangeLock, Vec<Pool>)>,
    /// Its tables begin with this many outcomes.
    workspace: Option<(Workspace, usize)>,
    outcomes: Vec<Outcome>,
}

/// `Launch` in the codecs' `kernel.h`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Launch {
    list: usize,
    count: usize,
    runs: usize,
    outcomes: usize,
    staged: usize,
    pinned: usize,
}

impl Staging {
    /// One with room for at least `bytes`.
    pub fn borrow(device: &Arc<Device>, bytes: usize) -> io::Result<Self> {
        let _entered = device.enter()?;
        let loan = ManuallyDrop::new((device.borrow_channel()?, device.borrow_buffer(bytes)?));
        Ok(Self {
            device: device.clone(),
            loan,
            in_use: None,
            workspace: None,
            outcomes: Vec::new(),
        })
    }

    pub fn capacity(&self) -> usize {
        self.loan.1.len
    }

    pub fn start(&mut self, list: &Worklist) -> io::Result<()> {
        self.start_repeating(list, 1)
    }

    /// Runs the codec's kernel this many times, so that a benchmark can tell its time from the bus's.
    pub(in crate::memory) fn start_repeating(
        &mut self,
        list: &Worklist,
        repeats: usize,
    ) -> io::Result<()> {
        self.wait()?;
        let (device, Worklist { pools, mode, .. }) = (self.device.clone(), list);
        assert!(pools[0].device().is_some_and(|it| Arc::ptr_eq(it, &device)));
        assert!(list.end <= self.capacity(), "a buffer is borrowed for the bytes that it stages");
        self.in_use = Some((RangeLock::for_engine(pools, &list.touched, *mode), pools.clone()));
        let (channel, buffer) = &mut *self.loan;
        let copies = list.copies.iter().map(|(segment, place)| {
            let (page, staged) = (locate(pools, segment), (buffer.address + place) as *mut u8);
            let (from, to) = if *mode == Mode::Read { (page, staged) } else { (staged, page) };
            (from.cast_const(), to, segment.len)
        });
        let _entered = device.enter()?;
        // SAFETY: both ends are in bounds. `in_use` and `loan` keep them until the next wait.
        unsafe { channel.start_over_bus(copies) }?;
        if list.blocks.is_empty() && list.outcomes == 0 {
            Ok(())
        } else {
            self.start_kernels(list, repeats)
        }
    }

    fn start_kernels(&mut self, list: &Worklist, repeats: usize) -> io::Result<()> {
        let zeros = vec![Outcome::default(); list.outcomes];
        // Those with 64-bit fields come first, which keeps each aligned.
        let tables: [&[u8]; 5] = [
            cast_slice(&zeros),
            cast_slice(&list.runs),
            cast_slice(&list.slots),
            cast_slice(&list.terms),
            cast_slice(&list.blocks),
        ];
        let all = tables.iter().map(|table| table.len()).sum();
        let borrowed = self.device.borrow_workspace(all, list.coded.end)?;
        let workspace = &self.workspace.insert((borrowed, list.outcomes)).0;
        let (on_host, staged, mut end) = (workspace.host_tables.address, workspace.staged, 0);
        let [outcomes, runs, slots, terms, blocks] = tables.map(|table| {
            // SAFETY: the workspace was borrowed for all the tables, and no kernel has it yet.
            unsafe { ((on_host + end) as *mut u8).copy_from(table.as_ptr(), table.len()) };
            end += table.len();
            workspace.device_tables() + end - table.len()
        });
        let (channel, Pinned { address: pinned, .. }) = &mut *self.loan;
        let launch = |list, count| Launch { list, count, runs, outcomes, staged, pinned: *pinned };
        let (is_writing, coded) = (list.mode == Mode::Write, &list.coded);
        let codec = if is_writing { c"decode" } else { c"encode" };
        let coding = (codec, launch(blocks, list.blocks.len()), usize::MAX);
        let after = [
            (c"pack", launch(slots, list.slots.len()), PACKING_TEAMS),
            (c"sum", launch(terms, list.terms.len()), usize::MAX),
        ];
        // SAFETY: the worklist has checked that its tables stay within the pools and below its end,
        // and the buffer and the workspace are as large. `self` keeps all three until the next wait.
        unsafe {
            channel.start_copy(on_host as _, outcomes as _, all)?;
            if is_writing && !coded.is_empty() {
                channel.start_copy(
                    (*pinned + coded.start) as _,
                    (staged + coded.start) as _,
                    coded.len(),
                )?;
            }
            for (kernel, mut launch, most_teams) in
                std::iter::repeat_n(coding, repeats).chain(after)
            {
                if let teams @ 1.. = launch.count.min(most_teams) as u32 {
                    channel.start_kernel(kernel, teams, &mut [(&raw mut launch).cast()])?;
                }
            }
            if !zeros.is_empty() {
                channel.start_copy(outcomes as _, on_host as _, tables[0].len())?;
            }
        }
        Ok(())
    }

    /// The buffer, once the work under way has ended.
    pub fn wait(&mut self) -> io::Result<&mut [u8]> {
        let (channel, buffer) = &mut *self.loan;
        if let Some(_in_use) = self.in_use.take() {
            let ended = self.device.enter().and_then(|_entered| channel.wait());
            self.outcomes.clear();
            if let Some((workspace, count)) = self.workspace.take() {
                let first = workspace.host_tables.address as *const Outcome;
                // SAFETY: the tables begin with these, and the stream is idle.
                self.outcomes.extend(unsafe { std::slice::from_raw_parts(first, count) });
                self.device.spares.lock().workspaces.push(workspace);
            }
            ended?;
        }
        // SAFETY: the buffer is initialised, and with the stream idle nothing else touches it.
        Ok(unsafe { std::slice::from_raw_parts_mut(buffer.address as *mut u8, buffer.len) })
    }

    /// Those of the last worklist, once it has ended.
    pub fn outcomes(&mut self) -> io::Result<&[Outcome]> {
        self.wait()?;
        Ok(&self.outcomes)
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
