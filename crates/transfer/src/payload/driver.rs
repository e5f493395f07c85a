//! What a transport may ask of the engine, and the guard under which it touches pages.

use std::{io, sync::Arc};

use super::checksum::digest;
use crate::{
    Error, Pool,
    link::EngineContext,
    os::clock::Time,
    protocol::{Digest, JobId, LaneId, LinkId, Machine, PagePermit, Slice},
};

/// The engine, as its transports see it.
pub(crate) trait Runtime: Send + Sync {
    fn context(&self) -> &EngineContext;

    /// Calls `input` once, under the engine's lock, and then carries out what the machine asks.
    fn with_machine(&self, input: &mut dyn FnMut(&mut Machine, Time));

    fn close_link(&self, link: LinkId, error: Error);

    /// The lane has stopped for good. `unfinished` is the slice that it was receiving.
    fn lane_failed(&self, link: LinkId, lane: LaneId, unfinished: Option<Slice>, cause: io::Error);
}

/// A transport's handle on its engine.
#[derive(Clone)]
pub(crate) struct Driver(pub Arc<dyn Runtime>);

impl Driver {
    pub fn step<T>(&self, input: impl FnOnce(&mut Machine, Time) -> T) -> T {
        let (mut input, mut answer) = (Some(input), None);
        self.0.with_machine(&mut |machine, now| answer = input.take().map(|it| it(machine, now)));
        answer.expect("the input is called once")
    }

    /// Access to a job's pages, unless the job has ended.
    pub fn enter(&self, job: JobId) -> Option<PageGuard> {
        self.step(|machine, _| machine.enter(job)).map(|permit| PageGuard::new(self, permit))
    }
}

/// While this lives, its job is not reported over and its pages are not released. So whoever holds
/// it must let go soon, whatever the peer does. If its thread panics, the request fails.
pub(crate) struct PageGuard {
    driver: Driver,
    /// Taken when the guard lets go.
    permit: Option<PagePermit>,
}

impl PageGuard {
    pub fn new(driver: &Driver, permit: PagePermit) -> Self {
        Self { driver: driver.clone(), permit: Some(permit) }
    }

    pub fn pools(&self) -> &[Pool] {
        &self.driver.0.context().pools
    }

    pub fn driver(&self) -> &Driver {
        &self.driver
    }

    /// Sums the slice if its request has a checksum, lets go, and reports the slice as done.
    pub fn finish(self, slice: &Slice) {
        let digest = digest(self.pools(), slice);
        self.finish_with(slice, digest);
    }

    /// Like [`PageGuard::finish`], for a slice that has been summed already.
    pub(super) fn finish_with(mut self, slice: &Slice, digest: Digest) {
        let permit = self.permit.take();
        self.driver.step(|machine, now| {
            permit.into_iter().for_each(|permit| machine.leave(permit));
            machine.finish_slice(slice, digest, now);
        });
    }
}

impl Drop for PageGuard {
    fn drop(&mut self) {
        let Some(permit) = self.permit.take() else { return };
        if std::thread::panicking() {
            match permit.job() {
                // The protocol has no refusal for this.
                JobId { sending: true, link, .. } => {
                    self.driver.0.close_link(link, Error::panicked(None))
                }
                JobId { id, .. } => {
                    self.driver.step(|machine, _| machine.fail(id, Error::panicked(None)))
                }
            }
        }
        self.driver.step(|machine, _| machine.leave(permit));
    }
}
