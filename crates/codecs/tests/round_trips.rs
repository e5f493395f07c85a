//! What comes back from each codec, on seeded pages of every shape.

use half::bf16;
use kvferry_codecs::{Codec, Content, Guide, HeadDemand, Piece};
use rand::{Rng, SeedableRng, rngs::SmallRng};

const LOSSY: [Codec; 3] = [Codec::Fp8, Codec::Int8, Codec::Int4];

fn page(content: Content, tokens: std::ops::Range<u32>, head_dim: usize) -> Piece {
    Piece { content, layer: 0, heads: 0..1, tokens, cell_bytes: 2 * head_dim, heads_first: true }
}

fn any_piece(rng: &mut SmallRng) -> Piece {
    let content = [Content::Keys, Content::Values, Content::KeysAndValues][rng.random_range(0..3)];
    let (head, token) = (rng.random_range(0..4), rng.random_range(0..100));
    let parts = if content == Content::KeysAndValues { 2 } else { 1 };
    Piece {
        content,
        layer: 0,
        heads: head..head + rng.random_range(1..4),
        tokens: token..token + rng.random_range(1..70),
        cell_bytes: parts * 32 * rng.random_range(1..9),
        heads_first: rng.random(),
    }
}

fn noise(rng: &mut SmallRng, piece: &Piece, scale: f32) -> Vec<bf16> {
    let value = |_| (0..4).map(|_| rng.random_range(-1.0..1.0)).sum::<f32>() * scale;
    (0..piece.raw_bytes() / 2).map(value).map(bf16::from_f32).collect()
}

fn encode(codec: &Codec, piece: &Piece, values: &[bf16], request_tokens: u32) -> Vec<u8> {
    let raw: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    let mut coded = vec![0; piece.most_coded_bytes()];
    let written = piece.encode(&codec.coding(0..request_tokens).unwrap(), &raw, &mut coded);
    coded.truncate(written);
    coded
}

fn round_trip(codec: &Codec, piece: &Piece, values: &[bf16]) -> Vec<bf16> {
    let (coded, mut back) = (encode(codec, piece, values, 4096), vec![0xff; piece.raw_bytes()]);
    assert_eq!(piece.decode(&coded, &mut back), Ok(coded.len()));
    back.as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes)).collect()
}

fn bits(values: &[bf16]) -> Vec<u16> {
    values.iter().map(|value| value.to_bits()).collect()
}

fn worst_error(a: &[bf16], b: &[bf16]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a.to_f32() - b.to_f32()).abs()).max_by(f32::total_cmp).unwrap()
}

#[test]
fn lossless_returns_any_bits() {
    let mut rng = SmallRng::seed_from_u64(1);
    for _ in 0..500 {
        let piece = any_piece(&mut rng);
        let scale = 2f32.powi(rng.random_range(-130..125));
        let mut values = noise(&mut rng, &piece, scale);
        let (stray, mask) = (rng.random_range(0.0..1f64).powi(6), [0, 0x8fff, 0xffff]);
        let mask = mask[rng.random_range(0..3)];
        for value in &mut values {
            if rng.random_bool(stray) {
                *value = bf16::from_bits(rng.random::<u16>() & mask);
            }
        }
        assert_eq!(bits(&round_trip(&Codec::Lossless, &piece, &values)), bits(&values));
    }
}

#[test]
fn integers_stay_within_half_a_step_at_any_scale() {
    let mut rng = SmallRng::seed_from_u64(2);
    for _ in 0..300 {
        let (piece, scale) = (any_piece(&mut rng), 2f32.powi(rng.random_range(-80..110)));
        let values = noise(&mut rng, &piece, scale);
        for (codec, steps) in [(Codec::Int8, 255.0), (Codec::Int4, 15.0)] {
            // The values span 8, a step is rounded up by at most an eighth, and bf16 rounds again.
            let bound = scale * (8.0 / steps * 1.125 / 2.0 + 4.0 / 256.0);
            assert!(
                worst_error(&round_trip(&codec, &piece, &values), &values) <= bound,
                "{piece:?}"
            );
        }
    }
}

