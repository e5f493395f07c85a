//! Pulls through a codec.

use kvferry_transfer::*;

use crate::{relay::Relay, support::*};

/// Turns every bf16 of the pool into a value of 1/8 to 2, of either sign.
pub fn tame(rank: &Rank) -> Vec<u8> {
    let mut bytes = rank.snapshot();
    bytes.iter_mut().skip(1).step_by(2).for_each(|high| *high = *high & 0x81 | 0x3e);
    rank.pool.write(0, &bytes).unwrap();
    bytes
}

pub fn values(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|&pair| f32::from_bits(u32::from(u16::from_le_bytes(pair)) << 16))
}

#[test]
fn each_codec_sends_fewer_bytes_and_lands_them_close() {
    let [sender, receiver] = [0; 2].map(|_| Rank::new(coded(), cache(40)));
    let (peer, all) = (receiver.connect(&sender), Vec::from_iter(0..40));
    sender.fill(1, &all);
    let sent = tame(&sender);
    let demand =
        |index: u32| HeadDemand { layer: index / 4, kv_head: index % 4, distant_mass: 0.5 };
    for (codec, ratio, error) in [
        (Codec::Raw, 1.0, 0.0),
        (Codec::Lossless, 1.3, 0.0),
        (Codec::Fp8, 1.99, 0.0625),
        (Codec::Int8, 1.75, 0.016),
        (Codec::Int4, 3.0, 0.16),
        (Codec::Guided(Guide::new((0..16).map(demand))), 3.0, 0.33),
    ] {
        receiver.clear();
        let offer = sender.engine.offer(Ticket::random(), [Pages::new(all.clone())]).unwrap();
        let shrunk = pull(&all).codec(codec.clone()).checksum(true);
        let receipt = ended(&peer.pull(offer.ticket(), shrunk).unwrap()).unwrap();
        assert_eq!(receipt.bytes, sent.len() as u64);
        assert!(receipt.bytes as f64 / receipt.wire_bytes as f64 >= ratio, "{codec}");
        let errors = Vec::from_iter(
            values(&receiver.snapshot()).zip(values(&sent)).map(|(a, b)| (a - b).abs()),
        );
        let worst = errors.into_iter().max_by(f32::total_cmp).unwrap();
        assert!(worst <= error && (worst == 0.0) == codec.is_exact(), "{codec}: {worst}");
    }
}

#[test]
fn small_pages_shrink_as_much_as_pages_of_16_tokens() {
    let wire_bytes = |page_tokens: u32, codec| {
        let mut cache = cache(96 / page_tokens);
        (cache.page_tokens, cache.order) = (page_tokens, PageOrder::HeadsFirst);
        let [sender, receiver] = [0; 2].map(|_| Rank::new(coded(), cache.clone()));
        let ids = shuffled(96 / page_tokens, (96 / page_tokens) as usize, 1);
        let offer = sender.offer(1, &ids);
        let sent = tame(&sender);
        let transfer = receiver.connect(&sender).pull(offer.ticket(), pull(&ids).codec(codec));
        let receipt = ended(&transfer.unwrap()).unwrap();
        assert!(
            values(&receiver.snapshot()).zip(values(&sent)).all(|(a, b)| (a - b).abs() <= 0.16)
        );
        receipt.wire_bytes
    };
    for codec in [Codec::Lossless, Codec::Fp8, Codec::Int4] {
        let sizes = [1, 2, 8, 16].map(|page_tokens| wire_bytes(page_tokens, codec.clone()));
        assert_eq!(sizes, [sizes[3]; 4], "{codec}");
    }
}

#[test]
fn a_codec_reshards_and_skips_a_prefix_like_any_pull() {
    let mut shard = cache(12);
    (shard.heads, shard.page_tokens, shard.order) = (1..3, 48, PageOrder::TokensFirst);
    let (sender, receiver) = (Rank::new(coded(), cache(8)), Rank::new(coded(), shard));
    let offer = sender.offer(1, &[6, 5, 4, 3, 2, 7, 0]);
    let missing = Pull::new([Pages::new([9, 2, 4]).tokens(21..101)]).codec(Codec::Lossless);
    ended(&receiver.connect(&sender).pull(offer.ticket(), missing).unwrap()).unwrap();
    receiver.assert_holds_only(&[(1, &[9, 2, 4], 21..101)]);
}

