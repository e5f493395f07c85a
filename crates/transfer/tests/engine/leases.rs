//! When a sender's pages become free.

use std::{sync::atomic::Ordering::SeqCst, thread::sleep, time::Duration};

use kvferry_transfer::*;

use crate::{relay::Relay, support::*};

#[test]
fn pulling_an_expired_offer_is_a_named_error() {
    for transport in transports() {
        let sender =
            Rank::with(with_lease(transport, Duration::from_millis(30)), transport, cache(2));
        let (receiver, offer) = (Rank::new(transport, cache(2)), sender.offer(1, &[0]));
        assert_eq!(released(&offer), Release::Expired);
        sender.fill(2, &[0]);
        assert_eq!(
            fetch(&receiver.connect(&sender), offer.ticket(), &[0]),
            Err(Error::LeaseExpired)
        );
        receiver.assert_holds_only(&[]);
    }
}

#[test]
fn a_lease_that_expires_in_mid_read_fails_the_pull_unless_the_sender_had_sent_a_copy() {
    for transport in transports() {
        let sender = Rank::with(with_lease(transport, Duration::from_secs(1)), transport, cache(2));
        let (receiver, relay) = (Rank::new(transport, cache(2)), Relay::new(sender.address(), 4));
        let peer = receiver.engine.connect(&relay.address).unwrap();
        assert_eq!(peer.transport(), transport);
        let offer = sender.offer_half_ready(1, &[0]);
        let transfer = peer.pull(offer.ticket(), pull(&[1])).unwrap();
        transfer.wait_for_layer(0).unwrap();

        // The sender stops hearing the reader, and what it says next is delayed past the expiry.
        relay.taps[0].hold.store(true, SeqCst);
        relay.hold_lanes(true);
        offer.mark_ready(3);
        assert_eq!(released(&offer), Release::Expired);
        sender.fill(2, &[0]);
        relay.hold_lanes(false);
        assert_eq!(transfer.wait_for_layer_timeout(3, Duration::from_millis(100)), None);
        relay.taps[0].hold.store(false, SeqCst);
        if transport == Transport::Tcp {
            ended(&transfer).unwrap();
            receiver.assert_holds_only(&[(1, &[1], 0..16)]);
        } else {
            assert_eq!(transfer.wait_for_layer(3), Err(Error::LeaseExpired));
            assert_eq!(ended(&transfer), Err(Error::LeaseExpired));
        }
    }
}

#[test]
fn under_the_shortest_lease_no_pull_or_layer_succeeds_on_reused_pages() {
    for transport in transports() {
        let sender =
            Rank::with(with_lease(transport, Duration::from_millis(10)), transport, cache(2));
        let (receiver, relay) = (Rank::new(transport, cache(2)), Relay::new(sender.address(), 4));
        let peer = receiver.engine.connect(&relay.address).unwrap();
        for round in 0..40 {
            let offer = sender.offer(1, &[0]);
            let transfer = peer.pull(offer.ticket(), pull(&[1])).unwrap();
            // Everything stalls at some point of the request, for about a lease.
            sleep(Duration::from_micros(10 * round));
            relay.taps.iter().for_each(|tap| tap.hold.store(true, SeqCst));
            released(&offer);
            sender.fill(2, &[0]);
            relay.taps.iter().for_each(|tap| tap.hold.store(false, SeqCst));
            if transfer.wait_for_layer(3).is_ok() {
                receiver.assert_holds(1, &[1]);
            }
            assert!(matches!(ended(&transfer), Ok(_) | Err(Error::LeaseExpired)));
        }
    }
}

