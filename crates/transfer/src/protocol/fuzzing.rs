//! Feeds arbitrary bytes to everything that parses a peer's input.

use std::sync::Arc;

use super::{
    Class, Digest, LaneId, Limits, LinkId, LinkParameters, Machine, Message, OfferKind, PullOrder,
    Queue, ReadBy, Slice, SliceHeader, read_frame,
};
use crate::{
    Layout, PagedCache, Pages, Ticket,
    layout::{Geometry, PageMap, Route},
};

/// Plays `input` as a peer's layout, and as its frames to an engine in mid-transfer.
///
/// # Panics
/// If the engine does, or if it would touch a byte outside a pool.
pub fn feed(input: &[u8]) {
    let ours = Arc::new(PagedCache::new(2, 2, 4, 8).layout("m", "t").expect("a valid layout"));
    let theirs = borsh::from_slice::<Vec<Geometry>>(input).ok();
    let theirs =
        theirs.and_then(|regions| Layout::from_geometry("m".into(), "t".into(), regions).ok());
    let theirs = theirs.map_or_else(|| ours.clone(), Arc::new);
    let Ok((outbound, inbound)) = Route::between(&ours, &theirs) else { return };
    let (outbound, inbound) = (Arc::new(outbound), Arc::new(inbound));

    let mut machine = Machine::new(Limits {
        lease: 1 << 30,
        max_requests: 8,
        layers: 2,
        slice_bytes: 4096,
        pools_on_gpu: false,
    });
    let pages = || PageMap::new(&ours, [Pages::new([7, 0, 3])]).expect("valid pages");
    machine.offer(Ticket(0), OfferKind::Ready(pages()), None, 0).expect("a first offer");
    machine.offer(Ticket(1), OfferKind::Stream, None, 0).expect("a second offer");
    machine.add_pages(Ticket(1), &ours, pages()).expect("first pages");
    machine.mark_ready(Ticket(1), &machine.mark_for(Ticket(1), 1), 0);
    for (link, we_read) in [(LinkId(0), false), (LinkId(1), true)] {
        let (outbound, inbound) = (outbound.clone(), inbound.clone());
        let terms = LinkParameters {
            outbound,
            inbound,
            peer_lease: 1 << 30,
            reads: we_read.then_some(ReadBy::Workers),
            directory: None,
            failover: true,
            shares_codebook: true,
            peer_reads: we_read,
            one_way: Some(1),
        };
        machine.open_link(link, terms, 0);
        machine.open_lane(link, LaneId(0));
        let id = machine.claim(link, Ticket(0), 1, false, 0).expect("a first claim");
        let order = PullOrder {
            pages: pages().shared(),
            selection: Vec::new(),
            checksum: false,
            coding: None,
            deadline: Some(1 << 31),
            stall_timeout: None,
        };
        machine.pull(id, order, 0);
        machine.watch_layers(id);
    }

    let (mut rest, mut now) = (input, 0);
    while let Some((&kind, after)) = rest.split_first() {
        (rest, now) = (after, now + (u64::from(kind >> 2) << 24));
        let link = LinkId(u64::from(kind & 1));
        let mut slices = Vec::new();
        if kind & 2 == 0 {
            let Ok(Some(message)) = read_frame::<Message>(&mut rest) else { return };
            let _ = machine.handle_message(link, message, now);
        } else if let Some((header, after)) = rest.split_first_chunk() {
            rest = after;
            slices.extend(
                machine
                    .accept_slice(link, LaneId(0), &SliceHeader::decode(header), now)
                    .ok()
                    .flatten(),
            );
        }
        slices.extend(machine.next_slice(Queue::Local(Class::Express), now));
        if let Some((_, slice, entry)) = machine.next_slice_on(link, LaneId(0), Class::Express, now)
        {
            machine.leave(entry);
            slices.push(slice);
        }
        for slice in slices {
            check_bounds(&slice, &ours, &theirs);
            machine.finish_slice(&slice, Digest::default(), now);
        }
        machine.handle_timeout(now);
        while machine.poll_output().is_some() {}
    }
}

