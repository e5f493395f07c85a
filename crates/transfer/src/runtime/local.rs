//! Slices that need no socket: one-sided reads, and the sender's checksum of them.

use super::{Shared, digest::digest};
use crate::{
    Error,
    layout::Side,
    protocol::{Class, Queue, Work},
    sys::scatter::Cursor,
};

#[derive(Debug, Default)]
pub(crate) struct LocalWork {
    from: Cursor,
    to: Cursor,
}

impl LocalWork {
    /// Does one slice. False when the queue is empty.
    pub fn step(&mut self, shared: &Shared, class: Class) -> bool {
        let taken = shared.step(|state, now| {
            let slice = state.machine.next_slice(Queue::Local(class), now)?;
            Some((state.remote_pools(slice.work.job.link), slice))
        });
        let Some((remote, slice)) = taken else { return false };
        let Work { job, plan, remote_pages, .. } = &*slice.work;

        if let (Some(remote), Some(pages)) = (remote, remote_pages) {
            self.from.refill(|list| plan.segments(Side::Source, pages, slice.pieces.clone(), list));
            self.to.refill(|list| slice.work.segments(slice.pieces.clone(), list));
            let read = || remote.read(&mut self.from, &shared.identity.pools, &mut self.to);
            if let Some(Err(error)) = shared.touch(*job, read) {
                let error = Error::PeerLost(format!("cannot read its memory: {error}"));
                shared.step(|state, _| state.machine.fail(job.id, error));
            }
        }
        let digest = digest(shared, &slice);
        shared.step(|state, now| state.machine.finish_slice(&slice, digest, now));
        true
    }
}
