//! Logs of traffic, in which hardly two requests have one size, over many seeds.

use kvferry_report::Report;
use kvferry_results::transfer::TransferRow;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::Value;

use crate::{CONNECTOR, assert_says, document, json_of, open, request};

const PHASES: [(&str, &str); 3] =
    [("queue", "in the queue"), ("wire", "on the wire"), ("completion", "in completion")];

#[derive(Clone, Copy)]
struct Traffic {
    requests: usize,
    tokens: (u64, u64),
    /// The standard deviation of the logarithm of each phase's time.
    noise: f64,
    slowdown: f64,
    /// This share of the requests loses half a second, in this phase, this many in a row.
    stalls: (f64, usize, usize),
}

const CLEAN: Traffic =
    Traffic { requests: 2000, tokens: (100, 8000), noise: 0.1, slowdown: 1.0, stalls: (0.0, 0, 1) };

impl Traffic {
    /// The rows, and the indices of those that stalled.
    fn log(self, seed: u64) -> (Vec<TransferRow>, Vec<u64>) {
        let mut rng = SmallRng::seed_from_u64(seed);
        let ((share, phase, burst), mut stalls, mut stalled) = (self.stalls, Vec::new(), false);
        let row = |index| {
            let row = request(rng.random_range(self.tokens.0..self.tokens.1));
            let mut times = [0.7e-3, row.pure_transfer_s, 0.3e-3].map(|time| {
                let normal = (0..12).map(|_| rng.random::<f64>()).sum::<f64>() - 6.0;
                time * self.slowdown * (self.noise * normal).exp()
            });
            if index % burst == 0 {
                stalled = rng.random_bool(share);
            }
            if stalled {
                times[phase] += 0.5;
                stalls.push(index as u64);
            }
            let [queue, wire, completion] = times;
            let (queue_s, completion_s) = (Some(queue), Some(completion));
            let rx_total_s = queue + wire + completion;
            TransferRow { pure_transfer_s: wire, rx_total_s, queue_s, completion_s, ..row }
        };
        ((0..self.requests).map(row).collect(), stalls)
    }
}

fn failures([old, new]: [Traffic; 2], seed: u64) -> Vec<String> {
    let documents = [old.log(2 * seed), new.log(2 * seed + 1)].map(|log| document(log.0));
    Report::new(&documents, Some(0.1)).failures()
}

#[test]
fn every_stall_is_found_with_its_phase_and_little_else() {
    for (seed, requests) in [60, 200, 2000].repeat(12).into_iter().enumerate() {
        let (phase, share) = (seed / 3 % 3, [0.02, 0.1, 0.3, 0.6][seed / 9]);
        let (rows, stalls) =
            Traffic { requests, stalls: (share, phase, 1), ..CLEAN }.log(seed as u64);
        let documents = [document(rows)];
        let report = json_of(&documents);
        let slow = report["files"][0]["series"][0]["slow_rows"].as_array().unwrap();
        let is_real = |row: &&Value| stalls.contains(&row["row"].as_u64().unwrap());
        let found = slow.iter().filter(is_real).filter(|row| row["phase"] == PHASES[phase].0);
        assert_eq!(found.count(), stalls.len(), "{seed}");
        assert!(slow.len() <= stalls.len() + 1 + requests / 500, "{seed}: {}", slow.len());
        if stalls.len() > 1 {
            let place = format!("% of the lost time was {}:", PHASES[phase].1);
            assert_says(&Report::new(&documents, None).text(), &[&place]);
        }
    }
}

#[test]
fn a_noisy_wire_does_not_hide_a_stall_elsewhere() {
    let traffic = Traffic { tokens: (30_000, 60_000), noise: 0.25, stalls: (0.05, 2, 1), ..CLEAN };
    let (rows, stalls) = traffic.log(0);
    let report = json_of(&[document(rows)]);
    let slow = report["files"][0]["series"][0]["slow_rows"].as_array().unwrap();
    assert!(slow.iter().all(|row| stalls.contains(&row["row"].as_u64().unwrap())));
    assert!(slow.len() * 10 >= stalls.len() * 9, "{} of {}", slow.len(), stalls.len());
}

#[test]
fn two_samples_of_one_traffic_pass() {
    let mut seed = 0;
    for requests in [15, 50, 300, 2000] {
        for stalls in [(0.0, 0, 1), (0.01, 0, 1), (0.05, 1, 1), (0.3, 2, 1)] {
            for noise in [0.05, 0.5].repeat(10) {
                let traffic = Traffic { requests, stalls, noise, ..CLEAN };
                let longer = Traffic { requests: requests * (1 + seed as usize % 3), ..traffic };
                assert_eq!(failures([traffic, longer], seed), [""; 0], "{seed}");
                seed += 1;
            }
        }
    }
}

#[test]
fn stalls_in_bursts_seldom_pass_for_a_change() {
    let bursty = Traffic { stalls: (0.1, 0, 20), ..CLEAN };
    assert!((0..40).filter(|&seed| !failures([bursty; 2], seed).is_empty()).count() <= 1);
}

#[test]
fn a_longer_tail_or_a_slower_link_fails() {
    let stalling = |requests, share| Traffic { requests, stalls: (share, 2, 1), ..CLEAN };
    for seed in 0..10 {
        for requests in [200, 2000] {
            let clean = Traffic { requests, ..CLEAN };
            assert_ne!(failures([clean, stalling(requests, 0.3)], seed), [""; 0], "{seed}");
            assert_ne!(failures([clean, Traffic { slowdown: 1.25, ..clean }], seed), [""; 0]);
            assert_eq!(failures([stalling(requests, 0.3), clean], seed), [""; 0], "{seed}");
        }
        assert_says(&failures([CLEAN, stalling(2000, 0.04)], seed)[0], &["tail at p9"]);
        assert_eq!(failures([CLEAN, Traffic { slowdown: 1.02, ..CLEAN }], seed), [""; 0]);
    }
}

#[test]
fn one_long_incident_fails() {
    let mut rows = CLEAN.log(1).0;
    rows[1400..].iter_mut().for_each(|row| row.rx_total_s += 0.5);
    let documents = [document(CLEAN.log(0).0), document(rows)];
    assert_says(&Report::new(&documents, Some(0.1)).failures()[0], &["tail at p9"]);
}

#[test]
fn longer_prompts_are_no_regression() {
    let [short, long] = [(100, 3000), (1500, 8000)].map(|tokens| Traffic { tokens, ..CLEAN });
    (0..10).for_each(|seed| assert_eq!(failures([short, long], seed), [""; 0]));
}

#[test]
fn a_streamed_load_that_waits_for_prefill_does_not_blame_the_link() {
    let text = Report::new(&[open("timings.jsonl", CONNECTOR)], None).text();
    assert_says(&text, &["of the lost time was waiting for prefill", "and not the link's"]);
}
