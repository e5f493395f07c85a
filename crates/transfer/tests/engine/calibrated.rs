//! Pulls through the calibrated codec, with a codebook that was fitted to nothing.

use std::sync::atomic::Ordering::SeqCst;

use kvferry_codecs::calibrated::samples;
use kvferry_transfer::*;

use crate::{
    codecs::{tame, values},
    failover::Nic,
    relay::Relay,
    support::*,
};

const STEP: f32 = 0.125;
/// Rounding to a step, turned by RoPE, and then rounding to bf16.
const MOST_ERROR: f32 = 0.83 * STEP + 0.008;

fn paged(pages: u32) -> PagedCache {
    PagedCache::new(4, 4, 64, pages)
}

fn with_codebook(step: f32) -> Config {
    let mut config = config(Transport::Tcp);
    config.codebook = Some(samples::codebook([4, 4, 2, 32], step));
    config
}

fn rank(cache: PagedCache) -> Rank {
    Rank::with(with_codebook(STEP), Transport::Tcp, cache)
}

/// For the tests that need no relay.
fn rank_on_any_transport(cache: PagedCache) -> Rank {
    let mut config = with_codebook(STEP);
    config.ucx = crate::support::config(coded()).ucx;
    Rank::with(config, coded(), cache)
}

/// Pulls `pages` raw and then coded. The two must be close, and the same where nothing was pulled.
fn assert_lands_close(receiver: &Rank, mut pull: impl FnMut(Codec) -> Receipt) {
    let [(exact, _), (landed, receipt)] = [Codec::Raw, Codec::Calibrated].map(|codec| {
        receiver.clear();
        let receipt = pull(codec);
        (receiver.snapshot(), receipt)
    });
    let error = |(a, b): (f32, f32)| if a == 0.0 && b != 0.0 { f32::MAX } else { (a - b).abs() };
    let worst = values(&exact).zip(values(&landed)).map(error).max_by(f32::total_cmp).unwrap();
    assert!(worst > 0.0 && worst < MOST_ERROR, "{worst}");
    assert!(receipt.wire_bytes * 2 < receipt.bytes, "{receipt:?}");
}

#[test]
fn it_reshards_and_skips_a_prefix_over_several_lanes() {
    let mut shard = paged(120);
    (shard.heads, shard.page_tokens, shard.order) = (2..4, 48, PageOrder::TokensFirst);
    // The second pipeline stage has no layer to predict its first from.
    let mut stage = paged(300);
    stage.layers = 2..4;
    let (sender, from) = (rank_on_any_transport(paged(300)), shuffled(300, 290, 1));
    sender.fill(1, &from);
    tame(&sender);
    for (cache, pages) in [(paged(300), 287), (shard, 96), (stage, 287)] {
        let (receiver, to) =
            (rank_on_any_transport(cache.clone()), shuffled(cache.pages, pages, 2));
        let peer = receiver.connect(&sender);
        assert_lands_close(&receiver, |codec| {
            let offer = sender.engine.offer(Ticket::random(), [Pages::new(from.clone())]).unwrap();
            let missing = Pull::new([Pages::new(to.clone()).tokens(21..4601)]).checksum(true);
            ended(&peer.pull(offer.ticket(), missing.codec(codec)).unwrap()).unwrap()
        });
    }
}

#[test]
fn a_layer_leaves_as_soon_as_it_is_final_and_a_withdrawal_spares_the_link() {
    let [sender, receiver] = [0; 2].map(|_| rank_on_any_transport(paged(300)));
    let (all, peer) = (Vec::from_iter(0..300), receiver.connect(&sender));
    let offer = sender.offer_half_ready(1, &all);
    let transfer = peer.pull(offer.ticket(), pull(&all).codec(Codec::Calibrated)).unwrap();
    transfer.wait_for_layer_timeout(0, PATIENCE).unwrap().unwrap();
    offer.mark_ready(2);
    offer.withdraw();
    assert_eq!(ended(&transfer), Err(Error::Withdrawn));
    assert_link_works(&sender, &receiver, &peer);
}

#[test]
fn blocks_that_overtake_their_layer_before_wait_for_it() {
    let [sender, receiver] = [0; 2].map(|_| rank(paged(300)));
    let (all, relay) = (Vec::from_iter(0..300), Relay::new(sender.address(), 4));
    let peer = receiver.engine.connect(&relay.address).unwrap();
    sender.fill(1, &all);
    tame(&sender);
    assert_lands_close(&receiver, |codec| {
        let offer = sender.engine.offer(Ticket::random(), [Pages::new(all.clone())]).unwrap();
        relay.taps[2].hold.store(true, SeqCst);
        let transfer = peer.pull(offer.ticket(), pull(&all).codec(codec)).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(300));
        relay.hold_lanes(false);
        ended(&transfer).unwrap()
    });
}

