//! Offers that grow.

use std::{ops::Range, thread::sleep, time::Duration};

use kvferry_transfer::*;

use crate::support::*;

const FROM: [u32; 6] = [5, 2, 7, 0, 3, 6];
const TO: [u32; 6] = [1, 4, 0, 7, 2, 5];
const SHORT: Duration = Duration::from_millis(400);

fn pages(ids: &[u32], tokens: Range<u32>) -> [Pages; 1] {
    let ids = &ids[tokens.start as usize / 16..tokens.end.div_ceil(16) as usize];
    [Pages::new(ids.to_vec()).tokens(tokens)]
}

fn pair(config: Config, transport: Transport) -> (Rank, Rank, Peer) {
    let [sender, receiver] = [0; 2].map(|_| Rank::with(config.clone(), transport, cache(8)));
    let peer = receiver.connect(&sender);
    sender.fill(1, &FROM);
    (sender, receiver, peer)
}

fn early(readers: u32) -> ClaimOptions {
    let mut options = shared_by(readers);
    options.wait_for_offer = true;
    options
}

fn holds(rank: &Rank, tokens: Range<u32>) -> bool {
    rank.holds_only(&[(1, &TO, tokens)])
}

/// Waits until the claim's stream has this many tokens, ready layers and ready tokens.
fn await_state(queue: &CompletionQueue, wanted: (u32, u32, u32)) {
    let is_wanted = |it: &Completion| matches!(it.outcome, Outcome::Stream(it) if (it.tokens, it.ready_layers, it.ready_tokens) == wanted);
    eventually("the reader hears of it", || queue.wait(SHORT).unwrap().iter().any(is_wanted));
}

#[test]
fn pages_land_as_they_become_ready_from_any_token_on() {
    let plain = transports().into_iter().map(|it| (it, Codec::Raw));
    for (transport, codec) in plain.chain([(coded(), Codec::Lossless)]) {
        let (sender, receiver, peer) = pair(config(transport), transport);
        let (ticket, queue) = (Ticket::random(), CompletionQueue::new().unwrap());
        let claim = peer.claim_with(ticket, &early(1)).unwrap();
        queue.watch_stream(&claim, 0);
        let transfer =
            claim.pull(Pull::new(pages(&TO, 21..90)).codec(codec).checksum(true)).unwrap();
        let stream = sender.engine.open_stream(ticket).unwrap();
        await_state(&queue, (0, 0, 0));
        stream.add(pages(&FROM, 0..40)).unwrap();
        stream.mark_ready(1);
        await_state(&queue, (40, 2, 0));
        stream.mark_ready(3);
        stream.add(pages(&FROM, 40..90)).unwrap();
        await_state(&queue, (90, 0, 40));
        // The page that holds token 40 waits for the rest of its tokens.
        eventually("the ready pages land, and no others", || holds(&receiver, 21..32));
        stream.mark_ready(3);
        eventually("the rest lands", || holds(&receiver, 21..90));
        assert_eq!(transfer.wait_timeout(Duration::from_millis(50)), None);

        stream.finish();
        assert!(ended(&transfer).unwrap().streaming >= Duration::from_millis(50));
        assert_eq!(released(&stream), Release::Delivered);
        let last = Vec::from_iter(queue.wait(PATIENCE).unwrap().into_iter().map(|it| it.outcome));
        assert!(matches!(last[0], Outcome::Stream(it) if it.finished), "{last:?}");
        let end =
            last.get(1).cloned().unwrap_or_else(|| queue.wait(PATIENCE).unwrap().remove(0).outcome);
        assert_eq!(end, Outcome::StreamEnded(Ok(())));
    }
}

#[test]
fn one_call_marks_all_the_streams_of_a_step() {
    let (sender, receiver, peer) = pair(config(Transport::Tcp), Transport::Tcp);
    let streams = [0; 2].map(|_| sender.engine.open_stream(Ticket::random()).unwrap());
    let transfers = [(&streams[0], 0..48), (&streams[1], 48..96)].map(|(stream, tokens)| {
        stream.add(pages(&FROM, tokens.clone())).unwrap();
        peer.pull(stream.ticket(), Pull::new(pages(&TO, tokens))).unwrap()
    });
    sender.engine.mark_ready(&[&streams[0], &streams[1]], 3).unwrap();
    transfers.iter().for_each(|transfer| transfer.wait_for_layer(2).unwrap());
    eventually("both land", || holds(&receiver, 0..96));
    assert!(receiver.engine.mark_ready(&[&streams[0]], 3).is_err());
}

