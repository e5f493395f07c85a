//! Slices that the engine's own threads move: one-sided reads, and the sender's checksum of them.

use std::sync::Arc;

use super::Core;
use crate::{
    os::clock::{self, Time},
    payload::PageGuard,
    protocol::{Class, Queue},
    transport::{Batch, Reader},
};

/// Does one slice. False when the queue is empty.
pub(super) fn copy_slice(core: &Arc<Core>, class: Class) -> bool {
    let taken = core.step(|state, now| {
        let slice = state.machine.next_slice(Queue::Local(class), now)?;
        let job = slice.work.job;
        let reader = state.readers.get(&job.link).filter(|_| !job.sending).cloned();
        Some((reader, state.machine.enter(job)?, slice))
    });
    let Some((reader, entry, slice)) = taken else { return false };
    let guard = PageGuard::new(&core.driver(), entry);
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
pub(super) fn help_copy(core: &Arc<Core>, until: Time, wanted: impl Fn() -> bool) {
    while wanted() {
        let now = clock::now();
        let copy = || core.catch_panic(|| copy_slice(core, Class::Express)) == Some(true);
        if now >= until || !(copy() || core.spinner.pause(now)) {
            return;
        }
    }
}
