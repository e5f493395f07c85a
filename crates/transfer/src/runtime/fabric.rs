//! The thread of one UCX worker: it starts the reads of granted slices and sees them land.

use std::{sync::Arc, time::Duration};

use super::{Shared, digest::digest, spin::SPIN};
use crate::{
    Error,
    layout::Side,
    protocol::{LinkId, Queue, Slice, Time},
    sys::{
        host,
        scatter::Cursor,
        ucx::{Endpoint, Reads, Worker},
    },
};

/// Slices in flight on one endpoint: enough to hide a round trip, and few to wait behind.
const WINDOW: usize = 2;
/// A read cannot be called back. If its request has ended and it takes this much longer, the peer
/// has stalled, and only closing the endpoint frees the pages.
const GRACE: Time = 1_000_000_000;
const WATCH_INTERVAL: Duration = Duration::from_millis(10);

struct Flight {
    slice: Slice,
    reads: Reads,
    /// When it was last known to be wanted.
    wanted_at: Time,
}

struct Pilot<'a> {
    shared: &'a Shared,
    index: usize,
    flights: Vec<Flight>,
    from: Cursor,
    to: Cursor,
}

pub(super) fn run(shared: &Shared, index: usize, worker: &Worker) {
    let (flights, from, to) = Default::default();
    let mut pilot = Pilot { shared, index, flights, from, to };
    let (mut last_busy, mut next_watch, mut stopping) = (0, 0, false);
    while !(stopping && pilot.flights.is_empty()) {
        let (called, moved) = (worker.was_called(), worker.progress());
        let landed = pilot.land();
        if called || landed {
            stopping = pilot.launch();
        }
        let now = host::now();
        if now >= next_watch && !pilot.flights.is_empty() {
            pilot.watch(now);
            next_watch = now + host::nanos(WATCH_INTERVAL);
        }
        if called || moved || landed {
            last_busy = now;
        } else if now >= last_busy + SPIN || !shared.spinner.pause(now) {
            worker.sleep((!pilot.flights.is_empty()).then_some(WATCH_INTERVAL));
        }
    }
}

impl Pilot<'_> {
    /// Fills each link's window. True if the engine is shutting down.
    fn launch(&mut self) -> bool {
        let (mut taken, index, flights) = (Vec::new(), self.index, &self.flights);
        let stopping = self.shared.step(|state, now| {
            for (link, endpoint) in state.endpoints(index) {
                let room = WINDOW - flights.iter().filter(|flight| flight.link() == link).count();
                for _ in 0..room {
                    let slice = state.machine.next_slice(Queue::Fabric(link), now);
                    let Some(slice) = slice.filter(|it| state.machine.enter(it.work.job)) else {
                        break;
                    };
                    taken.push((slice, endpoint.clone(), now));
                }
            }
            state.shut_down
        });
        for (slice, endpoint, wanted_at) in taken {
            let reads = self.read(&slice, &endpoint);
            self.flights.push(Flight { slice, reads, wanted_at });
        }
        stopping
    }

    fn read(&mut self, Slice { work, pieces }: &Slice, endpoint: &Arc<Endpoint>) -> Reads {
        let theirs = work.remote_pages.as_ref().expect("only granted reads are queued here");
        self.from.refill(|list| work.plan.segments(Side::Source, theirs, pieces.clone(), list));
        self.to.refill(|list| work.segments(pieces.clone(), list));
        endpoint.read(&mut self.from, &mut self.to)
    }

    /// True if any flight has ended.
    fn land(&mut self) -> bool {
        let (shared, before) = (self.shared, self.flights.len());
        self.flights.retain_mut(|flight| {
            let Some(result) = flight.reads.poll() else { return true };
            if let Err(error) = result {
                shared.lose(flight.link(), &error);
            }
            let digest = digest(shared, &flight.slice);
            shared.step(|state, now| {
                state.machine.leave(flight.slice.work.job);
                state.machine.finish_slice(&flight.slice, digest, now);
            });
            false
        });
        self.flights.len() < before
    }

    fn watch(&mut self, now: Time) {
        for flight in &mut self.flights {
            let (id, link) = (flight.slice.work.job.id, flight.link());
            match self.shared.step(|state, _| (state.machine.is_wanted(id), state.has_link(link))) {
                (true, _) => flight.wanted_at = now,
                (false, true) if now < flight.wanted_at + GRACE => {}
                (false, _) => {
                    self.shared
                        .close(link, Error::PeerLost("it stalled in the middle of a read".into()));
                    flight.reads.endpoint.abort();
                }
            }
        }
    }
}

impl Flight {
    fn link(&self) -> LinkId {
        self.slice.work.job.link
    }
}