#[test]
fn fp8_gives_the_nearest_e4m3_value() {
    let grid: Vec<f32> = (0..127)
        .map(|code| match (code >> 3, (code & 7) as f32 / 8.0) {
            (0, fraction) => fraction / 64.0,
            (exponent, fraction) => (1.0 + fraction) * 2f32.powi(exponent - 7),
        })
        .collect();
    let piece = page(Content::Keys, 0..16, 64);
    let below_256: Vec<u16> = (0..0x4380).chain(0x8000..0xc380).collect();
    for some in below_256.chunks(1023) {
        let mut values: Vec<_> = some.iter().copied().map(bf16::from_bits).collect();
        values.resize(1024, bf16::from_f32(128.0));
        for (back, value) in round_trip(&Codec::Fp8, &piece, &values).iter().zip(&values) {
            let distance = |code: usize| ((grid[code] - value.to_f32().abs()).abs(), code % 2);
            let nearest = (0..127).min_by(|&a, &b| distance(a).partial_cmp(&distance(b)).unwrap());
            assert_eq!(back.to_f32(), grid[nearest.unwrap()].copysign(value.to_f32()), "{value}");
        }
    }
}

#[test]
fn a_block_with_nan_infinity_or_a_huge_value_arrives_exactly_and_spares_the_next() {
    let mut rng = SmallRng::seed_from_u64(3);
    for content in [Content::Keys, Content::Values] {
        let piece = page(content, 0..64, 64);
        for odd in [bf16::NAN, bf16::INFINITY, bf16::NEG_INFINITY, bf16::MAX, bf16::MIN] {
            let mut values = noise(&mut rng, &piece, 1.0);
            values[77] = odd;
            for codec in &LOSSY {
                let back = round_trip(codec, &piece, &values);
                assert_eq!(bits(&back[..2048]), bits(&values[..2048]));
                assert!((1e-4..0.4).contains(&worst_error(&back[2048..], &values[2048..])));
            }
        }
    }
}

#[test]
fn an_outlier_harms_only_its_channel_of_the_keys_and_its_token_of_the_values() {
    let mut rng = SmallRng::seed_from_u64(4);
    let (token, channel) = (5, 9);
    for content in [Content::Keys, Content::Values] {
        let piece = page(content, 0..16, 64);
        let mut values = noise(&mut rng, &piece, 1.0);
        values[token * 64 + channel] = bf16::from_f32(1e6);
        let back = round_trip(&Codec::Int8, &piece, &values);
        for at in 0..values.len() {
            let shares =
                if content == Content::Keys { at % 64 == channel } else { at / 64 == token };
            let bound = if shares { 5e3 } else { 0.04 };
            assert!(worst_error(&back[at..=at], &values[at..=at]) < bound, "{content:?} {at}");
        }
    }
}

#[test]
fn constant_pages_and_exact_content_come_back_unchanged() {
    let mut rng = SmallRng::seed_from_u64(5);
    for codec in &LOSSY {
        for content in [Content::Keys, Content::Values] {
            for constant in [bf16::ZERO, bf16::from_f32(-3.5)] {
                let values = vec![constant; 1024];
                assert_eq!(round_trip(codec, &page(content, 0..16, 64), &values), values);
            }
        }
        let state = page(Content::Exact, 0..1, 1001);
        let values = noise(&mut rng, &state, 1.0);
        assert_eq!(bits(&round_trip(codec, &state, &values)), bits(&values));
    }
}

#[test]
fn sizes_meet_their_ratios_with_the_scales_counted() {
    let mut rng = SmallRng::seed_from_u64(6);
    let ratios =
        [(Codec::Lossless, 1.3), (Codec::Fp8, 1.99), (Codec::Int8, 1.75), (Codec::Int4, 3.0)];
    for (codec, ratio) in ratios {
        for head_dim in [64, 128, 256] {
            let piece = page(Content::KeysAndValues, 0..16, 2 * head_dim);
            let coded = encode(&codec, &piece, &noise(&mut rng, &piece, 1.0), 16).len();
            assert!(piece.raw_bytes() as f64 / coded as f64 >= ratio, "{codec} {head_dim}");
        }
    }
}