#[test]
fn within_a_host_a_ready_offer_is_pulled_without_a_word_from_its_sender() {
    for transport in [Transport::SharedMemory, Transport::ProcessMemory] {
        let [sender, receiver, other] = [0; 3].map(|_| Rank::new(transport, cache(4)));
        let relay = Relay::new(sender.address(), 1);
        let (peer, offer) =
            (receiver.engine.connect(&relay.address).unwrap(), sender.offer(1, &[2]));
        let mut options = OfferOptions::default();
        options.push_to = Some(sender.connect(&other));
        let pushed =
            sender.engine.offer_with(Ticket::random(), [Pages::new([2])], &options).unwrap();

        relay.taps[0].hold.store(true, SeqCst);
        fetch(&peer, offer.ticket(), &[3]).unwrap();
        // Neither a second pull nor another peer's push gets this far.
        let refused = [&offer, &pushed].map(|it| peer.pull(it.ticket(), pull(&[0])).unwrap());
        relay.taps[0].hold.store(false, SeqCst);
        refused.iter().for_each(|it| assert_eq!(ended(it), Err(Error::UnknownOffer)));
        assert_eq!(released(&offer), Release::Delivered);
        receiver.assert_holds(1, &[3]);
    }
}

#[test]
fn a_live_consumer_that_waits_five_leases_gets_its_pages() {
    let lease = Duration::from_secs(1);
    let sender = Rank::with(with_lease(Transport::Tcp, lease), Transport::Tcp, cache(2));
    let receiver = Rank::new(Transport::Tcp, cache(2));
    let peer = receiver.connect(&sender);
    let (claimed, unclaimed) = (sender.offer(1, &[0]), sender.offer(2, &[1]));
    let claim = peer.claim(claimed.ticket()).unwrap();
    sleep(5 * lease);
    assert_eq!(unclaimed.wait_timeout(Duration::ZERO), Some(Release::Expired));
    ended(&claim.pull(pull(&[1])).unwrap()).unwrap();
    receiver.assert_holds(1, &[1]);
}

#[test]
fn each_way_of_giving_up_releases_the_pages_and_says_why() {
    for transport in transports() {
        let (sender, receiver) = (Rank::new(transport, cache(4)), Rank::new(transport, cache(4)));
        let peer = receiver.connect(&sender);
        let under_way = || {
            let offer = sender.offer_half_ready(1, &[0]);
            let transfer = peer.pull(offer.ticket(), pull(&[0])).unwrap();
            transfer.wait_for_layer(0).unwrap();
            (offer, transfer)
        };

        let offer = sender.offer(1, &[0]);
        drop(peer.claim(offer.ticket()).unwrap());
        assert_eq!(released(&offer), Release::Cancelled);

        let (offer, transfer) = under_way();
        transfer.cancel();
        assert_eq!(
            (ended(&transfer), released(&offer)),
            (Err(Error::Cancelled), Release::Cancelled)
        );

        let (offer, transfer) = under_way();
        offer.withdraw();
        assert_eq!(
            (transfer.wait_for_layer(1), released(&offer)),
            (Err(Error::Withdrawn), Release::Withdrawn)
        );

        let offer = sender.offer_half_ready(1, &[0]);
        let transfer =
            peer.pull(offer.ticket(), pull(&[0]).timeout(Duration::from_millis(20))).unwrap();
        assert_eq!(
            (ended(&transfer), released(&offer)),
            (Err(Error::DeadlineExceeded), Release::Cancelled)
        );
        assert_link_works(&sender, &receiver, &peer);

        let (offer, transfer) = under_way();
        drop(receiver);
        assert_eq!((ended(&transfer), released(&offer)), (Err(Error::ShutDown), Release::PeerLost));
        assert!(sender.engine.metrics().contains(r#"kvferry_open{kind="offers"} 0"#));
    }
}

#[test]
fn an_old_handle_cannot_withdraw_a_new_offer_with_its_ticket() {
    let sender = Rank::new(Transport::Tcp, cache(2));
    let old = sender.offer(1, &[0]);
    assert!(matches!(sender.engine.offer(old.ticket(), [Pages::new([1])]), Err(Error::Invalid(_))));
    old.withdraw();
    let new = sender.engine.offer(old.ticket(), [Pages::new([1])]).unwrap();
    drop(old);
    assert_eq!(new.wait_timeout(Duration::from_millis(10)), None);
}