#[test]
fn an_fp8_cache_passes_through_a_lossy_codec_exactly_and_shrinks_under_lossless() {
    let [sender, receiver] = [0; 2].map(|_| {
        let layout = cache(2).layout("model", "fp8_e4m3").unwrap();
        let pool = pool(coded(), layout.pool_bytes(0));
        let engine = Engine::new(config(coded()), layout, [pool.clone()]).unwrap();
        Rank { engine, pool, cache: cache(2) }
    });
    let (offer, shrunk) = (sender.offer(1, &[1]), pull(&[0]).codec(Codec::Int4));
    let receipt = ended(&receiver.connect(&sender).pull(offer.ticket(), shrunk).unwrap()).unwrap();
    assert_eq!(receipt.wire_bytes, receipt.bytes);
    receiver.assert_holds(1, &[0]);

    // One byte in 64 may be any, and the others have one of this many magnitudes.
    let (peer, noise) = (receiver.connect(&sender), 0..sender.pool.size() as u64);
    for (magnitudes, ratio) in [(128, 0.998), (60, 1.11), (30, 1.29)] {
        let draw = |bits: u64| match bits >> 58 {
            0 => bits as u8,
            _ => (((bits >> 8) % magnitudes + 40) as u8 & 0x7f) | (bits as u8 & 0x80),
        };
        let sent = Vec::from_iter(noise.clone().map(kvferry_codecs::splitmix64).map(draw));
        sender.pool.write(0, &sent).unwrap();
        let offer = sender.engine.offer(Ticket::random(), [Pages::new([0, 1])]).unwrap();
        let transfer = peer.pull(offer.ticket(), pull(&[0, 1]).codec(Codec::Lossless)).unwrap();
        let receipt = ended(&transfer).unwrap();
        assert!(receipt.bytes as f64 >= ratio * receipt.wire_bytes as f64, "{receipt:?}");
        assert!(receiver.snapshot() == sent);
    }
}

#[test]
fn a_codec_that_cannot_act_is_refused_with_the_reason() {
    let [sender, receiver] = [0; 2].map(|_| Rank::new(Transport::SharedMemory, cache(1)));
    let refused = receiver.connect(&sender).pull(Ticket::random(), pull(&[0]).codec(Codec::Int8));
    assert!(refused.unwrap_err().to_string().contains("int8 codec cannot act on shm"));

    let layout =
        |content, bytes| Layout::new("m", "t", [Region::new(0, "kv", bytes).holds(content)]);
    let refusal = |content, bytes, codec| layout(content, bytes).unwrap().check_codec(&codec).err();
    assert_eq!(refusal(Content::Packed, 256, Codec::Lossless), None);
    assert_eq!(refusal(Content::Unknown, 256, Codec::Raw), None);
    for (content, bytes, codec, reason) in [
        (Content::Packed, 256, Codec::Int8, "packed"),
        (Content::Unknown, 256, Codec::Lossless, "bf16"),
        (Content::Keys, 100, Codec::Fp8, "multiple of 16"),
        (Content::Keys, 256, Codec::Guided(Guide::new([])), "profile this model"),
    ] {
        assert!(refusal(content, bytes, codec).unwrap().to_string().contains(reason), "{reason}");
    }
}

#[test]
fn the_checksum_covers_coded_bytes() {
    let [sender, receiver] = [0; 2].map(|_| Rank::new(Transport::Tcp, cache(2)));
    let relay = Relay::new(sender.address(), 4);
    let (peer, offer) = (receiver.engine.connect(&relay.address).unwrap(), sender.offer(1, &[0]));
    tame(&sender);
    relay.taps[1].damage.store(true, std::sync::atomic::Ordering::SeqCst);
    let transfer = peer.pull(offer.ticket(), pull(&[0]).codec(Codec::Int8).checksum(true)).unwrap();
    assert_eq!(ended(&transfer), Err(Error::ChecksumMismatch));
}
