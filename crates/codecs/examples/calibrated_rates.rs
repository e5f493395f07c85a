//! Times the calibrated codec's parts on one core, in GB/s of bf16.
//!
//!     cargo run --release -p kvferry-codecs --example calibrated_rates

use std::time::Instant;

use kvferry_codecs::calibrated::{Block, Chain, Rows, decode_symbols, encode_symbols, samples};
use kvferry_kernels::on_this_thread;
use rand::{Rng, SeedableRng, rngs::SmallRng};

const TOKENS: usize = 1024;
const LAYERS: usize = 12;
/// Each with its KV heads, the heads in a group, and the channels in a head.
const SHAPES: [(&str, [usize; 3]); 4] = [
    ("SmolLM2-135M", [3, 3, 64]),
    ("SmolLM2-360M", [5, 5, 64]),
    ("SmolLM2-1.7B", [32, 4, 64]),
    ("The default shape", [4, 4, 128]),
];

/// Their spread falls from the first coefficient to the last, to about 1.5 bits on average.
fn coefficients(rng: &mut SmallRng, width: usize) -> Vec<f32> {
    let draw = |at: usize| {
        let chance: f32 = rng.random_range(1e-6..1.0 - 1e-6);
        0.13 / ((at % width + 8) as f32 / width as f32).powf(0.9) * (chance / (1.0 - chance)).ln()
    };
    (0..TOKENS * width).map(draw).collect()
}

fn median_rate(values: usize, mut work: impl FnMut(usize)) -> f64 {
    let time = |round| {
        let began = Instant::now();
        on_this_thread(|| work(round));
        began.elapsed()
    };
    let mut times = Vec::from_iter((0..LAYERS).map(time));
    times.sort();
    2.0 * values as f64 / times[LAYERS / 2].as_secs_f64() / 1e9
}

fn main() {
    let (mut rng, width) = (SmallRng::seed_from_u64(1), 384);
    let mut draw =
        || Vec::from_iter(coefficients(&mut rng, width).iter().map(|it| it.round() as i16));
    let (symbols, mut codes) = ([(); LAYERS].map(|()| draw()), vec![Vec::new(); LAYERS]);
    let values = TOKENS * width;
    let encode = median_rate(values, |at| encode_symbols(&symbols[at], width, &mut codes[at]));
    let decode = median_rate(values, |at| {
        decode_symbols(&mut &codes[at][..], width, &mut vec![0; values]).unwrap();
    });
    let bits = 8.0 * codes[0].len() as f64 / values as f64;
    println!("| Part | Encode | Decode |\n|---|---|---|");
    println!("| The entropy coder, at {bits:.1} bits a value | {encode:.2} | {decode:.2} |");

    for (name, [heads, group_heads, head_dim]) in SHAPES {
        let codebook = samples::codebook([LAYERS, heads, group_heads, head_dim], 1.0);
        let layer = |at: usize| codebook.layer(at as u32).unwrap();
        let mut half = || coefficients(&mut rng, heads * head_dim);
        let rows = [(); LAYERS].map(|()| Rows { keys: half(), values: half() });
        let (tokens, heads, prompt_tokens) = (1024..1024 + TOKENS as u32, 0..heads as u32, 4096);
        let block = Block { tokens, heads, prompt_tokens, written: prompt_tokens, step: 1.0 };
        let (mut sender, mut receiver) = (Chain::default(), Chain::default());
        let (values, mut codes) = (2 * rows[0].keys.len(), vec![Vec::new(); LAYERS]);
        let encode =
            median_rate(values, |at| sender.encode(layer(at), &block, &rows[at], &mut codes[at]));
        let decode =
            median_rate(values, |at| drop(receiver.decode(layer(at), &block, &codes[at]).unwrap()));
        println!("| {name} | {encode:.3} | {decode:.3} |");
    }
}
