//! When requests end, if they share their workers' links.
//!
//! Each side of a link is shared equally among its busy connections, and the engine sends slices of
//! a peer's requests over that peer's connections in turn. So it is a processor-sharing queue on two
//! levels. A request ends when both its sender and its receiver would have finished it. That is exact
//! if one side is a single worker, and a little early otherwise.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

/// A peer's requests up to this size have one connection, and its larger ones have others.
const EXPRESS_BYTES: f64 = (4 << 20) as f64;
/// How many others. The engine has one for each CPU up to four; this was measured with two.
const BULK_CONNECTIONS: f64 = 2.0;
/// A request's first byte and its confirmation wait behind what others have queued in the kernel.
/// Together that is this long for each other request, as fitted to `bench` at 5 and 10 Gbit/s.
const QUEUED_S: f64 = 1.5e-3;
/// On a faster link it is no more than two slices.
const MOST_QUEUED_BYTES: f64 = (2 << 20) as f64;

/// Bytes that become ready together: a whole request, or some layers of a streamed one.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    pub request: usize,
    pub ready_s: f64,
    /// Its sender and its receiver.
    pub workers: [u32; 2],
    pub wire_bytes: f64,
    /// To encode it, and to decode it, with all of that worker's cores.
    pub coding_s: [f64; 2],
}

/// When each of `requests` ends. `batches` are in the order in which they become ready.
pub(super) fn ends(batches: &[Batch], requests: usize, bytes_per_s: f64) -> Vec<f64> {
    let mut progress =
        vec![Progress { end_s: f64::NEG_INFINITY, backlog_s: None, met: 0 }; requests];
    let mut sizes = vec![0.0; requests];
    batches.iter().for_each(|batch| sizes[batch.request] += batch.wire_bytes);
    let queued_s = QUEUED_S.min(MOST_QUEUED_BYTES / bytes_per_s);
    for side in 0..2 {
        let mut queues = HashMap::<u32, Queue>::new();
        for batch in batches {
            let queue =
                queues.entry(batch.workers[side]).or_insert(Queue { queued_s, ..Queue::default() });
            queue.advance_to(batch.ready_s, &mut progress);
            // The codec and the link overlap.
            let work_s = batch.coding_s[side].max(batch.wire_bytes / bytes_per_s);
            match &mut progress[batch.request] {
                Progress { backlog_s: Some(backlog_s), .. } => *backlog_s += work_s,
                idle => {
                    (idle.backlog_s, idle.met) = (Some(0.0), queue.sharers);
                    let route = (batch.workers[1 - side], sizes[batch.request] <= EXPRESS_BYTES);
                    queue.add(route, batch.request, work_s);
                }
            }
        }
        queues.values_mut().for_each(|queue| queue.advance_to(f64::INFINITY, &mut progress));
    }
    progress.into_iter().map(|it| it.end_s).collect()
}

#[derive(Clone, Copy)]
struct Progress {
    end_s: f64,
    /// While it is in a queue, the work of the batches that came since. A request has one share of
    /// the link, however many of its batches are ready.
    backlog_s: Option<f64>,
    /// How many others it found in that queue.
    met: usize,
}

/// A peer, and whether the requests to or from it are small.
type Route = (u32, bool);

#[derive(Default)]
struct Queue {
    now_s: f64,
    /// Only those that have requests.
    flows: Vec<Flow>,
    sharers: usize,
    queued_s: f64,
}

/// The requests that share some connections.
struct Flow {
    route: Route,
    /// The service that a request would have had, had it been there since the flow was last empty.
    served_s: f64,
    /// Requests, by the `served_s` at which they end. Positive floats sort as their bits do.
    waiting: BinaryHeap<Reverse<(u64, usize)>>,
}

impl Flow {
    fn connections(&self) -> f64 {
        if self.route.1 { 1.0 } else { BULK_CONNECTIONS }
    }

    /// The service that each connection needs until this flow's next request ends.
    fn left_s(&self) -> f64 {
        let due_s = self.waiting.peek().map_or(f64::INFINITY, |it| f64::from_bits(it.0.0));
        (due_s - self.served_s).max(0.0) * self.waiting.len() as f64 / self.connections()
    }

    fn add(&mut self, request: usize, work_s: f64) {
        self.waiting.push(Reverse(((self.served_s + work_s).to_bits(), request)));
    }
}

