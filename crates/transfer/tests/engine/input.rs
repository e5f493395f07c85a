//! Bad arguments get an error that names the cause.

use std::time::Duration;

use kvferry_transfer::*;

use crate::support::*;

fn assert_names<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(cause), "{error:?} does not mention {cause:?}");
}

#[test]
fn bad_layouts() {
    let region = || Region::new(0, "k", 8);
    let cases = [
        (vec![], "1 to 4096 regions"),
        (vec![region(), region()], "listed twice"),
        (vec![region().pages(0, 8)], "is empty"),
        (vec![region().pages(2, 8).tokens(2, 8)], "overlap"),
        (vec![region().heads(0..3, 2, 8)], "of only 2"),
        (vec![region().pages(u32::MAX, usize::MAX)], "beyond any memory"),
        (vec![region().tokens(1 << 20, 8)], "smaller pages"),
        (vec![region(), Region::new(1, "k", 8).tokens(2, 8)], "a group of its own"),
    ];
    for (regions, cause) in cases {
        assert_names(Layout::new("m", "t", regions), cause);
    }
    assert_names(
        PagedCache::new(u32::MAX, 8, usize::MAX / 2, 9).layout("m", "t"),
        "larger than any memory",
    );
    assert_names(PagedCache::new(u32::MAX, 1, 1, 1).layout("m", "t"), "1 to 4096 regions");
}

#[test]
fn bad_pools_and_settings() {
    let start = |bytes, change: fn(&mut Config)| {
        let mut config = Config::default();
        change(&mut config);
        Engine::new(config, cache(1).layout("m", "t")?, [Pool::private(bytes)?])
    };
    assert_names(start(0, |_| ()), "at least one byte");
    assert_names(start(usize::MAX, |_| ()), "exceeds this host's memory");
    assert_names(start(1000, |_| ()), "which has 1000 bytes");
    assert_names(start(1 << 17, |c| c.threads = 0), "threads must be");
    assert_names(start(1 << 17, |c| c.lease = Duration::MAX), "lease must be");
    assert_names(start(1 << 17, |c| c.secret = Some(vec![7; 15])), "at least 16 bytes");
    assert_names(start(1 << 17, |c| c.listen = "127.0.0.1".into()), "HOST:PORT");
    assert_names(
        start(1 << 17, |c| c.congestion_control = Some("none".into())),
        "congestion control",
    );
    assert_names(Pool::private(8).unwrap().write(usize::MAX, &[0; 2]), "do not fit");
}

#[test]
fn bad_page_lists() {
    let (sender, receiver) =
        (Rank::new(Transport::Tcp, cache(4)), Rank::new(Transport::Tcp, cache(4)));
    let peer = receiver.connect(&sender);
    let cases = [
        (vec![Pages::new([4])], "page 4 is beyond"),
        (vec![Pages::new([0]).group(1)], "no region in group 1"),
        (vec![Pages::new([0]).tokens(8..24)], "lie in 2 pages"),
        (vec![Pages::new([0]), Pages::new([1])], "overlap"),
        (vec![Pages::new(0..)], "at most 524288 pages"),
    ];
    for (pages, cause) in cases {
        assert_names(sender.engine.offer(Ticket::random(), pages.clone()), cause);
        assert_names(peer.pull(Ticket::random(), Pull::new(pages)), cause);
    }
    assert_names(peer.pull(Ticket::random(), pull(&[1, 1])), "listed twice");
    assert_names(Claim::gather([], pull(&[0])), "at least one claim");
}

#[test]
fn tickets_print_and_parse() {
    let ticket = Ticket::random();
    assert_eq!(ticket.to_string().to_uppercase().parse(), Ok(ticket));
    assert_names(format!("+{:031}", 1).parse::<Ticket>(), "32 hexadecimal digits");
}
