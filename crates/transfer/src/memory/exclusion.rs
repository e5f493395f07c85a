//! Keeps `Pool::read` and `Pool::write` apart from this process's other accesses to the same bytes.
//!
//! The lock is on ranges of addresses, so a program that leaves busy pages alone never waits, and
//! neither do the engine's threads on its account. Those threads do not exclude each other: the
//! protocol decides who has which page.

use std::{ops::Range, time::Duration};

use crate::{os::fork::PerProcess, sync::Watch};

static HOLDERS: PerProcess<Watch<Holders>> = PerProcess::new();

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Read,
    Write,
}

#[derive(Default)]
struct Holders {
    next_id: u64,
    /// In order of arrival.
    list: Vec<Holder>,
}

struct Holder {
    id: u64,
    by_caller: bool,
    mode: Mode,
    ranges: Vec<Range<usize>>,
    granted: bool,
}

impl Holder {
    fn conflicts_with(&self, other: &Self) -> bool {
        let overlap = |a: &Range<usize>, b: &Range<usize>| a.start < b.end && b.start < a.end;
        (self.by_caller || other.by_caller)
            && [self.mode, other.mode].contains(&Mode::Write)
            && self.ranges.iter().any(|a| other.ranges.iter().any(|b| overlap(a, b)))
    }
}

impl Holders {
    /// A caller also queues behind those that wait. An engine's thread does not, since it may hold
    /// other ranges for reads that only it can bring to an end.
    fn try_grant(&mut self, id: u64) -> Option<()> {
        let index = self.list.iter().position(|holder| holder.id == id)?;
        let ours = &self.list[index];
        let blocks = |other: &Holder| {
            let ahead = other.granted || (ours.by_caller && other.id < id);
            other.id != id && ahead && other.conflicts_with(ours)
        };
        (!self.list.iter().any(blocks)).then(|| self.list[index].granted = true)
    }
}

/// Holds some ranges until it is dropped.
#[must_use]
pub(crate) struct RangeLock(u64);

impl RangeLock {
    pub(super) fn for_caller(start: *mut u8, len: usize, mode: Mode) -> Self {
        Self::acquire(true, mode, Vec::from_iter(Some(start as usize..start as usize + len)))
    }

    pub(super) fn acquire(by_caller: bool, mode: Mode, ranges: Vec<Range<usize>>) -> Self {
        let (id, granted) = HOLDERS.get().update_quietly(|holders| {
            holders.next_id += 1;
            let id = holders.next_id;
            holders.list.push(Holder { id, by_caller, mode, ranges, granted: false });
            (id, holders.try_grant(id))
        });
        granted.or_else(|| HOLDERS.get().wait(Duration::MAX, |holders| holders.try_grant(id)));
        Self(id)
    }
}

impl Drop for RangeLock {
    fn drop(&mut self) {
        HOLDERS.get().update(|holders| holders.list.retain(|holder| holder.id != self.0));
    }
}
