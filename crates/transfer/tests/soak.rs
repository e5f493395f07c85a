//! Resource use over many requests. Alone in its process, since it measures the process.

use std::{fs, time::Duration};

use kvferry_transfer::*;

fn resident_kib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

/// What each descriptor refers to: a new connection would show as a new socket number.
fn descriptors() -> Vec<String> {
    let targets =
        fs::read_dir("/proc/self/fd").unwrap().flat_map(|entry| fs::read_link(entry?.path()));
    targets.map(|target| target.display().to_string()).collect()
}

/// The context switches and CPU ticks of each engine thread: waking or spinning changes them.
fn engine_activity() -> Vec<String> {
    let mut activity = Vec::new();
    for task in fs::read_dir("/proc/self/task").unwrap() {
        let read = |file| fs::read_to_string(task.as_ref().unwrap().path().join(file)).unwrap();
        if read("comm").starts_with("kvferry-") {
            activity.extend(
                read("status")
                    .lines()
                    .filter(|line| line.contains("ctxt_switches"))
                    .map(String::from),
            );
            activity.extend(read("stat").split(' ').skip(13).take(2).map(String::from));
        }
    }
    assert!(!activity.is_empty());
    activity
}

#[test]
fn a_hundred_thousand_requests_leave_memory_and_descriptors_flat_and_the_engine_asleep() {
    for same_host in [false, true] {
        let layout = PagedCache::new(1, 1, 256, 16).layout("model", "bf16").unwrap();
        let [(sender, source), (receiver, target)] = [0; 2].map(|_| {
            let (mut config, pool) =
                (Config::default(), Pool::shared(layout.pool_bytes(0)).unwrap());
            config.same_host = same_host;
            (Engine::new(config, layout.clone(), [pool.clone()]).unwrap(), pool)
        });
        let peer = receiver.connect(&sender.local_addr().to_string()).unwrap();
        let run = |batches: std::ops::Range<u32>| {
            for batch in batches {
                let start = |page: u32| {
                    source.write(page as usize * 4096, &(batch + page).to_le_bytes()).unwrap();
                    let offer = sender.offer(Ticket::random(), [Pages::new([page])]).unwrap();
                    (
                        peer.pull(offer.ticket(), Pull::new([Pages::new([15 - page])])).unwrap(),
                        offer,
                        page,
                    )
                };
                let open: Vec<_> = (0..16).map(start).collect();
                open[0].0.cancel();
                open[1].1.withdraw();
                for (transfer, offer, page) in &open[2..] {
                    let mut landed = [0; 4];
                    transfer.wait().unwrap();
                    target.read((15 - page) as usize * 4096, &mut landed).unwrap();
                    assert_eq!(
                        (u32::from_le_bytes(landed), offer.wait()),
                        (batch + page, Release::Delivered)
                    );
                }
            }
        };
        run(0..500);
        let (memory, open) = (resident_kib(), descriptors());
        run(500..500 + 100_000 / 16);
        assert_eq!(descriptors(), open);
        assert!(resident_kib() < memory + 1024, "grew from {memory} to {} KiB", resident_kib());

        let asleep = (0..50).any(|_| {
            let before = engine_activity();
            std::thread::sleep(Duration::from_millis(300));
            engine_activity() == before
        });
        assert!(asleep, "an idle engine keeps running");
    }
}
