//! The calibrated codec on a GPU against the CPU's.

use std::ops::Range;

use half::{bf16, f16};
use kvferry_codecs::calibrated::{Matrices, samples, to_file};
use kvferry_kernels::{Context, Precision};
use kvferry_transfer::*;
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::support::*;

const LAYERS: u32 = 5;
const PAGES: u32 = 24;
/// With it the first block is longer than the window in which tokens refer to each other.
const PAGE_TOKENS: u32 = 48;
const STEP: f32 = 0.125;

/// Each layer and group has maps of its own. Its analysis moves the channels along and adds to them.
fn codebook(group_heads: usize, head_dim: usize, rng: &mut SmallRng) -> Codebook {
    let sample = samples::codebook([LAYERS as usize, 2 * group_heads, group_heads, head_dim], STEP);
    let (mut facts, width) = (sample.facts().clone(), 2 * group_heads * head_dim);
    for layer in &mut facts.layers[1..4] {
        layer.rope.frequencies.truncate(head_dim / 4);
        layer.rope.interleaved = layer.index == 2;
        layer.rope.rotary_start = (layer.index as usize - 1) * head_dim / 4;
    }
    facts.layers[4].units = [0.8, 1.15];
    let mut maps = || {
        let (shift, bias) = (
            rng.random_range(1..width),
            Vec::from_iter((0..width).map(|_| rng.random_range(-1.0..1.0))),
        );
        let matrix = |entry: &mut dyn FnMut(usize, usize) -> f32| {
            Vec::from_iter(
                (0..width * width).map(|at| f16::from_f32(entry(at / width, at % width))),
            )
        };
        let spread = (width as f32).sqrt().recip();
        Matrices {
            analysis: (
                matrix(&mut |output, input| f32::from(input == (output + shift) % width)),
                bias.clone(),
            ),
            prediction: (matrix(&mut |_, _| rng.random_range(-spread..spread)), bias.clone()),
            synthesis: (
                matrix(&mut |output, input| f32::from(output == (input + shift) % width)),
                (0..width).map(|output| -bias[(output + width - shift) % width]).collect(),
            ),
        }
    };
    let layers = Vec::from_iter((0..LAYERS).map(|_| vec![maps(), maps()]));
    Codebook::parse(&to_file(&facts, &layers), Context::available(Precision::F32)[0]).unwrap()
}

fn start(codebook: &Codebook, content: Content, heads: Range<u32>, on_gpu: bool) -> (Engine, Pool) {
    let cell = 2 * codebook.facts().head_dim * content.element().1 as usize;
    let page = heads.len() * PAGE_TOKENS as usize * cell;
    let region = |layer: u32| {
        let region = Region::new(layer, "kv", cell)
            .at(0, (layer * PAGES) as usize * page)
            .pages(PAGES, page);
        region
            .tokens(PAGE_TOKENS, cell)
            .heads(heads.clone(), codebook.facts().kv_heads as u32, PAGE_TOKENS as usize * cell)
            .holds(content)
    };
    let (layout, mut config) =
        (Layout::new("model", "any", (0..LAYERS).map(region)).unwrap(), config(Transport::Tcp));
    config.codebook = Some(codebook.clone());
    let pool = if on_gpu {
        Pool::cuda(0, layout.pool_bytes(0))
    } else {
        Pool::private(layout.pool_bytes(0))
    }
    .unwrap();
    (Engine::new(config, layout, [pool.clone()]).unwrap(), pool)
}

fn write(pool: &Pool, content: Content, values: &[f32]) {
    let bytes = |&value: &f32| match content.element().0 {
        "float32" => value.to_le_bytes().to_vec(),
        "float16" => f16::from_f32(value).to_le_bytes().to_vec(),
        _ => bf16::from_f32(value).to_le_bytes().to_vec(),
    };
    pool.write(0, &Vec::from_iter(values.iter().flat_map(bytes))).unwrap();
}