#[test]
fn its_lease_starts_when_it_is_finished() {
    let (sender, _receiver, peer) = pair(with_lease(Transport::Tcp, SHORT), Transport::Tcp);
    let stream = sender.engine.open_stream(Ticket::random()).unwrap();
    stream.add(pages(&FROM, 0..16)).unwrap();
    assert_eq!(stream.wait_timeout(3 * SHORT), None);
    stream.finish();
    assert_eq!(released(&stream), Release::Expired);
    assert_eq!(fetch(&peer, stream.ticket(), &[0]), Err(Error::LeaseExpired));
}

#[test]
fn a_stall_timeout_spares_a_slow_stream_and_a_total_does_not() {
    let (sender, _receiver, peer) = pair(config(Transport::Tcp), Transport::Tcp);
    let stream = sender.engine.open_stream(Ticket::random()).unwrap();
    // Only the last page is wanted, so until then nothing but the stream's advance is progress.
    let start = |limit: fn(Pull, Duration) -> Pull| {
        let claim = peer.claim_with(stream.ticket(), &shared_by(3)).unwrap();
        claim.pull(limit(Pull::new(pages(&TO, 80..96)), 5 * SHORT)).unwrap()
    };
    let (patient, total) = (start(Pull::stall_timeout), start(Pull::timeout));
    for token in (0..96).step_by(8) {
        sleep(SHORT / 2);
        stream.add(pages(&FROM, token..token + 8)).unwrap();
    }
    assert_eq!(ended(&total), Err(Error::DeadlineExceeded));
    assert_eq!(patient.wait_timeout(Duration::ZERO), None);
    assert_eq!(ended(&patient), Err(Error::DeadlineExceeded));
}

#[test]
fn a_pull_starts_over_when_its_stream_is_restarted() {
    for transport in transports() {
        let (sender, receiver, peer) = pair(config(transport), transport);
        let stream = sender.engine.open_stream(Ticket::random()).unwrap();
        let transfer = peer.pull(stream.ticket(), pull(&TO)).unwrap();
        stream.add(pages(&FROM, 0..48)).unwrap();
        stream.mark_ready(3);
        eventually("the first pages land", || holds(&receiver, 0..48));
        stream.restart();
        sender.clear();
        sender.fill(2, &TO);
        stream.add(pages(&TO, 0..96)).unwrap();
        stream.finish();
        ended(&transfer).unwrap();
        receiver.assert_holds(2, &TO);
    }
}

#[test]
fn an_abort_or_a_missing_token_fails_the_pull() {
    for transport in transports() {
        let (sender, _receiver, peer) = pair(config(transport), transport);
        let endings: [(fn(&Stream), _); 3] = [
            (Stream::abort, Error::Withdrawn),
            (Stream::finish, Error::NotOffered),
            (|it| it.add(pages(&FROM, 64..96)).unwrap(), Error::NotOffered),
        ];
        for (end, error) in endings {
            let stream = sender.engine.open_stream(Ticket::random()).unwrap();
            let transfer = peer.pull(stream.ticket(), pull(&TO)).unwrap();
            stream.add(pages(&FROM, 0..48)).unwrap();
            stream.mark_ready(3);
            end(&stream);
            assert_eq!(ended(&transfer), Err(error));
            released(&stream);
        }
    }
}

#[test]
fn pages_that_overlap_or_come_after_the_end_are_refused() {
    let sender = Rank::new(Transport::Tcp, cache(8));
    let stream = sender.engine.open_stream(Ticket::random()).unwrap();
    stream.add(pages(&FROM, 0..32)).unwrap();
    assert!(stream.add(pages(&FROM, 31..48)).unwrap_err().to_string().contains("up to token 32"));
    stream.finish();
    assert!(stream.add(pages(&FROM, 32..48)).unwrap_err().to_string().contains("finished"));
}

#[test]
fn readers_that_decline_in_advance_free_the_stream_at_once() {
    let (sender, receiver, peer) = pair(config(Transport::Tcp), Transport::Tcp);
    let tickets = [0; 3].map(|_| Ticket::random());
    drop(peer.claim_with(tickets[0], &early(1)).unwrap());
    for ticket in [tickets[1], tickets[2], tickets[2]] {
        peer.claim_with(ticket, &early(2)).unwrap().decline();
    }
    assert_link_works(&sender, &receiver, &peer); // So the sender has heard of them.
    let streams = tickets.map(|ticket| sender.engine.open_stream(ticket).unwrap());
    let fates = streams.each_ref().map(|stream| stream.wait_timeout(Duration::ZERO));
    assert_eq!(fates, [None, None, Some(Release::Cancelled)]);
}
