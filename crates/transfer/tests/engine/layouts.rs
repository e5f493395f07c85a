//! Peers whose caches are laid out differently.

use std::ops::Range;

use kvferry_transfer::*;
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::support::*;

/// Every receiver gathers `tokens` from every sender. Returns the bytes that each got.
fn reshard(
    transport: Transport,
    senders: Vec<PagedCache>,
    receivers: Vec<PagedCache>,
    tokens: Range<u32>,
) -> Vec<u64> {
    let table = |rank: &Rank, seed| {
        shuffled(rank.cache.pages, tokens.end.div_ceil(rank.cache.page_tokens) as usize, seed)
    };
    let senders: Vec<_> = senders.into_iter().map(|cache| Rank::new(transport, cache)).collect();
    let offers: Vec<_> =
        senders.iter().zip(0..).map(|(rank, seed)| rank.offer(5, &table(rank, seed))).collect();
    let readers = shared_by(receivers.len() as u32);
    let gather = |cache| {
        assert!(offers.iter().all(|offer| offer.wait_timeout(Default::default()).is_none()));
        let receiver = Rank::new(transport, cache);
        let claim = |(sender, offer): (_, &Offer)| {
            receiver.connect(sender).claim_with(offer.ticket(), &readers).unwrap()
        };
        let ids = table(&receiver, 77);
        let cached = (tokens.start / receiver.cache.page_tokens) as usize;
        let pull =
            Pull::new([Pages::new(ids[cached..].to_vec()).tokens(tokens.clone())]).checksum(true);
        let receipt =
            ended(&Claim::gather(senders.iter().zip(&offers).map(claim), pull).unwrap()).unwrap();
        receiver.assert_holds_only(&[(5, &ids, tokens.clone())]);
        receipt.bytes
    };
    let bytes = receivers.into_iter().map(gather).collect();
    assert!(offers.iter().all(|offer| released(offer) == Release::Delivered));
    bytes
}

/// As vLLM shards: ranks beyond the number of heads hold copies.
fn tensor_parallel(whole: &PagedCache, degree: u32) -> Vec<PagedCache> {
    let shard = |rank| {
        let (mut cache, first) = (whole.clone(), rank * whole.total_heads / degree);
        cache.heads = first..first + (whole.total_heads / degree).max(1);
        cache
    };
    (0..degree).map(shard).collect()
}

#[test]
fn with_more_ranks_than_heads_each_rank_gets_its_own_head_once() {
    let whole = PagedCache::new(2, 2, 64, 4);
    let head = 2 * 2 * 32 * 64;
    for transport in transports() {
        assert_eq!(
            reshard(transport, tensor_parallel(&whole, 4), vec![whole.clone()], 0..32),
            [2 * head]
        );
        assert_eq!(
            reshard(transport, vec![whole.clone()], tensor_parallel(&whole, 4), 0..32),
            [head; 4]
        );
    }
}

#[test]
fn any_mix_of_degree_stages_order_and_page_size_lands_exactly() {
    let mut rng = SmallRng::seed_from_u64(3);
    for round in 0..60 {
        let head_bytes = [2, 24, 256, 1000][rng.random_range(0..4)];
        let mut side = || {
            let mut whole = PagedCache::new(3, 4, head_bytes, 48);
            whole.page_tokens = [1, 3, 8, 16, 32][rng.random_range(0..5)];
            whole.order = if rng.random() { PageOrder::HeadsFirst } else { PageOrder::TokensFirst };
            let stages = if rng.random() { vec![0..1, 1..3] } else { vec![0..3; 1] };
            let degree = 1 << rng.random_range(0..3);
            let stage = |layers| {
                whole.layers = layers;
                tensor_parallel(&whole, degree)
            };
            stages.into_iter().flat_map(stage).collect::<Vec<_>>()
        };
        let (senders, receivers) = (side(), side());
        let end = rng.random_range(1..=48);
        let tokens = rng.random_range(0..end)..end;
        let bytes =
            reshard(transports()[round % transports().len()], senders, receivers, tokens.clone());
        assert_eq!(bytes.iter().sum::<u64>(), (3 * 2 * 4 * head_bytes * tokens.len()) as u64);
    }
}

/// A hybrid model's rank: an MLA latent in pool 0, and in pool 1 a convolution state whose three
/// unequal parts are each sharded by themselves. Returns every cell's place and global name.
fn hybrid(
    rank: u32,
    degree: u32,
    latent_page: usize,
    state_page: usize,
) -> (Layout, Vec<(usize, usize, u32)>) {
    let mut regions = vec![Region::new(0, "latent", 4).pages(3, 64).tokens(16, 4)];
    let mut cells: Vec<_> =
        (0..16).map(|token| (0, latent_page * 64 + token * 4, 1 + token as u32)).collect();
    let mut offset = 0;
    for (part, (name, channels)) in [("q", 4), ("k", 8), ("v", 20)].into_iter().enumerate() {
        let held = rank * channels / degree..(rank + 1) * channels / degree;
        let region =
            Region::new(1, name, 4).at(1, offset).pages(3, 200).heads(held.clone(), channels, 4);
        regions.push(region.group(1));
        for channel in held {
            cells.push((1, state_page * 200 + offset, 100 * (1 + part as u32) + channel));
            offset += 4;
        }
    }
    (Layout::new("hybrid", "f32", regions).unwrap(), cells)
}

