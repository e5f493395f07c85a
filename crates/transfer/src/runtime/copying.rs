//! Slices that the engine's own threads move: one-sided reads, and the sender's checksum of them.

use std::sync::Arc;

use super::EngineRuntime;
use crate::{
    os::clock::{self, Time},
    payload::PageGuard,
    protocol::{Class, Queue},
    transport::{Batch, Reader},
};

impl EngineRuntime {
    /// Does one slice. False when the queue is empty.
    pub(super) fn copy_slice(self: &Arc<Self>, class: Class) -> bool {
        let taken = self.step(|state, now| {
            let slice = state.machine.next_slice(Queue::Local(class), now)?;
            let job = slice.work.job;
            let reader = state.readers.get(&job.link).filter(|_| !job.sending).cloned();
            Some((reader, state.machine.enter(job)?, slice))
        });
        let Some((reader, entry, slice)) = taken else { return false };
        let guard = PageGuard::new(&self.driver(), entry);
        if let Some(Reader::Inline(reader)) = reader {
            let mut batch = Batch::new(slice, guard);
            let result = reader.read(&mut batch);
            batch.finish(result);
        } else {
            guard.finish(&slice);
        }
        true
    }

    /// Lends the calling thread to small requests while `wanted` holds, at most until `until`.
    pub fn help_copy(self: &Arc<Self>, until: Time, wanted: impl Fn() -> bool) {
        while wanted() {
            let now = clock::now();
            let copy = || self.catch_panic(|| self.copy_slice(Class::Express)) == Some(true);
            if now >= until || !(copy() || self.spinner.pause(now)) {
                return;
            }
        }
    }
}
