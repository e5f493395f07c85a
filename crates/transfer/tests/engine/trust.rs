//! Who may connect, and what a peer may read.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    sync::atomic::Ordering::SeqCst,
    time::Duration,
};

use kvferry_transfer::*;

use crate::{relay::Relay, support::*};

const SECRET: Option<&str> = Some("0123456789abcdef");
const OTHER_SECRET: Option<&str> = Some("0123456789abcdeF");

fn with_secret(secret: Option<&str>) -> Rank {
    let mut config = config(Transport::Tcp);
    config.secret = secret.map(Vec::from);
    Rank::with(config, Transport::Tcp, cache(4))
}

#[test]
fn a_peer_reads_only_what_was_offered_to_it() {
    let [sender, receiver, other] = [0; 3].map(|_| Rank::new(Transport::Tcp, cache(4)));
    let peer = receiver.connect(&sender);
    let offer = sender.offer(1, &[0]);
    assert_eq!(fetch(&peer, Ticket::random(), &[0]), Err(Error::UnknownOffer));
    assert_eq!(fetch(&peer, offer.ticket(), &[0, 1]), Err(Error::NotOffered));

    let mut options = OfferOptions::default();
    options.push_to = Some(sender.connect(&other));
    let pushed = sender.engine.offer_with(Ticket::random(), [Pages::new([0])], &options).unwrap();
    assert_eq!(fetch(&peer, pushed.ticket(), &[0]), Err(Error::UnknownOffer));
    receiver.assert_holds_only(&[]);
    fetch(&other.engine.peers()[0], pushed.ticket(), &[0]).unwrap();
}

#[test]
fn a_sender_that_keeps_its_memory_closed_is_read_over_tcp() {
    let sender = Rank::with(config(Transport::Tcp), Transport::SharedMemory, cache(4));
    let receiver = Rank::new(Transport::SharedMemory, cache(4));
    assert_eq!(receiver.connect(&sender).transport(), Transport::Tcp);
}

/// Withdraws an offer in the middle of a pull, and fills its pages with what no request holds.
fn withdraw_and_reuse(sender: &Rank, offer: &Offer) {
    offer.withdraw();
    released(offer);
    sender.pool.write(0, &vec![NEXT_REQUEST[0]; sender.pool.size()]).unwrap();
}

const NEXT_REQUEST: [u8; 64] = [0xEE; 64];

fn holds_next_request(bytes: &[u8]) -> bool {
    bytes.chunks(NEXT_REQUEST.len()).any(|chunk| chunk == NEXT_REQUEST)
}

#[test]
fn what_released_pages_hold_next_is_not_sent_to_a_peer_that_stalled() {
    let [sender, receiver] = [0; 2].map(|_| Rank::new(Transport::Tcp, cache(256)));
    let relay = Relay::new(sender.address(), 4);
    let (peer, ids) = (receiver.engine.connect(&relay.address).unwrap(), Vec::from_iter(0..256));
    let offer = sender.offer(1, &ids);
    let passed = || relay.taps[2..].iter().map(|tap| tap.bytes.load(SeqCst)).sum::<usize>();
    let before = passed();
    relay.hold_lanes(true);
    let transfer = peer.pull(offer.ticket(), pull(&ids)).unwrap();
    eventually("payload is on its way", || passed() > before);
    withdraw_and_reuse(&sender, &offer);
    relay.hold_lanes(false);
    assert_eq!(ended(&transfer), Err(Error::Withdrawn));

    // A later pull on the same lanes shows that all of the first has passed.
    fetch(&peer, sender.offer(2, &ids).ticket(), &ids).unwrap();
    assert!(!relay.taps.iter().any(|tap| holds_next_request(&tap.seen.lock().unwrap())));
}

#[test]
fn a_pull_that_races_with_a_withdrawal_lands_nothing_from_after_it() {
    let [sender, receiver] = [0; 2].map(|_| Rank::new(Transport::Tcp, cache(64)));
    let (peer, ids) = (receiver.connect(&sender), Vec::from_iter(0..64));
    for round in 0..100 {
        let offer = sender.offer(1, &ids);
        let transfer = peer.pull(offer.ticket(), pull(&ids)).unwrap();
        std::thread::sleep(Duration::from_micros(15 * round));
        withdraw_and_reuse(&sender, &offer);
        let _ = ended(&transfer);
        assert!(!holds_next_request(&receiver.snapshot()), "in round {round}");
    }
}

#[test]
fn both_peers_must_hold_the_same_secret() {
    for (ours, theirs) in [(SECRET, OTHER_SECRET), (None, OTHER_SECRET), (SECRET, None)] {
        let sender = with_secret(theirs);
        assert_eq!(
            with_secret(ours).engine.connect(&sender.address()).unwrap_err(),
            Error::Unauthorized
        );
        assert!(sender.engine.peers().is_empty());
    }
    let (sender, receiver) = (with_secret(SECRET), with_secret(SECRET));
    assert_link_works(&sender, &receiver, &receiver.connect(&sender));
}

#[test]
fn whoever_relays_the_proof_of_the_secret_can_read_nothing() {
    let (sender, receiver) = (with_secret(SECRET), with_secret(SECRET));
    assert!(!receiver.connect(&sender).is_encrypted());
    let relay = Relay::new(sender.address(), 4);
    let peer = receiver.engine.connect(&relay.address).unwrap();
    assert!(peer.is_encrypted());
    let offer = sender.offer(1, &[0, 1, 2, 3]);
    fetch(&peer, offer.ticket(), &[3, 2, 1, 0]).unwrap();
    receiver.assert_holds(1, &[3, 2, 1, 0]);
    for private in [&sender.snapshot()[..16], &sender.engine.id().to_le_bytes(), b"model"] {
        let shows = |seen: &[u8]| seen.windows(private.len()).any(|it| it == private);
        assert!(!relay.taps.iter().any(|tap| shows(&tap.seen.lock().unwrap())));
    }
}

