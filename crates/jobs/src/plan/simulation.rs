//! When requests end, if they share their workers' links.
//!
//! The engine sends slices of all its requests in turn, so each side of a link is a
//! processor-sharing queue. A request ends when both its sender and its receiver would have
//! finished it. That is exact if one side is a single worker, and a little early otherwise.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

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
    let mut progress = vec![Progress { end_s: f64::NEG_INFINITY, backlog_s: None }; requests];
    for side in 0..2 {
        let mut queues = HashMap::<u32, Queue>::new();
        for batch in batches {
            let queue = queues.entry(batch.workers[side]).or_default();
            queue.advance_to(batch.ready_s, &mut progress);
            // The codec and the link overlap.
            let work_s = batch.coding_s[side].max(batch.wire_bytes / bytes_per_s);
            match &mut progress[batch.request].backlog_s {
                Some(backlog_s) => *backlog_s += work_s,
                idle => {
                    *idle = Some(0.0);
                    queue.add(batch.request, work_s);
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
}

#[derive(Default)]
struct Queue {
    now_s: f64,
    /// The service that a request would have had, had it been there since the queue was last empty.
    served_s: f64,
    /// Requests, by the `served_s` at which they end. Positive floats sort as their bits do.
    waiting: BinaryHeap<Reverse<(u64, usize)>>,
}

impl Queue {
    fn add(&mut self, request: usize, work_s: f64) {
        self.waiting.push(Reverse(((self.served_s + work_s).to_bits(), request)));
    }

    fn advance_to(&mut self, time_s: f64, progress: &mut [Progress]) {
        while let Some(&Reverse((due, request))) = self.waiting.peek() {
            let (due_s, sharers) = (f64::from_bits(due), self.waiting.len() as f64);
            let end_s = self.now_s + (due_s - self.served_s) * sharers;
            if end_s > time_s {
                self.served_s += (time_s - self.now_s) / sharers;
                self.now_s = time_s;
                return;
            }
            (self.now_s, self.served_s) = (end_s, due_s);
            self.waiting.pop();
            let it = &mut progress[request];
            it.end_s = it.end_s.max(end_s);
            if let Some(work_s) = it.backlog_s.take().filter(|&work_s| work_s > 0.0) {
                self.add(request, work_s);
                it.backlog_s = Some(0.0);
            }
        }
        (self.now_s, self.served_s) = (time_s, 0.0);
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
        assert_eq!([beside([0, 1]), beside([1, 0])], [[5.0, 3.0]; 2]);
        assert_eq!(beside([1, 1]), [4.0, 2.0]);
        let streamed =
            [batch(0, 0.0, [0, 0], 2.0), batch(0, 0.5, [0, 0], 2.0), batch(1, 1.0, [0, 0], 1.0)];
        assert_eq!(ends(&streamed, 2, 1.0), [5.0, 3.0]);
        let slow_to_decode = Batch { coding_s: [1.0, 7.0], ..batch(0, 0.0, [0, 0], 4.0) };
        assert_eq!(ends(&[slow_to_decode], 1, 1.0), [7.0]);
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