fn check_bounds(Slice { work, pieces }: &Slice, ours: &Layout, theirs: &Layout) {
    let (mut own, mut remote) = (Vec::new(), Vec::new());
    work.segments(pieces.clone(), &mut own);
    if work.remote_pages.is_some() {
        work.remote_segments(pieces.clone(), &mut remote);
    }
    for (segments, layout) in [(own, ours), (remote, theirs)] {
        assert!(segments.iter().all(|s| s.offset + s.len <= layout.pool_bytes(s.pool as usize)));
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;
    use crate::{
        layout::{PageRun, Span},
        protocol::{Mark, PullRequest, Refusal, RequestId, StreamState, Violation, write_frame},
    };

    fn conversation() -> Vec<Message> {
        let span = Span { group: 0, tokens: 0..48 };
        let request = |one_sided| PullRequest {
            spans: vec![span.clone()],
            selection: vec![0..1; 4],
            one_sided,
            checksum: true,
            coding: None,
        };
        vec![
            Message::Claim { id: RequestId(4), ticket: 0, readers: 2, wait: true },
            Message::Pull { id: RequestId(4), request: request(true) },
            Message::Grant {
                id: RequestId(1),
                pages: vec![PageRun { span: span.clone(), ids: vec![1, 2, 7] }],
            },
            Message::Ready {
                id: RequestId(1),
                mark: Mark { layers: 1, ends: Some([(0, 40)].into()) },
            },
            Message::Claim { id: RequestId(5), ticket: 1, readers: 2, wait: false },
            Message::Pull { id: RequestId(5), request: request(false) },
            Message::Ready { id: RequestId(1), mark: Mark::EVERYTHING },
            Message::Stream { id: RequestId(0), state: StreamState::default() },
            Message::Heartbeat,
            Message::Check { id: RequestId(5), layers: 1 },
            Message::Checked { id: RequestId(1), digest: 0 },
            Message::Ping { received: 7 },
            Message::LaneLost { lane: LaneId(0), slices: 0 },
            Message::Confirm { id: RequestId(1), digest: 0 },
            Message::Done { id: RequestId(5) },
            Message::Restart { id: RequestId(1) },
            Message::Claim { id: RequestId(6), ticket: 2, readers: 2, wait: true },
            Message::Decline { id: RequestId(6) },
            Message::Cancel { id: RequestId(4) },
            Message::Refuse { id: RequestId(0), why: Refusal::Busy },
            Message::Notice { ticket: 9, spans: vec![span] },
            Message::Application(vec![1, 2, 3]),
        ]
    }

    #[test]
    fn frames_round_trip_and_wait_for_their_last_byte() {
        for message in conversation() {
            let mut bytes = Vec::new();
            write_frame(&message, &mut bytes);
            assert!(
                (0..bytes.len()).all(|cut| read_frame::<Message>(&mut &bytes[..cut]) == Ok(None))
            );
            assert_eq!(read_frame(&mut &bytes[..]), Ok(Some(message)));
        }
    }

    #[test]
    fn the_encoding_is_the_documented_one() {
        let mut bytes = Vec::new();
        write_frame(&Message::Check { id: RequestId(0x0102), layers: 3 }, &mut bytes);
        assert_eq!(bytes, [13, 0, 0, 0, 10, 2, 1, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0]);
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_prefix() {
        let prefix = ((4u32 << 20) + 1).to_le_bytes();
        assert_eq!(read_frame::<Message>(&mut &prefix[..]), Err(Violation("a frame over 4 MiB")));
    }

    #[test]
    fn damaged_input_neither_panics_nor_leaves_the_pools() {
        let mut frames = vec![2];
        frames.extend(
            SliceHeader { id: RequestId(0), pieces: 0..1, bytes: 128, waited: 1..2 }.encode(),
        );
        for message in conversation() {
            frames.push(1);
            write_frame(&message, &mut frames);
        }
        let layout = PagedCache::new(2, 2, 4, 8).layout("m", "t").unwrap();
        let mut rng = SmallRng::seed_from_u64(1);
        for valid in [frames, borsh::to_vec(&layout.regions).unwrap()] {
            for _ in 0..10_000 {
                let mut input = valid.clone();
                for _ in 0..rng.random_range(0..4) {
                    let at = rng.random_range(0..input.len());
                    input[at] = [0, 1, 0x7f, 0xff, rng.random()][rng.random_range(0..5)];
                }
                feed(&input);
            }
        }
    }
}