#[test]
fn blocks_that_are_lost_with_an_address_are_sent_again() {
    let [sender, receiver] = [0; 2].map(|_| rank(paged(300)));
    let (all, nics) = (Vec::from_iter(0..300), [0; 2].map(|_| Nic::new(sender.address())));
    let peer =
        receiver.engine.connect(&format!("{},{}", nics[0].address, nics[1].address)).unwrap();
    sender.fill(1, &all);
    tame(&sender);
    eventually("the address fails under a coded pull", || {
        assert_lands_close(&receiver, |codec| {
            let limit = (codec == Codec::Calibrated).then(|| nics[1].bytes.load(SeqCst) + 100_000);
            *nics[1].fails_at.lock().unwrap() = limit;
            let offer = sender.engine.offer(Ticket::random(), [Pages::new(all.clone())]).unwrap();
            ended(&peer.pull(offer.ticket(), pull(&all).codec(codec).checksum(true)).unwrap())
                .unwrap()
        });
        nics[1].down.load(SeqCst)
    });
}

#[test]
fn recurrent_state_beside_a_window_passes_exactly() {
    let attention = |layer: u32, group| {
        let region = Region::new(layer, "kv", 128).holds(Content::KeysAndValues).group(group);
        region.at(0, layer as usize * 8 * 8192).pages(8, 8192).tokens(16, 512).heads(0..4, 4, 128)
    };
    let state = Region::new(1, "state", 1000).holds(Content::Exact).at(0, 8 * 8192).group(2);
    let layout =
        Layout::new("m", "bf16", [attention(0, 0), state, attention(2, 1), attention(3, 0)])
            .unwrap();
    let [sender, receiver] = [0; 2].map(|_| {
        let pool = pool(Transport::Tcp, layout.pool_bytes(0));
        let engine = Engine::new(with_codebook(STEP), layout.clone(), [pool.clone()]).unwrap();
        Rank { engine, pool, cache: paged(8) }
    });
    sender.fill(1, &Vec::from_iter(0..8));
    let (sent, peer) = (tame(&sender), receiver.connect(&sender));
    let window = Pages::new([5, 1]).group(1).tokens(100..128);
    let pages = [Pages::new(0..8), window, Pages::new([0]).group(2)];
    assert_lands_close(&receiver, |codec| {
        let offer = sender.engine.offer(Ticket::random(), pages.clone()).unwrap();
        let pull = Pull::new(pages.clone()).codec(codec).prompt_tokens(1000);
        ended(&peer.pull(offer.ticket(), pull).unwrap()).unwrap()
    });
    assert_eq!(receiver.snapshot()[8 * 8192..][..1000], sent[8 * 8192..][..1000]);

    // A block of the last layer is predicted from that of a group which comes later.
    let pages = [Pages::new(0..8), Pages::new(0..8).group(1), Pages::new([0]).group(2)];
    assert_lands_close(&receiver, |codec| {
        let stream = sender.engine.open_stream(Ticket::random()).unwrap();
        let transfer = peer.pull(stream.ticket(), Pull::new(pages.clone()).codec(codec)).unwrap();
        for group in pages.clone() {
            stream.add([group]).unwrap();
            stream.mark_ready(3);
            assert_eq!(transfer.wait_timeout(std::time::Duration::from_millis(100)), None);
        }
        stream.finish();
        ended(&transfer).unwrap()
    });
}

#[test]
fn a_codebook_that_is_missing_differs_or_does_not_fit_is_refused_by_name() {
    let (receiver, without) = (rank(paged(1)), Rank::new(Transport::Tcp, paged(1)));
    let coded = pull(&[0]).codec(Codec::Calibrated);
    let error = receiver.connect(&without).pull(Ticket::random(), coded).unwrap_err();
    assert!(error.to_string().contains("the same codebook in both"), "{error}");

    let other = Rank::with(with_codebook(2.0 * STEP), Transport::Tcp, paged(1));
    let error = receiver.engine.connect(&other.address()).unwrap_err();
    assert!(matches!(&error, Error::Mismatch { field, .. } if field == "codebook"), "{error}");

    let mut quarter = paged(1);
    quarter.heads = 1..2;
    for (cache, complaint) in [
        (quarter, "serves the tensor-parallel degrees [1, 2]"),
        (PagedCache::new(5, 4, 64, 1), "is for sample, with 4 layers"),
        (PagedCache::new(4, 4, 128, 1), "with 4 of 64; calibrate this model"),
    ] {
        let layout = cache.layout("model", "bf16").unwrap();
        let pool = Pool::private(layout.pool_bytes(0)).unwrap();
        let error = Engine::new(with_codebook(STEP), layout, [pool]).unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
}
