//! The transport that exists only for tests: it conforms, and the engine survives its misbehaviour.

use kvferry_transfer::*;

use crate::support::*;

#[test]
fn it_passes_the_whole_suite() {
    if std::env::var_os(TRANSPORTS_VARIABLE).is_none() {
        rerun("testing", &[]);
    }
    let [sender, receiver] = [0; 2].map(|_| Rank::new(Transport::Testing, cache(1)));
    assert_eq!(receiver.connect(&sender).transport(), Transport::Testing);
}

#[test]
fn a_panic_fails_its_requests_by_name_and_the_engine_serves_on() {
    let [sender, receiver] = [0; 2].map(|_| Rank::new(Transport::Testing, cache(4)));
    let (peer, offer) = (receiver.connect(&sender), sender.offer(1, &[0]));
    let waiting = sender.offer_half_ready(2, &[1]);
    let bystander = peer.pull(waiting.ticket(), pull(&[1]).timeout(100 * PATIENCE)).unwrap();
    bystander.wait_for_layer(0).unwrap();
    sender.pool.write(0, b"panic here").unwrap();

    let error =
        ended(&peer.pull(offer.ticket(), pull(&[0]).timeout(100 * PATIENCE)).unwrap()).unwrap_err();
    assert!(matches!(&error, Error::Panicked(what) if what.contains("kvferry-testing")), "{error}");
    assert!(ended(&bystander).unwrap_err().to_string().contains("the page asks for a panic"));
    assert_ne!(released(&offer), Release::Delivered);
    assert_link_works(&sender, &receiver, &receiver.connect(&sender));
}

/// The test transport fails where UCX on verbs would abort.
#[test]
fn two_engines_that_dial_each_other_at_once_attach_in_turn() {
    let unusual = transports().into_iter().filter(|&it| it == Transport::Ucx);
    for transport in unusual.chain([Transport::Testing]) {
        let [a, b] = [0; 2].map(|_| Rank::new(transport, cache(1)));
        std::thread::scope(|scope| {
            for (from, to) in [(&a, &b), (&b, &a)] {
                scope.spawn(move || (0..8).for_each(|_| _ = from.connect(to)));
            }
        });
        let links = [a.engine.peers(), b.engine.peers()].concat();
        assert_eq!(Vec::from_iter(links.iter().map(Peer::transport)), [transport; 32]);
    }
}
