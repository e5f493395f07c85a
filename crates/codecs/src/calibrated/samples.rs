//! A seeded codebook that was fitted to nothing, for tests and the fuzz target.

use std::sync::LazyLock;

use half::f16;
use kvferry_kernels::{Context, Precision};

use super::{Block, Chain, Codebook, Facts, LayerFacts, Matrices, Rope, to_file};

/// A file for `[layers, KV heads, heads in a group, channels in a head]`. Its analysis only shifts
/// the channels along, so no value, RoPE aside, is off by more than 0.6 steps.
pub fn file([layers, kv_heads, group_heads, head_dim]: [usize; 4], step: f32) -> Vec<u8> {
    let width = 2 * group_heads * head_dim;
    let map = |entry: &dyn Fn(usize, usize) -> f32| {
        let matrix = (0..width * width).map(|at| f16::from_f32(entry(at / width, at % width)));
        (matrix.collect(), vec![0.0; width])
    };
    let noise = |at: usize| (at.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as f32 / 255.0 - 0.5;
    let matrices = Matrices {
        analysis: map(&|output, input| f32::from(input == (output + 1) % width)),
        prediction: map(&|output, input| {
            0.9 * f32::from(output == input) + noise((output * width + input).pow(2)) / width as f32
        }),
        synthesis: map(&|output, input| f32::from(output == (input + 1) % width)),
    };
    let frequencies = Vec::from_iter((0..head_dim / 2).map(|pair| 0.8f32.powi(pair as i32)));
    let layer = |index: u32| LayerFacts {
        index,
        after: index.checked_sub(1),
        rope: Rope { frequencies: frequencies.clone(), ..Rope::default() },
        units: [1.0; 2],
    };
    let facts = Facts {
        model: "sample".into(),
        weights: "none".into(),
        kv_heads,
        head_dim,
        group_heads,
        step,
        ratio: 1.0,
        mean_kl: 0.0,
        layers: (0..layers as u32).map(layer).collect(),
    };
    to_file(&facts, &vec![vec![matrices; kv_heads / group_heads]; layers])
}

/// Like [`file`], opened.
pub fn codebook(shape: [usize; 4], step: f32) -> Codebook {
    let context = Context::available(Precision::F32)[0];
    Codebook::parse(&file(shape, step), context).expect("it was just written")
}

/// Decodes any bytes as one layer of 12 tokens, behind a checksum that fits. True if they are valid.
pub fn feed(input: &[u8]) -> bool {
    static CODEBOOK: LazyLock<Codebook> = LazyLock::new(|| codebook([1, 2, 1, 16], 0.5));
    let coded = [input, &crc_fast::crc32_iscsi(input).to_le_bytes()].concat();
    let block = Block { tokens: 0..12, heads: 0..2, prompt_tokens: 24, written: 12, step: 0.5 };
    Chain::default().decode(CODEBOOK.layer(0).expect("it has this layer"), &block, &coded).is_ok()
}
