//! The calibrated codec, on a codebook that was fitted to nothing.

use kvferry_codecs::{
    Codebook, Content, Damaged, Piece,
    calibrated::{Block, Chain, Rows, Synthetic, decode_symbols, encode_symbols, samples},
};
use kvferry_kernels::{Context, Precision};
use rand::{Rng, SeedableRng, rngs::SmallRng};

const STEP: f32 = 0.25;
/// A key's two channels are rounded before they are turned.
const MOST_ERROR: f32 = 0.585 * STEP * std::f32::consts::SQRT_2;

fn logistic(rng: &mut SmallRng, scale: f32) -> f32 {
    let chance: f32 = rng.random_range(1e-7..1.0 - 1e-7);
    scale * (chance / (1.0 - chance)).ln()
}

fn rows(rng: &mut SmallRng, len: usize, scale: f32) -> Rows {
    let [keys, values] = [(); 2].map(|()| (0..len).map(|_| logistic(rng, scale)).collect());
    Rows { keys, values }
}

fn block(tokens: std::ops::Range<u32>, prompt_tokens: u32) -> Block {
    Block { tokens, heads: 0..2, prompt_tokens, written: prompt_tokens, step: STEP }
}

fn worst(a: &Rows, b: &Rows, at: std::ops::Range<usize>) -> f32 {
    let halves = [(&a.keys, &b.keys), (&a.values, &b.values)];
    let pairs = halves.into_iter().flat_map(|(a, b)| a[at.clone()].iter().zip(&b[at.clone()]));
    pairs.map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

fn encoded(codebook: &Codebook, block: &Block, rows: &Rows) -> Vec<u8> {
    let mut coded = Vec::new();
    Chain::default().encode(codebook.layer(0).unwrap(), block, rows, &mut coded);
    assert!(coded.len() <= block.most_coded_bytes(16));
    coded
}

fn decoded(codebook: &Codebook, block: &Block, coded: &[u8]) -> Result<Rows, Damaged> {
    Chain::default().decode(codebook.layer(0).unwrap(), block, coded)
}

#[test]
fn symbols_of_any_spread_come_back_in_nearly_their_entropy() {
    let mut rng = SmallRng::seed_from_u64(1);
    for scale in (0..40).map(|n| 0.05 * 1.17f32.powi(n)) {
        let mut symbols =
            Vec::from_iter((0..16 * 2048).map(|_| logistic(&mut rng, scale).round() as i16));
        symbols[..3].copy_from_slice(&[i16::MIN, i16::MAX, -200]);
        let (mut coded, mut back) = (Vec::new(), vec![0; symbols.len()]);
        encode_symbols(&symbols, 16, &mut coded);
        decode_symbols(&mut &coded[..], 16, &mut back).unwrap();
        assert!(back == symbols);

        let ordinary = &mut symbols[16..];
        coded.clear();
        encode_symbols(ordinary, 16, &mut coded);
        ordinary.sort();
        let shares =
            ordinary.chunk_by(|a, b| a == b).map(|run| run.len() as f32 / ordinary.len() as f32);
        let entropy: f32 = shares.map(|share| -share * share.log2()).sum();
        let bits = 8.0 * coded.len() as f32 / ordinary.len() as f32;
        // Each stream of 2,048 symbols has about six bytes of its own.
        assert!(bits < 1.03 * entropy + 0.03, "{scale}: {bits} against {entropy}");
    }
}

#[test]
fn rounding_that_differs_between_instruction_sets_does_not_build_up_over_the_layers() {
    let (file, block) = (samples::file([80, 2, 2, 16], STEP), block(100_000..100_040, 200_000));
    let open = |context| Codebook::parse(&file, context).unwrap();
    let codebooks = Vec::from_iter(Context::available(Precision::F32).into_iter().map(open));
    for sender in &codebooks {
        let (mut rng, mut sending) = (SmallRng::seed_from_u64(2), Chain::default());
        let mut receiving = Vec::from_iter(codebooks.iter().map(|it| (it, Chain::default())));
        for layer in 0..80 {
            let (sent, mut coded) = (rows(&mut rng, 40 * 32, 3.0), Vec::new());
            sending.encode(sender.layer(layer).unwrap(), &block, &sent, &mut coded);
            for (receiver, chain) in &mut receiving {
                let landed = chain.decode(receiver.layer(layer).unwrap(), &block, &coded).unwrap();
                assert!(worst(&sent, &landed, 0..40 * 32) < MOST_ERROR);
            }
        }
    }
}

#[test]
fn the_first_tokens_are_exact_the_last_are_finer_and_unwritten_slots_cost_nothing() {
    let (codebook, block) = (samples::codebook([1, 2, 1, 16], STEP), block(0..128, 120));
    let mut sent = rows(&mut SmallRng::seed_from_u64(3), 128 * 32, 1.0);
    let coded = encoded(&codebook, &block, &sent);
    let landed = decoded(&codebook, &block, &coded).unwrap();
    for (first, end, share) in [(4, 56, 1.0), (56, 104, 0.25), (104, 120, 0.125)] {
        let error = worst(&sent, &landed, first * 32..end * 32) / MOST_ERROR;
        assert!((share / 2.0..share).contains(&error), "{first}: {error}");
    }
    assert_eq!(worst(&sent, &landed, 0..4 * 32), 0.0);
    sent.keys[120 * 32..].fill(f32::NAN);
    assert_eq!(encoded(&codebook, &block, &sent), coded);
}

#[test]
fn strange_input_costs_bytes_and_never_fidelity() {
    let (codebook, block) = (samples::codebook([2, 2, 1, 16], STEP), block(500..540, 1000));
    let mut rng = SmallRng::seed_from_u64(4);
    for scale in [1e-30, 1.0, 300.0, 1e4, 1e30] {
        let mut chains = [Chain::default(), Chain::default()];
        for layer in [0, 1].map(|index| codebook.layer(index).unwrap()) {
            let (mut sent, mut coded) = (rows(&mut rng, 40 * 32, scale), Vec::new());
            (sent.keys[5], sent.values[40], sent.keys[70]) = (f32::NAN, f32::INFINITY, f32::MIN);
            chains[0].encode(layer, &block, &sent, &mut coded);
            assert!(coded.len() <= block.most_coded_bytes(16));
            let landed = chains[1].decode(layer, &block, &coded).unwrap();
            assert!(landed.keys[5].is_nan());
            assert_eq!((landed.values[40], landed.keys[70]), (f32::INFINITY, f32::MIN));
            assert!(worst(&sent, &landed, 3 * 32..40 * 32) < 1.01 * MOST_ERROR, "{scale}");
        }
    }
}

#[test]
fn tokens_that_recur_cost_few_bytes_and_no_fidelity() {
    // The second window of references, and the second run of classes, are both nearly whole.
    let (codebook, block, tokens) =
        (samples::codebook([1, 2, 2, 16], STEP), block(8..1908, 4000), 1900);
    let mut rng = SmallRng::seed_from_u64(6);
    let fresh = Rows { keys: vec![0.0; tokens * 32], ..rows(&mut rng, tokens * 32, 5.0) };
    let mut recurring = fresh.clone();
    for row in recurring.values.chunks_mut(32) {
        row.copy_from_slice(&fresh.values[32 * rng.random_range(0..10)..][..32]);
    }
    let [fresh, recurring] = [fresh, recurring].map(|sent| {
        let coded = encoded(&codebook, &block, &sent);
        assert!(
            worst(&sent, &decoded(&codebook, &block, &coded).unwrap(), 0..tokens * 32) < MOST_ERROR
        );
        coded.len()
    });
    assert!(recurring < fresh / 2, "{recurring} against {fresh}");
}

#[test]
fn the_largest_residuals_fit_into_symbols_at_the_finest_step() {
    let (codebook, block) = (samples::codebook([1, 2, 2, 16], STEP), block(100..116, 116));
    // Each token is like the first in all channels but one, where it is the opposite.
    let value =
        |at: usize| if at >= 32 && at % 32 == at / 32 { -1999.0 * STEP } else { 1999.0 * STEP };
    let sent = Rows { keys: vec![0.0; 16 * 32], values: (0..16 * 32).map(value).collect() };
    let (layer, mut chain) = (codebook.layer(0).unwrap(), Chain::default());
    let quantised = chain.quantise(layer, &block, &sent);
    assert!(quantised.exact.is_empty() && quantised.symbols.iter().any(|&it| it < -30_000));
    let landed = Chain::default().reconstruct(layer, &block, &quantised);
    assert!(worst(&sent, &landed, 0..16 * 32) < MOST_ERROR / 8.0);
}

#[test]
fn a_token_may_refer_only_to_an_earlier_wave_of_its_block_and_fill_only_its_runs_classes() {
    let (codebook, block) =
        (samples::codebook([1, 2, 1, 16], 0.5), Block { step: 0.5, ..block(0..12, 24) });
    let coded = encoded(&codebook, &block, &rows(&mut SmallRng::seed_from_u64(7), 12 * 32, 0.2));
    // The code begins with the header of token 4.
    let accepts =
        |header: u16| samples::feed(&[&header.to_le_bytes(), &coded[2..coded.len() - 4]].concat());
    let (gain, class) = (1 << 10, 1 << 14);
    assert!(accepts(0) && accepts(gain | 3));
    assert!([gain | 4, gain | 5, gain | 16, 16, class].into_iter().all(|it| !accepts(it)));
}

#[test]
fn a_damaged_stream_is_an_error_and_never_a_panic() {
    let (codebook, block) =
        (samples::codebook([1, 2, 1, 16], 0.5), Block { step: 0.5, ..block(0..12, 24) });
    let mut rng = SmallRng::seed_from_u64(5);
    let coded = encoded(&codebook, &block, &rows(&mut rng, 12 * 32, 0.2));
    let body = &coded[..coded.len() - 4];
    assert!(samples::feed(body));
    for at in 0..coded.len() {
        let mut flipped = coded.clone();
        flipped[at] ^= 1 << rng.random_range(0..8);
        assert_eq!(decoded(&codebook, &block, &flipped), Err(Damaged));
        assert_eq!(decoded(&codebook, &block, &coded[..at]), Err(Damaged));
        // With a checksum to match, as from a faulty peer.
        samples::feed(&flipped[..body.len()]);
        assert!(at >= body.len() || !samples::feed(&body[..at]));
    }
}

#[test]
fn a_file_that_is_damaged_newer_or_something_else_is_refused_by_name() {
    let (file, context) =
        (samples::file([2, 2, 1, 16], STEP), Context::available(Precision::F32)[0]);
    let changed = |old: &str, new: &str| {
        let at = file.windows(old.len()).position(|it| it == old.as_bytes()).unwrap();
        [&file[..at], new.as_bytes(), &file[at + old.len()..]].concat()
    };
    let mut flipped = file.clone();
    *flipped.last_mut().unwrap() ^= 1;
    for (bytes, complaint) in [
        (flipped, "does not match its id"),
        (changed("0.25", "0.26"), "does not match its id"),
        (file[..file.len() - 1].into(), "it is damaged"),
        (Vec::new(), "it is damaged"),
        (changed("codebook\":\"2", "codebook\":\"3"), "upgrade kvferry"),
        (changed("kvferry_codebook", "another_program_"), "some other safetensors file"),
    ] {
        let error = Codebook::parse(&bytes, context).unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn each_arrangement_of_a_page_gives_the_same_rows() {
    let (tokens, heads, dim) = (3, 2, 16);
    let value = |half: usize, token: usize, head: usize, channel: usize| {
        (((half * tokens + token) * heads + head) * dim + channel) as f32
    };
    let all = |half| {
        (0..tokens * heads * dim).map(|at| (half * tokens * heads * dim + at) as f32).collect()
    };
    let expected = Rows { keys: all(0), values: all(1) };
    // Each with the steps of a half, a token, a head and a channel, for keys and for values.
    let both = |steps| [steps; 2];
    for (content, heads_first, steps) in [
        (Content::KeysAndValuesF32, false, both([16, 64, 32, 1])),
        (Content::KeysAndValuesF32, true, both([16, 32, 96, 1])),
        (Content::KeyColumnsF32, true, [[48, 1, 96, 3], [48, 16, 96, 1]]),
    ] {
        let mut page = vec![0.0; 2 * tokens * heads * dim];
        for at in 0..page.len() {
            let place = [at / 96, at / 32 % 3, at / 16 % 2, at % 16];
            let offset: usize = place.iter().zip(steps[place[0]]).map(|(at, step)| at * step).sum();
            page[offset] = value(place[0], place[1], place[2], place[3]);
        }
        let piece =
            Piece { content, layer: 0, heads: 4..6, tokens: 9..12, cell_bytes: 128, heads_first };
        let (mut rows, mut back) = (Rows::zeros(tokens * heads * dim), vec![0; 4 * page.len()]);
        rows.read(9, &piece, bytemuck::cast_slice(&page));
        assert_eq!(rows, expected, "{content:?}");
        rows.write(9, &piece, &mut back);
        assert_eq!(back, bytemuck::cast_slice::<f32, u8>(&page));
    }
}

#[test]
fn a_synthetic_cache_shrinks_as_asked_and_only_its_own_decoding_is_close() {
    let codebook = samples::codebook([4, 4, 2, 32], 0.5);
    for ratio in [5.0, 11.0] {
        let (synthetic, tokens) = (Synthetic::fitted(&codebook, ratio), 0..1024);
        let block = Block {
            tokens: tokens.clone(),
            heads: 0..4,
            prompt_tokens: 1024,
            written: 1024,
            step: 0.5,
        };
        let (mut sender, mut receiver, mut bytes) = (Chain::default(), Chain::default(), 0);
        for (index, rows) in synthetic.layers(tokens.clone()) {
            let (layer, mut coded) = (codebook.layer(index).unwrap(), Vec::new());
            sender.encode(layer, &block, &rows, &mut coded);
            bytes += coded.len();
            let landed = receiver.decode(layer, &block, &coded).unwrap();
            assert!(synthetic.is_close(index, tokens.clone(), &rows, &landed));
            // A page that never came, one a step off, one from elsewhere, and one bad number.
            let damages: [fn(&mut Rows); 4] = [
                |rows| rows.keys[2048..4096].fill(0.0),
                |rows| rows.values[2048..4096].iter_mut().for_each(|it| *it += 0.5),
                |rows| rows.keys.copy_within(2048..4096, 4096),
                |rows| rows.keys[700] = f32::NAN,
            ];
            for damage in damages {
                let mut damaged = landed.clone();
                damage(&mut damaged);
                assert!(!synthetic.is_close(index, tokens.clone(), &rows, &damaged), "{ratio}");
            }
        }
        let measured = (4 * 1024 * 128 * 4) as f64 / bytes as f64;
        assert!((measured / ratio - 1.0).abs() < 0.1, "{measured} for {ratio}");
    }
}
