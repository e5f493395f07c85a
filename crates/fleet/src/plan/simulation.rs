//! When requests end, if they share their workers' links.
//!
//! Each side of a link is shared equally among its busy connections, and the engine sends slices of
//! a peer's requests over that peer's connections in turn. So large requests share equally, while
//! those of one slice pass in the order in which they came. A request ends when both its sender and
//! its receiver would have finished it. That is exact if one side is a single worker, and a little
//! early otherwise. A link that all workers share is a third such queue.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// The engine's slice.
const SLICE_BYTES: f64 = (1 << 20) as f64;
/// A peer's requests up to this size have one connection, and its larger ones have others.
const EXPRESS_BYTES: f64 = (4 << 20) as f64;
/// A small request goes with the large ones if so many wait behind the one that is being sent.
const EXPRESS_BACKLOG: usize = 2;
/// How many others. The engine has one for each CPU up to four; this was measured with two.
const BULK_CONNECTIONS: f64 = 2.0;
/// A request's first byte and its confirmation wait behind what others have queued in the kernel.
/// Together that is this long for each busy connection, as fitted to `bench` at 5 and 10 Gbit/s.
const QUEUED_S: f64 = 1.5e-3;
/// On a faster link it is no more than two slices.
const MOST_QUEUED_BYTES: f64 = (2 << 20) as f64;

/// On a shared link, pairs of workers fall into at most so many flows, since each event visits them all.
const MOST_SHARED_FLOWS: u32 = 61;

/// One request's cache.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    /// Its sender and its receiver.
    pub workers: [u32; 2],
    pub wire_bytes: f64,
    /// Those of them that are in its last batch, whatever that batch's share.
    pub state_bytes: f64,
    /// To encode it, and to decode it, with all of that worker's cores.
    pub coding_s: [f64; 2],
}

/// Bytes that become ready together: a whole transfer, or some layers of a streamed one.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    pub request: u32,
    pub ready_s: f64,
    pub share: f64,
    pub is_last: bool,
}

/// When each transfer ends. `batches` are in the order in which they become ready.
pub(super) fn ends(
    transfers: &[Transfer],
    batches: &[Batch],
    bytes_per_s: f64,
    is_shared: bool,
) -> Vec<f64> {
    let mut progress =
        vec![Progress { end_s: f64::NEG_INFINITY, backlog_s: None, met: 0.0 }; transfers.len()];
    let queued_s = QUEUED_S.min(MOST_QUEUED_BYTES / bytes_per_s);
    for side in [Some(0), Some(1)].into_iter().chain(is_shared.then_some(None)) {
        let mut queues = Vec::new();
        for batch in batches {
            let (request, it) = (batch.request as usize, &transfers[batch.request as usize]);
            let pair = (it.workers[0] * 8 + it.workers[1]) % MOST_SHARED_FLOWS;
            let (own, peer, coding_s) = side.map_or((0, pair, 0.0), |side: usize| {
                (it.workers[side] as usize, it.workers[1 - side], it.coding_s[side])
            });
            queues.resize_with(queues.len().max(own + 1), || Queue {
                queued_s,
                slice_s: SLICE_BYTES / bytes_per_s,
                ..Queue::default()
            });
            let queue = &mut queues[own];
            queue.advance_to(batch.ready_s, &mut progress);
            let state_bytes = if batch.is_last { it.state_bytes } else { 0.0 };
            let bytes = batch.share * (it.wire_bytes - it.state_bytes) + state_bytes;
            // The codec and the link overlap.
            let work_s = (batch.share * coding_s).max(bytes / bytes_per_s);
            match &mut progress[request] {
                Progress { backlog_s: Some(backlog_s), .. } => *backlog_s += work_s,
                idle => {
                    (idle.backlog_s, idle.met) = (Some(0.0), queue.busy_connections());
                    queue.add(peer, it.wire_bytes <= EXPRESS_BYTES, request, work_s);
                }
            }
        }
        queues.iter_mut().for_each(|queue| queue.advance_to(f64::INFINITY, &mut progress));
    }
    progress.into_iter().map(|it| it.end_s).collect()
}