impl Queue {
    fn add(&mut self, route: Route, request: usize, work_s: f64) {
        let at = self.flows.iter().position(|it| it.route == route).unwrap_or_else(|| {
            self.flows.push(Flow { route, served_s: 0.0, waiting: BinaryHeap::new() });
            self.flows.len() - 1
        });
        self.flows[at].add(request, work_s);
        self.sharers += 1;
    }

    fn advance_to(&mut self, time_s: f64, progress: &mut [Progress]) {
        while let Some((next, left_s)) =
            self.flows.iter().map(Flow::left_s).enumerate().min_by(|a, b| a.1.total_cmp(&b.1))
        {
            let connections: f64 = self.flows.iter().map(Flow::connections).sum();
            let each_s = left_s.min((time_s - self.now_s) / connections);
            for flow in &mut self.flows {
                flow.served_s += each_s * flow.connections() / flow.waiting.len() as f64;
            }
            if each_s < left_s {
                break;
            }
            self.now_s = time_s.min(self.now_s + each_s * connections);
            let flow = &mut self.flows[next];
            let Reverse((_, request)) = flow.waiting.pop().expect("a flow has a request");
            let it = &mut progress[request];
            if let Some(work_s) = it.backlog_s.take().filter(|&work_s| work_s > 0.0) {
                flow.add(request, work_s);
                it.backlog_s = Some(0.0);
                continue;
            }
            self.sharers -= 1;
            let others = (it.met + self.sharers) as f64 / 2.0;
            it.end_s = it.end_s.max(self.now_s + others * self.queued_s);
            if flow.waiting.is_empty() {
                self.flows.swap_remove(next);
            }
        }
        self.now_s = time_s;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::traffic::Traffic;

    fn batch(request: usize, ready_s: f64, workers: [u32; 2], wire_bytes: f64) -> Batch {
        Batch { request, ready_s, workers, wire_bytes, coding_s: [0.0; 2] }
    }

    #[test]
    fn requests_share_a_sender_or_a_receiver_and_otherwise_do_not_meet() {
        let beside =
            |workers| ends(&[batch(0, 0.0, [0, 0], 4.0), batch(1, 1.0, workers, 1.0)], 2, 1.0);
        let shared = [5.0, 3.0 + QUEUED_S];
        assert_eq!([beside([0, 1]), beside([1, 0])], [shared; 2]);
        assert_eq!(beside([1, 1]), [4.0, 2.0]);
        let streamed =
            [batch(0, 0.0, [0, 0], 2.0), batch(0, 0.5, [0, 0], 2.0), batch(1, 1.0, [0, 0], 1.0)];
        assert_eq!(ends(&streamed, 2, 1.0), shared);
        let slow_to_decode = Batch { coding_s: [1.0, 7.0], ..batch(0, 0.0, [0, 0], 4.0) };
        assert_eq!(ends(&[slow_to_decode], 1, 1.0), [7.0]);
    }

    #[test]
    fn a_small_request_has_one_connection_however_many_large_ones_share_the_others() {
        for large in [1, 5] {
            let mut batches = Vec::from_iter((1..=large).map(|it| batch(it, 0.0, [0, 0], 1e9)));
            batches.push(batch(0, 0.0, [0, 0], 1e6));
            let expected = 1.0 + BULK_CONNECTIONS + large as f64 * QUEUED_S;
            assert!((ends(&batches, large + 1, 1e6)[0] - expected).abs() < 1e-9);
        }
    }

    #[test]
    fn the_mean_time_is_that_of_queueing_theory_whatever_the_sizes() {
        for (mix, load) in [("10", 0.3), ("10", 0.8), ("1:10,100:1", 0.6)] {
            let (lengths, rate) = (mix.parse().unwrap(), load / 10.0);
            let arrivals =
                Traffic { lengths, rate, requests: 200_000, seed: 0, prefix_hits: 0.0 }.arrivals();
            let batches: Vec<_> = (arrivals.iter().enumerate())
                .map(|(index, it)| batch(index, it.at_s, [0, 0], it.tokens as f64))
                .collect();
            let ends = ends(&batches, batches.len(), 1.0);
            let mean = ends.iter().zip(&arrivals).map(|(end, it)| end - it.at_s).sum::<f64>() / 2e5;
            assert!((mean * (1.0 - load) / 10.0 - 1.0).abs() < 0.05, "{mix} at {load}: {mean}");
        }
    }
}