#[test]
fn whoever_relays_the_proof_of_the_secret_can_change_nothing() {
    let (sender, receiver) = (with_secret(SECRET), with_secret(SECRET));
    let relay = Relay::new(sender.address(), 4);
    let peer = receiver.engine.connect(&relay.address).unwrap();
    relay.taps[1].damage.store(true, SeqCst);
    let error = fetch(&peer, sender.offer(1, &[0]).ticket(), &[0]).unwrap_err();
    assert!(error.to_string().contains("changed on the way"), "{error}");
}

#[test]
fn listening_beyond_loopback_needs_a_secret_or_an_opt_out() {
    assert!(Rank::new(Transport::Tcp, cache(1)).engine.local_addr().ip().is_loopback());
    let mut config = Config::default();
    config.listen = "0.0.0.0:0".into();
    let layout = cache(1).layout("model", "bf16").unwrap();
    let pool = Pool::private(layout.pool_bytes(0)).unwrap();
    let error = Engine::new(config, layout, [pool]).unwrap_err();
    assert!(error.to_string().contains("set a shared secret"), "{error}");
}

#[test]
fn junk_and_silence_on_the_port_disturb_no_one() {
    let (sender, receiver) = (with_secret(None), with_secret(None));
    let _silent = TcpStream::connect(sender.address()).unwrap();
    let mut junk = TcpStream::connect(sender.address()).unwrap();
    junk.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let _ = junk.read_to_end(&mut Vec::new());
    assert_link_works(&sender, &receiver, &receiver.connect(&sender));
    assert_eq!(sender.engine.peers().len(), 1);
}

#[test]
fn another_protocol_version_is_refused_by_name() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let future = std::thread::spawn(move || {
        let mut socket = listener.accept().unwrap().0;
        socket.write_all(b"kvferry\0\x63\0\0\0").unwrap();
        socket
    });
    let error = with_secret(None).engine.connect(&address).unwrap_err();
    assert_eq!(
        error.to_string(),
        format!("the peers differ in protocol version: {PROTOCOL_VERSION} here, 99 there")
    );
    future.join().unwrap();
}

#[cfg(feature = "tls")]
mod tls {
    use super::*;

    /// A self-signed certificate for 127.0.0.1, and its key.
    fn identity() -> (String, String) {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        (made.cert.pem(), made.signing_key.serialize_pem())
    }

    fn rank((certificate, key): &(String, String), authority: &str) -> Rank {
        let mut config = config(Transport::Tcp);
        config.tls = Some(
            Tls::from_pem(certificate.as_bytes(), key.as_bytes(), authority.as_bytes()).unwrap(),
        );
        Rank::with(config, Transport::Tcp, cache(64))
    }

    #[test]
    fn payload_arrives_whole_and_is_unreadable_on_the_way() {
        let ours = identity();
        let as_windows_saves_it = format!("\u{feff}{}", ours.0.replace('\n', "\r\n"));
        let (sender, receiver) = (rank(&ours, &ours.0), rank(&ours, &as_windows_saves_it));
        let relay = Relay::new(sender.address(), 4);
        let peer = receiver.engine.connect(&relay.address).unwrap();
        let (offer, to) = (sender.offer(1, &Vec::from_iter(0..60)), shuffled(64, 60, 2));
        fetch(&peer, offer.ticket(), &to).unwrap();
        receiver.assert_holds(1, &to);
        let plain = &sender.snapshot()[..16];
        assert!(
            relay.taps.iter().all(|tap| !tap
                .seen
                .lock()
                .unwrap()
                .windows(16)
                .any(|seen| seen == plain))
        );
        assert_link_works(&sender, &receiver, &peer);
    }

    #[test]
    fn a_secret_is_asked_for_beside_the_certificate() {
        let (certificate, key) = identity();
        let rank = |secret: Option<&str>| {
            let (mut config, pem) = (config(Transport::Tcp), certificate.as_bytes());
            config.tls = Some(Tls::from_pem(pem, key.as_bytes(), pem).unwrap());
            config.secret = secret.map(Vec::from);
            Rank::with(config, Transport::Tcp, cache(4))
        };
        let (sender, receiver) = (rank(SECRET), rank(SECRET));
        assert_link_works(&sender, &receiver, &receiver.connect(&sender));
        let error = rank(OTHER_SECRET).engine.connect(&sender.address()).unwrap_err();
        assert_eq!(error, Error::Unauthorized);
    }

    #[test]
    fn an_unknown_certificate_or_none_is_refused_on_either_side() {
        let (known, unknown) = (identity(), identity());
        let (trusted, stranger, plain) =
            (rank(&known, &known.0), rank(&unknown, &known.0), with_secret(None));
        for (from, to) in
            [(&trusted, &stranger), (&stranger, &trusted), (&plain, &trusted), (&trusted, &plain)]
        {
            let error = from.engine.connect(&to.address()).unwrap_err();
            assert!(error.to_string().contains("TLS"), "{error}");
        }
        assert!(trusted.engine.peers().is_empty());
    }
}