#[derive(Clone, Copy)]
struct Progress {
    end_s: f64,
    /// While it is in a queue, the work of the batches that came since. A request has one share of
    /// the link, however many of its batches are ready.
    backlog_s: Option<f64>,
    /// The busy connections that it found in that queue.
    met: f64,
}

/// A peer, and whether the requests to or from it are small.
type Route = (u32, bool);

#[derive(Default)]
struct Queue {
    now_s: f64,
    /// Only those that have requests.
    flows: Vec<Flow>,
    slice_s: f64,
    queued_s: f64,
}

/// The requests that share some connections. In each round every one of them sends a slice.
///
/// So that a request costs one event, all but its last slice are spread evenly over its rounds.
#[derive(Default)]
struct Flow {
    route: Route,
    /// Since the flow was last empty.
    rounds: f64,
    /// The work of one round, without last slices.
    round_s: f64,
    /// The work done so far on the last slice of the request that ends next.
    last_done_s: f64,
    /// The round in which each request ends, the request, its part of `round_s` and its last slice.
    /// Positive floats sort as their bits do.
    waiting: BinaryHeap<Reverse<(u64, usize, [u64; 2])>>,
}

impl Flow {
    fn connections(&self) -> f64 {
        if self.route.1 { 1.0 } else { BULK_CONNECTIONS }
    }

    /// The round in which the next request ends, and the work of its last slice.
    fn next(&self) -> (f64, f64) {
        let Reverse((round, _, [_, last_s])) = *self.waiting.peek().expect("a flow has a request");
        (f64::from_bits(round), f64::from_bits(last_s))
    }

    /// The service that each connection needs until this flow's next request ends.
    fn left_s(&self) -> f64 {
        let (round, last_s) = self.next();
        let left_s = (round - self.rounds) * self.round_s + last_s - self.last_done_s;
        left_s.max(0.0) / self.connections()
    }

    fn serve(&mut self, work_s: f64) {
        let round = self.next().0;
        let until_last_s = (round - self.rounds) * self.round_s;
        if work_s < until_last_s {
            self.rounds = round.min(self.rounds + work_s / self.round_s);
        } else {
            self.rounds = round;
            self.last_done_s += work_s - until_last_s;
        }
    }

    fn add(&mut self, request: usize, work_s: f64, slice_s: f64) {
        let slices = (work_s / slice_s).ceil().max(1.0);
        let early_s = (slices - 1.0) * slice_s;
        let parts = [early_s / slices, work_s - early_s].map(f64::to_bits);
        self.round_s += early_s / slices;
        self.waiting.push(Reverse(((self.rounds + slices).to_bits(), request, parts)));
    }

    fn pop(&mut self) -> usize {
        let Reverse((round, request, [part_s, _])) =
            self.waiting.pop().expect("a flow has a request");
        (self.rounds, self.last_done_s) = (f64::from_bits(round), 0.0);
        self.round_s = (self.round_s - f64::from_bits(part_s)).max(0.0);
        request
    }
}

impl Queue {
    fn busy_connections(&self) -> f64 {
        self.flows.iter().map(|it| it.connections().min(it.waiting.len() as f64)).sum()
    }

    fn add(&mut self, peer: u32, is_small: bool, request: usize, work_s: f64) {
        let is_full = |it: &Flow| it.route == (peer, true) && it.waiting.len() > EXPRESS_BACKLOG;
        let route = (peer, is_small && !self.flows.iter().any(is_full));
        let at = self.flows.iter().position(|it| it.route == route).unwrap_or_else(|| {
            self.flows.push(Flow { route, ..Flow::default() });
            self.flows.len() - 1
        });
        self.flows[at].add(request, work_s, self.slice_s);
    }

