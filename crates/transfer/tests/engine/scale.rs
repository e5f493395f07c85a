//! Many peers and many requests.

use std::{collections::BTreeSet, thread};

use kvferry_transfer::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;

fn allow_many_descriptors() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

#[test]
fn thirty_two_peers_with_thirty_two_requests_each_all_at_once() {
    allow_many_descriptors();
    for transport in transports() {
        let mut config = config(transport);
        if transport == Transport::Ucx {
            // On emulated verbs, so many connections at once take half a minute.
            config.connect_timeout = 3 * PATIENCE;
        }
        let rank = || Rank::with(config.clone(), transport, PagedCache::new(2, 2, 64, 64));
        let (ranks, sender) = (Vec::from_iter((0..32).map(|_| rank())), rank());
        let offers: Vec<_> = (0..32).map(|n| sender.offer(n.into(), &[2 * n, 2 * n + 1])).collect();
        thread::scope(|scope| {
            for (rank, seed) in ranks.iter().zip(0..) {
                let (sender, offers) = (&sender, &offers);
                scope.spawn(move || {
                    let (peer, ids) = (rank.connect(sender), shuffled(64, 64, seed));
                    let start = |(offer, to): (&Offer, _)| {
                        peer.claim_with(offer.ticket(), &shared_by(32))?.pull(pull(to))
                    };
                    let transfers: Result<Vec<_>> =
                        offers.iter().zip(ids.chunks(2)).map(start).collect();
                    transfers.unwrap().iter().for_each(|transfer| _ = ended(transfer).unwrap());
                    rank.assert_holds_only(&Vec::from_iter(
                        ids.chunks(2).zip(0..).map(|(to, n)| (n, to, 0..32)),
                    ));
                });
            }
        });
        assert!(offers.iter().all(|offer| released(offer) == Release::Delivered));
    }
}

#[test]
fn thirty_two_senders_by_thirty_two_receivers() {
    allow_many_descriptors();
    let mut lean = config(Transport::Tcp);
    (lean.threads, lean.connections, lean.lease) = (1, 1, 10 * PATIENCE);
    lean.secret = Some(vec![7; 16]);
    let side = || {
        Vec::from_iter(
            (0..32)
                .map(|_| Rank::with(lean.clone(), Transport::Tcp, PagedCache::new(2, 2, 64, 32))),
        )
    };
    let (senders, receivers) = (side(), side());
    let offers: Vec<_> =
        senders.iter().zip(0..).map(|(sender, seed)| sender.offer(seed, &[7])).collect();
    let peers: Vec<Vec<_>> =
        receivers.iter().map(|r| senders.iter().map(|s| r.connect(s)).collect()).collect();
    let start = |(peer, page): (&Peer, u32)| {
        peer.claim_with(offers[page as usize].ticket(), &shared_by(32))?.pull(pull(&[page]))
    };
    let transfers: Result<Vec<_>> =
        peers.iter().flat_map(|row| row.iter().zip(0..).map(start)).collect();
    transfers.unwrap().iter().for_each(|transfer| _ = ended(transfer).unwrap());
    let pages = Vec::from_iter(0..32);
    let expected = Vec::from_iter(pages.chunks(1).zip(0..).map(|(page, seed)| (seed, page, 0..16)));
    receivers.iter().for_each(|receiver| receiver.assert_holds_only(&expected));
    assert!(offers.iter().all(|offer| released(offer) == Release::Delivered));
}

#[test]
fn sixty_four_engines_start_at_once_each_on_its_own_port() {
    allow_many_descriptors();
    let starts: Vec<_> =
        (0..64).map(|_| thread::spawn(|| Rank::new(Transport::Tcp, cache(1)))).collect();
    let ranks: Vec<_> = starts.into_iter().map(|start| start.join().unwrap()).collect();
    assert_eq!(BTreeSet::from_iter(ranks.iter().map(Rank::address)).len(), 64);
    assert!(ranks[1..].iter().all(|rank| ranks[0].connect(rank).id() == rank.engine.id()));
}

#[test]
fn past_the_request_limit_both_sides_push_back_and_then_recover() {
    let mut limited = config(Transport::Tcp);
    limited.max_requests = 2;
    let (small, large) =
        (Rank::with(limited, Transport::Tcp, cache(4)), Rank::new(Transport::Tcp, cache(4)));
    let offers = [small.offer(1, &[0]), small.offer(2, &[1])];
    assert_eq!(small.engine.offer(Ticket::random(), [Pages::new([2])]).unwrap_err(), Error::Busy);

    let peer = large.connect(&small);
    let claims = offers.each_ref().map(|offer| peer.claim(offer.ticket()).unwrap());
    assert_eq!(fetch(&peer, offers[0].ticket(), &[0]), Err(Error::Busy));

    let (back, theirs) = (small.engine.peers().remove(0), large.offer(3, &[0]));
    let _held = [0; 2].map(|_| back.claim(theirs.ticket()).unwrap());
    assert_eq!(back.claim(theirs.ticket()).unwrap_err(), Error::Busy);

    drop((claims, offers));
    assert_link_works(&small, &large, &peer);
}

/// Their page lists are 32 MiB together.
#[test]
fn a_burst_of_long_page_lists_spares_the_link() {
    const TOKENS: u32 = 1 << 17;
    let mut tiny = PagedCache::new(1, 1, 8, TOKENS);
    tiny.page_tokens = 1;
    let [sender, receiver] = [0; 2].map(|_| Rank::new(Transport::SharedMemory, tiny.clone()));
    let offer = || sender.engine.offer(Ticket::random(), [Pages::new(0..TOKENS)]).unwrap();
    let (peer, offers) = (receiver.connect(&sender), Vec::from_iter((0..64).map(|_| offer())));
    let ends = [Pages::new([0]), Pages::new([1]).tokens(TOKENS - 1..TOKENS)];
    let start = |offer: &Offer| peer.pull(offer.ticket(), Pull::new(ends.clone())).unwrap();
    Vec::from_iter(offers.iter().map(start)).iter().for_each(|it| _ = ended(it).unwrap());
}