#[test]
fn latents_and_unequal_state_parts_reshard_element_for_element() {
    for (transport, (from, to)) in
        transports().into_iter().flat_map(|t| [(t, (4, 1)), (t, (1, 4)), (t, (2, 4))])
    {
        let start = |rank, degree, latent: u32, state: u32| {
            let (layout, cells) = hybrid(rank, degree, latent as usize, state as usize);
            let pools = [0, 1].map(|index| pool(transport, layout.pool_bytes(index)));
            let pages = [Pages::new([latent]), Pages::new([state]).group(1)];
            (Engine::new(config(transport), layout, pools.clone()).unwrap(), pools, cells, pages)
        };
        let send = |rank| {
            let (engine, pools, cells, pages) = start(rank, from, 2, 1);
            cells
                .iter()
                .for_each(|&(pool, at, tag)| pools[pool].write(at, &tag.to_le_bytes()).unwrap());
            (engine.offer(Ticket::random(), pages).unwrap(), engine)
        };
        let senders: Vec<_> = (0..from).map(send).collect();
        for rank in 0..to {
            let (engine, pools, cells, pages) = start(rank, to, 0, 2);
            let claims = senders.iter().map(|(offer, sender)| {
                let peer = engine.connect(&sender.local_addr().to_string()).unwrap();
                peer.claim_with(offer.ticket(), &shared_by(to)).unwrap()
            });
            let receipt = ended(&Claim::gather(claims, Pull::new(pages)).unwrap()).unwrap();
            assert_eq!(receipt.bytes, 4 * cells.len() as u64);
            for (pool, at, tag) in cells {
                let mut found = [0; 4];
                pools[pool].read(at, &mut found).unwrap();
                assert_eq!(u32::from_le_bytes(found), tag);
            }
        }
    }
}

#[test]
fn a_pull_that_would_leave_heads_empty_is_refused() {
    let sender = Rank::new(Transport::Tcp, tensor_parallel(&cache(2), 2).remove(0));
    let (offer, receiver) = (sender.offer(1, &[0]), Rank::new(Transport::Tcp, cache(2)));
    let error = fetch(&receiver.connect(&sender), offer.ticket(), &[0]).unwrap_err();
    assert!(error.to_string().contains("no source holds head 2"), "{error}");
}

#[test]
fn when_one_part_of_a_gather_fails_all_do() {
    let senders =
        tensor_parallel(&cache(2), 2).into_iter().map(|cache| Rank::new(Transport::Tcp, cache));
    let (senders, receiver) = (senders.collect::<Vec<_>>(), Rank::new(Transport::Tcp, cache(2)));
    let offers: Vec<_> = senders.iter().map(|sender| sender.offer_half_ready(1, &[0])).collect();
    let claims = senders
        .iter()
        .zip(&offers)
        .map(|(s, offer)| receiver.connect(s).claim(offer.ticket()).unwrap());
    let transfer = Claim::gather(claims, pull(&[0])).unwrap();
    transfer.wait_for_layer(0).unwrap();
    offers[1].withdraw();
    assert_eq!(ended(&transfer), Err(Error::Withdrawn));
    assert_eq!(released(&offers[0]), Release::Cancelled);
}

#[test]
fn a_mismatch_is_refused_at_connect_naming_the_field() {
    let receiver = Rank::new(Transport::Tcp, cache(2));
    let cases = [
        (cache(2).layout("other", "bf16"), "model"),
        (cache(2).layout("model", "fp16"), "dtype"),
        (
            PagedCache::new(4, 4, 128, 2).layout("model", "bf16"),
            "cell_bytes of region \"k\" of layer 0",
        ),
        (
            PagedCache::new(4, 8, 256, 2).layout("model", "bf16"),
            "total_heads of region \"k\" of layer 0",
        ),
        (Layout::new("model", "bf16", [Region::new(2, "latent", 8)]), "the regions of layer 2"),
    ];
    for (layout, expected) in cases {
        let layout = layout.unwrap();
        let pool = Pool::private(layout.pool_bytes(0)).unwrap();
        let other = Engine::new(Config::default(), layout, [pool]).unwrap();
        let error = receiver.engine.connect(&other.local_addr().to_string()).unwrap_err();
        assert!(matches!(&error, Error::Mismatch { field, .. } if field == expected), "{error}");
    }
}
