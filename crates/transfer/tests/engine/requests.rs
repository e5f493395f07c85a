//! What a request can do when nothing goes wrong.

use std::time::{Duration, Instant, SystemTime};

use kvferry_transfer::*;

use crate::support::*;

#[test]
fn small_and_large_requests_land_exactly_with_and_without_a_checksum() {
    for transport in transports() {
        let (sender, receiver) =
            (Rank::new(transport, cache(128)), Rank::new(transport, cache(128)));
        let peer = receiver.connect(&sender);
        assert_eq!(peer.transport(), transport);
        let lists = [
            (vec![5], vec![9]),
            ((3..103).collect(), (20..120).collect()),
            (shuffled(128, 100, 1), shuffled(128, 100, 2)),
        ];
        for ((from, to), checksum) in lists.iter().flat_map(|lists| [(lists, false), (lists, true)])
        {
            receiver.clear();
            let offer = sender.offer(7, from);
            let (began, wall) = (Instant::now(), SystemTime::now());
            let receipt =
                ended(&peer.pull(offer.ticket(), pull(to).checksum(checksum)).unwrap()).unwrap();
            assert!(receipt.queue + receipt.wire + receipt.completion <= began.elapsed());
            let slack = Duration::from_secs(1);
            assert!(
                wall - slack < receipt.send_started
                    && receipt.send_started < SystemTime::now() + slack
            );
            assert_eq!(receipt.bytes, to.len() as u64 * 128 * 1024);
            receiver.assert_holds(7, to);
            assert_eq!(released(&offer), Release::Delivered);
        }
    }
}

#[test]
fn the_accepting_side_can_pull_too_and_each_direction_picks_its_transport() {
    let (a, b) = (
        Rank::new(Transport::SharedMemory, cache(4)),
        Rank::new(Transport::ProcessMemory, cache(4)),
    );
    let b_seen_by_a = a.connect(&b);
    let a_seen_by_b = b.engine.peers().remove(0);
    assert_eq!((a_seen_by_b.id(), b_seen_by_a.id()), (a.engine.id(), b.engine.id()));
    assert_eq!(a_seen_by_b.transport(), Transport::SharedMemory);
    assert_eq!(b_seen_by_a.transport(), Transport::ProcessMemory);
    assert_link_works(&a, &b, &a_seen_by_b);
    assert_link_works(&b, &a, &b_seen_by_a);
}

#[test]
fn a_push_is_a_notice_that_starts_a_pull() {
    for transport in transports() {
        let (sender, receiver) = (Rank::new(transport, cache(4)), Rank::new(transport, cache(4)));
        let mut options = OfferOptions::default();
        options.push_to = Some(sender.connect(&receiver));
        sender.fill(3, &[3, 1]);
        let offer =
            sender.engine.offer_with(Ticket::random(), [Pages::new([3, 1])], &options).unwrap();

        let notice = receiver.engine.next_notice(PATIENCE).unwrap();
        assert_eq!((notice.ticket, &notice.tokens[..]), (offer.ticket(), &[(0, 0..32)][..]));
        fetch(&notice.peer, notice.ticket, &[0, 2]).unwrap();
        receiver.assert_holds(3, &[0, 2]);
        assert!(receiver.engine.next_notice(Duration::ZERO).is_none());
    }
}

#[test]
fn messages_arrive_in_order_and_can_be_answered_until_the_link_closes() {
    for transport in transports() {
        let (asked, asking) = (Rank::new(transport, cache(4)), Rank::new(transport, cache(4)));
        let peer = asking.connect(&asked);
        let messages = Vec::from_iter((0..40u8).map(|n| vec![n; (usize::from(n) % 2) << 20]));
        messages.iter().for_each(|it| peer.send_message(&it[..]).unwrap());
        assert!(matches!(peer.send_message(vec![0; (1 << 20) + 1]), Err(Error::Invalid(_))));
        for sent in &messages {
            let (from, message) = asked.engine.next_message(PATIENCE).unwrap();
            assert!(message == *sent);
            from.send_message([message.len().min(1) as u8]).unwrap();
        }
        for n in 0..40 {
            assert_eq!(asking.engine.next_message(PATIENCE).unwrap().1, [n % 2]);
        }
        assert!(asked.engine.next_message(Duration::ZERO).is_none());
        peer.close();
        assert!(matches!(peer.send_message([]), Err(Error::PeerLost(_))));
    }
}

