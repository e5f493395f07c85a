//! Seeded schedules of three engines: drops, stalls of any length, reordering, cancels, restarts,
//! the shortest leases, lost NICs, and streams that are aborted or preempted at any point.
//!
//! The engines are real [`Machine`](super::Machine)s; sockets, threads and the clock are simulated.
//! A failure prints its seed, and `KVFERRY_SEED` replays that one schedule. `KVFERRY_SCHEDULES`
//! sets how many are run.

mod directory;
mod faults;
mod node;
mod prefill;
mod scenario;
mod wire;
mod world;

use std::{collections::BTreeMap, panic::catch_unwind};

use scenario::Scenario;
use world::World;

const FAULTY: Scenario = Scenario { faults: true, short_leases: true, shortcut: false };

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

fn run(schedules: u64, scenario: Scenario) -> BTreeMap<String, usize> {
    let mut outcomes = BTreeMap::new();
    for seed in setting("KVFERRY_SEED").map_or(0..schedules, |seed| seed..seed + 1) {
        let schedule = catch_unwind(|| World::new(seed, scenario).run());
        for outcome in schedule.unwrap_or_else(|_| panic!("replay with KVFERRY_SEED={seed}")) {
            *outcomes.entry(outcome).or_default() += 1;
        }
    }
    outcomes
}

#[test]
fn faulty_schedules_have_no_wrong_byte_hang_or_leak() {
    let outcomes = run(setting("KVFERRY_SCHEDULES").unwrap_or(10_000), FAULTY);
    println!("{outcomes:#?}");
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
        "layers verified",
        "stream aborted",
        "stream pulled before its end",
        "stream pulled across a preemption",
        "generation current",
        "generation stale",
        "lane lost in mid-slice",
    ];
    for outcome in expected {
        assert!(outcomes.get(outcome) > Some(&20), "{outcome} is barely exercised");
    }
}

#[test]
fn with_no_fault_but_lost_nics_and_preemptions_every_request_succeeds() {
    let outcomes = run(1000, Scenario { faults: false, short_leases: false, shortcut: false });
    let ends = outcomes.keys().filter(|it| it.starts_with("offer") || it.starts_with("pull"));
    assert_eq!(ends.collect::<Vec<_>>(), ["offer Delivered", "pull Ok"]);
    assert!(outcomes["lane lost in mid-slice"] > 20);
    assert!(outcomes["stream pulled across a preemption"] > 20);
}

/// Shows that the simulation can fail, on a fault that needs both a short lease and a short stall.
#[test]
fn trusting_a_shared_clock_is_caught_once_leases_are_short() {
    let shortcut = Scenario { shortcut: true, ..FAULTY };
    run(2000, Scenario { short_leases: false, ..shortcut });
    let caught = (0..20_000)
        .find_map(|seed| catch_unwind(|| World::new(seed, shortcut).run()).err().zip(Some(seed)));
    let (failure, seed) = caught.expect("the simulation misses the fault");
    println!("caught by schedule {seed}");
    assert_eq!(failure.downcast_ref(), Some(&"a wrong byte"));
}