#[test]
fn damaged_bytes_are_refused_or_decoded_without_a_panic() {
    let mut rng = SmallRng::seed_from_u64(7);
    for _ in 0..400 {
        let (piece, codec) = (any_piece(&mut rng), &Codec::UNIFORM[rng.random_range(1..5)]);
        let mut coded = encode(codec, &piece, &noise(&mut rng, &piece, 1.0), 200);
        let mut back = vec![0; piece.raw_bytes()];
        assert!(piece.decode(&coded[..rng.random_range(0..coded.len())], &mut back).is_err());
        for _ in 0..8 {
            let reach = if rng.random() { 4 } else { coded.len() };
            coded[rng.random_range(0..reach)] = rng.random();
            assert!(piece.decode(&coded, &mut back).ok().is_none_or(|read| read <= coded.len()));
        }
    }
}

fn guided() -> Codec {
    let head = |(kv_head, distant_mass)| HeadDemand { layer: 0, kv_head, distant_mass };
    Codec::Guided(Guide::new([(0, 0.9), (1, 0.01), (2, 0.2), (3, f64::NAN)].map(head)))
}

#[test]
fn the_guided_codec_never_takes_more_bytes_than_int4() {
    let mut rng = SmallRng::seed_from_u64(8);
    for tokens in [1, 16, 100, 479, 480, 481, 700, 2048, 5000] {
        let piece = Piece { heads: 0..4, ..page(Content::KeysAndValues, 0..tokens, 128) };
        let values = noise(&mut rng, &piece, 1.0);
        let [ours, uniform] =
            [guided(), Codec::Int4].map(|it| encode(&it, &piece, &values, tokens));
        assert!(ours.len() <= uniform.len(), "{tokens}");
        assert!(ours.len() * 100 >= uniform.len() * 96, "{tokens}");
    }
}

#[test]
fn the_guided_codec_favours_both_ends_and_the_heads_that_look_far() {
    let mut rng = SmallRng::seed_from_u64(9);
    let mut error = |head, token| {
        let piece = Piece { heads: head..head + 1, ..page(Content::Keys, token..token + 16, 64) };
        let values = noise(&mut rng, &piece, 1.0);
        worst_error(&round_trip(&guided(), &piece, &values), &values)
    };
    let neglected = error(1, 2048);
    for favoured in [error(0, 2048), error(1, 0), error(1, 4080)] {
        assert!(favoured * 3.0 < neglected);
    }
}

#[test]
fn f16_and_f32_come_back_as_their_bf16_would_and_stay_finite() {
    let mut rng = SmallRng::seed_from_u64(9);
    let plain = page(Content::Values, 0..32, 64);
    let mut values = noise(&mut rng, &plain, 3.0);
    values[0] = bf16::from_f32(half::f16::MAX.to_f32());
    let in_f16 = |value: &bf16| half::f16::from_f32(value.to_f32().min(65504.0)).to_le_bytes();
    let stored = |content, values: &[bf16]| -> Vec<u8> {
        match content {
            Content::ValuesF16 => values.iter().flat_map(in_f16).collect(),
            _ => values.iter().flat_map(|value| value.to_f32().to_le_bytes()).collect(),
        }
    };
    for (content, cell_bytes) in [(Content::ValuesF16, 128), (Content::ValuesF32, 256)] {
        let (piece, raw) =
            (Piece { content, cell_bytes, ..plain.clone() }, stored(content, &values));
        for codec in &LOSSY {
            let (mut coded, mut back) = (vec![0; piece.most_coded_bytes()], vec![0; raw.len()]);
            let written = piece.encode(&codec.coding(0..4096).unwrap(), &raw, &mut coded);
            assert_eq!(piece.decode(&coded, &mut back), Ok(written));
            assert!(back == stored(content, &round_trip(codec, &plain, &values)), "{codec}");
        }
        assert!(Codec::Lossless.coding(0..0).unwrap().unsupported_reason(content, 256).is_some());
    }
}