#[test]
fn layers_travel_when_they_are_ready_and_not_before() {
    for transport in transports() {
        let (sender, receiver) = (Rank::new(transport, cache(4)), Rank::new(transport, cache(4)));
        let offer = sender.offer_half_ready(1, &[0, 1]);
        let transfer =
            receiver.connect(&sender).pull(offer.ticket(), pull(&[3, 2]).checksum(true)).unwrap();
        for layer in 0..3 {
            offer.mark_ready(layer);
            transfer.wait_for_layer(layer).unwrap();
            assert!(transfer.wait_timeout(Duration::from_millis(10)).is_none());
            let last_written = receiver.snapshot().iter().rposition(|&byte| byte != 0).unwrap();
            assert_eq!(last_written + 1, receiver.pool.size() / 4 * (layer as usize + 1));
        }
        offer.mark_ready(3);
        ended(&transfer).unwrap();
        receiver.assert_holds(1, &[3, 2]);
    }
}

#[test]
fn a_prefix_hit_moves_only_the_missing_tokens() {
    for transport in transports() {
        let (sender, receiver) = (Rank::new(transport, cache(8)), Rank::new(transport, cache(8)));
        let peer = receiver.connect(&sender);
        let offer = sender.offer(1, &[6, 5, 4, 3, 2]);
        let missing = [Pages::new([7]).tokens(16..32), Pages::new([0, 1]).tokens(48..70)];
        let receipt = ended(&peer.pull(offer.ticket(), Pull::new(missing)).unwrap()).unwrap();
        assert_eq!(receipt.bytes, (16 + 22) * 8 * 1024);
        let table = [0, 7, 0, 0, 1];
        receiver.assert_holds_only(&[(1, &table, 16..32), (1, &table, 48..70)]);

        let whole_hit = sender.offer(2, &[0]);
        assert_eq!(fetch(&peer, whole_hit.ticket(), &[]).unwrap().bytes, 0);
        assert_eq!(released(&whole_hit), Release::Delivered);
    }
}

#[test]
fn a_claim_can_wait_for_an_offer_that_is_yet_to_be_made() {
    for transport in transports() {
        let (sender, receiver) = (Rank::new(transport, cache(4)), Rank::new(transport, cache(4)));
        let (peer, ticket, mut options) =
            (receiver.connect(&sender), Ticket::random(), ClaimOptions::default());
        options.wait_for_offer = true;
        let transfer = peer.claim_with(ticket, &options).unwrap().pull(pull(&[2])).unwrap();
        assert_eq!(fetch(&peer, Ticket::random(), &[0]), Err(Error::UnknownOffer));
        sender.fill(1, &[0]);
        let _offer = sender.engine.offer(ticket, [Pages::new([0])]).unwrap();
        ended(&transfer).unwrap();
        receiver.assert_holds(1, &[2]);
    }
}

#[test]
fn host_names_and_several_addresses_work() {
    let (sender, receiver) =
        (Rank::new(Transport::Tcp, cache(4)), Rank::new(Transport::Tcp, cache(4)));
    let port = sender.engine.local_addr().port();
    let peer = receiver.engine.connect(&format!("localhost:{port}, 127.0.0.1:{port}")).unwrap();
    assert_link_works(&sender, &receiver, &peer);
}

#[test]
#[ignore = "needs an IPv6 loopback address"]
fn ipv6_works() {
    let mut listening = config(Transport::Tcp);
    listening.listen = "[::1]:0".into();
    let (sender, receiver) =
        (Rank::with(listening, Transport::Tcp, cache(4)), Rank::new(Transport::Tcp, cache(4)));
    assert_link_works(&sender, &receiver, &receiver.connect(&sender));
}

#[test]
fn metrics_count_outcomes_and_split_the_time() {
    let (sender, receiver) =
        (Rank::new(Transport::Tcp, cache(4)), Rank::new(Transport::Tcp, cache(4)));
    let peer = receiver.connect(&sender);
    assert_link_works(&sender, &receiver, &peer);
    fetch(&peer, Ticket::random(), &[0]).unwrap_err();
    let text = receiver.engine.metrics();
    for line in [
        r#"kvferry_requests_total{outcome="ok"} 1"#,
        r#"kvferry_requests_total{outcome="refused"} 1"#,
        r#"kvferry_request_seconds_count{phase="queue"} 1"#,
        r#"kvferry_request_seconds_count{phase="wire"} 1"#,
        r#"kvferry_request_seconds_count{phase="completion"} 1"#,
        "kvferry_received_bytes_total 262144",
        r#"kvferry_open{kind="requests"} 0"#,
    ] {
        assert!(text.lines().any(|found| found == line), "no {line} in\n{text}");
    }
    assert!(sender.engine.metrics().contains(r#"kvferry_offers_total{reason="delivered"} 1"#));
}