/// It leaves zeros.
fn take(pool: &Pool, content: Content) -> Vec<f32> {
    let mut bytes = vec![0; pool.size()];
    pool.read(0, &mut bytes).unwrap();
    pool.write(0, &vec![0; pool.size()]).unwrap();
    match content.element().0 {
        "float32" => bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)).collect(),
        "float16" => bytes.as_chunks().0.iter().map(|&it| f16::from_le_bytes(it).into()).collect(),
        _ => bytes.as_chunks().0.iter().map(|&it| bf16::from_le_bytes(it).into()).collect(),
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_and_cpu_take_either_end_of_the_calibrated_codec() {
    let rng = &mut SmallRng::seed_from_u64(1);
    for (content, group_heads, head_dim, first_head, first_token) in [
        (Content::KeysAndValues, 2, 16, 0, 0),
        (Content::KeysAndValuesF16, 1, 80, 1, 53),
        (Content::KeyColumnsF32, 1, 16, 0, 0),
    ] {
        let (codebook, heads) = (codebook(group_heads, head_dim, rng), 2 * group_heads as u32);
        let senders = [false, true].map(|on_gpu| start(&codebook, content, 0..heads, on_gpu));
        let receivers =
            [false, true].map(|on_gpu| start(&codebook, content, first_head..heads, on_gpu));
        // Stretches that call for each kind of table, with escapes and values that must travel exactly.
        let mut values = vec![0.0; senders[0].1.size() / content.element().1 as usize];
        let stretch = values.len() / 15;
        for (stretch, scale) in
            values.chunks_mut(stretch).zip([0.01, 3.0, 0.1, 0.3].into_iter().cycle())
        {
            stretch.fill_with(|| {
                scale * rng.random_range(-1.0..1.0) * if rng.random_bool(1e-3) { 5.0 } else { 1.0 }
            });
            // Tokens then resemble each other, so a wrong search costs bytes.
            stretch.iter_mut().enumerate().for_each(|(at, it)| *it += (at % 4) as f32 - 1.5);
            for strange in [f32::NAN, f32::NEG_INFINITY, 40_000.0, 15.0] {
                stretch[rng.random_range(0..stretch.len())] = strange;
            }
        }
        senders.iter().for_each(|(_, pool)| write(pool, content, &values));
        let (count, mut sizes) = (PAGES - first_token / PAGE_TOKENS, Vec::new());
        for (from, to) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let ((sender, _), (receiver, pool)) = (&senders[from], &receivers[to]);
            let peer = receiver.connect(&sender.local_addr().to_string()).unwrap();
            let [(_, exact), (bytes, landed)] = [Codec::Raw, Codec::Calibrated].map(|codec| {
                let offer = sender.offer(Ticket::random(), [Pages::new(0..PAGES)]).unwrap();
                let pages = Pages::new(shuffled(PAGES, count as usize, 2))
                    .tokens(first_token..PAGE_TOKENS * PAGES);
                let pull = Pull::new([pages]).codec(codec).checksum(true);
                (
                    ended(&peer.pull(offer.ticket(), pull).unwrap()).unwrap().wire_bytes,
                    take(pool, content),
                )
            });
            let case = format!("{content:?}, from {from} to {to}");
            let mut squares = 0.0;
            for (exact, landed) in
                exact.iter().zip(&landed).filter(|it| it.0.to_bits() != it.1.to_bits())
            {
                // Rounding to a step, turned by RoPE, and then rounding to bf16.
                let error = (exact - landed).abs();
                assert!(
                    error < 0.85 * STEP + exact.abs().min(16.0) / 128.0,
                    "{case}: {landed} for {exact}"
                );
                squares += f64::from(error * error);
            }
            let error = (squares / landed.len() as f64).sqrt() / f64::from(STEP);
            assert!((0.27..0.31).contains(&error), "{case}: {error} steps");
            sizes.push(bytes);
        }
        assert!(sizes.iter().all(|&it| it.abs_diff(sizes[0]) < sizes[0] / 100), "{sizes:?}");
    }
}
