//! Seeded schedules of three engines, with drops, stalls, reordering, cancels and restarts.
//!
//! The engines are real [`Machine`](super::Machine)s; sockets, threads and the clock are simulated.
//! A failure prints its seed, and `KVFERRY_SEED` replays that one schedule.

mod node;
mod wire;
mod world;

use std::collections::BTreeMap;

use world::World;

fn run(seeds: std::ops::Range<u64>, faults: bool) -> BTreeMap<String, usize> {
    let only = std::env::var("KVFERRY_SEED").ok().map(|seed| seed.parse::<u64>().unwrap());
    let mut outcomes = BTreeMap::new();
    for seed in only.map_or(seeds, |seed| seed..seed + 1) {
        let schedule = std::panic::catch_unwind(|| World::new(seed, faults).run());
        for outcome in schedule.unwrap_or_else(|_| panic!("replay with KVFERRY_SEED={seed}")) {
            *outcomes.entry(outcome).or_default() += 1;
        }
    }
    outcomes
}

#[test]
fn ten_thousand_faulty_schedules_have_no_wrong_byte_hang_or_leak() {
    let outcomes = run(0..10_000, true);
    let expected = [
        "pull Ok",
        "pull Cancelled",
        "pull ChecksumMismatch",
        "pull DeadlineExceeded",
        "pull LeaseExpired",
        "pull PeerLost",
        "pull UnknownOffer",
        "pull Withdrawn",
        "offer Cancelled",
        "offer Delivered",
        "offer Expired",
        "offer PeerLost",
        "offer Withdrawn",
    ];
    for outcome in expected {
        assert!(outcomes.get(outcome) > Some(&20), "{outcome} is barely exercised: {outcomes:?}");
    }
}

#[test]
fn without_faults_every_request_succeeds() {
    let outcomes = run(0..500, false);
    assert_eq!(outcomes.keys().collect::<Vec<_>>(), ["offer Delivered", "pull Ok"]);
}