    fn advance_to(&mut self, time_s: f64, progress: &mut [Progress]) {
        while let Some((next, left_s)) =
            self.flows.iter().map(Flow::left_s).enumerate().min_by(|a, b| a.1.total_cmp(&b.1))
        {
            let connections: f64 = self.flows.iter().map(Flow::connections).sum();
            let each_s = left_s.min((time_s - self.now_s) / connections);
            self.flows.iter_mut().for_each(|flow| flow.serve(each_s * flow.connections()));
            if each_s < left_s {
                break;
            }
            self.now_s = time_s.min(self.now_s + each_s * connections);
            let request = self.flows[next].pop();
            let it = &mut progress[request];
            if let Some(work_s) = it.backlog_s.take().filter(|&work_s| work_s > 0.0) {
                self.flows[next].add(request, work_s, self.slice_s);
                it.backlog_s = Some(0.0);
                continue;
            }
            if self.flows[next].waiting.is_empty() {
                self.flows.swap_remove(next);
            }
            let others = (it.met + self.busy_connections()) / 2.0;
            it.end_s = it.end_s.max(self.now_s + others * self.queued_s);
        }
        self.now_s = time_s;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::traffic::Traffic;

    const GB: f64 = 1e9;

    fn transfer(workers: [u32; 2], wire_bytes: f64) -> Transfer {
        Transfer { workers, wire_bytes, state_bytes: 0.0, coding_s: [0.0; 2] }
    }

    /// One for each transfer.
    fn whole(ready_s: impl IntoIterator<Item = f64>) -> Vec<Batch> {
        let batch = |(request, ready_s)| Batch { request, ready_s, share: 1.0, is_last: true };
        (0..).zip(ready_s).map(batch).collect()
    }

    /// In seconds to two decimals, on a link of `GB` a second.
    fn rounded(transfers: &[Transfer], batches: &[Batch], is_shared: bool) -> Vec<f64> {
        let ends = ends(transfers, batches, GB, is_shared);
        ends.into_iter().map(|it| (it * 100.0).round() / 100.0).collect()
    }

    #[test]
    fn requests_share_a_sender_a_receiver_or_one_link_and_otherwise_do_not_meet() {
        let (first, batches) = (transfer([0, 0], 4.0 * GB), whole([0.0, 1.0]));
        let beside =
            |workers, is_shared| rounded(&[first, transfer(workers, GB)], &batches, is_shared);
        let shared = [5.0, 3.0];
        assert_eq!(
            [beside([0, 1], false), beside([1, 0], false), beside([1, 1], true)],
            [shared; 3]
        );
        assert_eq!(beside([1, 1], false), [4.0, 2.0]);
        let half = |ready_s| Batch { ready_s, share: 0.5, ..batches[0] };
        let streamed = [half(0.0), half(0.5), batches[1]];
        assert_eq!(rounded(&[first, transfer([0, 0], GB)], &streamed, false), shared);
        let slow_to_decode = Transfer { coding_s: [1.0, 7.0], ..first };
        assert_eq!(rounded(&[slow_to_decode], &batches[..1], false), [7.0]);
    }

    #[test]
    fn a_small_request_has_one_connection_however_many_large_ones_share_the_others() {
        for large in [2, 500] {
            let mut transfers = vec![transfer([0, 0], 1e9); large];
            transfers.push(transfer([0, 0], 1e6));
            let expected = 1.0 + BULK_CONNECTIONS * (1.0 + QUEUED_S);
            let ends = ends(&transfers, &whole(vec![0.0; large + 1]), 1e6, false);
            assert!((ends[large] - expected).abs() < 1e-9);
        }
    }

    #[test]
    fn requests_of_one_slice_pass_in_order() {
        let ends = ends(&[transfer([0, 0], 1e6); 3], &whole([0.0, 0.1, 0.2]), 1e6, false);
        assert!(
            ends.iter().zip([1.0, 2.0, 3.0]).all(|(end, due)| (end - due).abs() < 0.01),
            "{ends:?}"
        );
    }

    #[test]
    fn the_mean_time_is_that_of_queueing_theory_whatever_the_sizes() {
        for (mix, load) in [("10", 0.3), ("10", 0.8), ("1:10,100:1", 0.6)] {
            let arrivals =
                Traffic::of_mix(mix.parse().unwrap(), load / 10.0).arrivals(200_000).requests;
            let transfers =
                Vec::from_iter(arrivals.iter().map(|it| transfer([0, 0], it.tokens as f64 * GB)));
            let ends = ends(&transfers, &whole(arrivals.iter().map(|it| it.at_s)), GB, false);
            let mean = ends.iter().zip(&arrivals).map(|(end, it)| end - it.at_s).sum::<f64>() / 2e5;
            assert!((mean * (1.0 - load) / 10.0 - 1.0).abs() < 0.05, "{mix} at {load}: {mean}");
        }
    }
}
