//! Every architecture against `transformers`, on the cases of `tests/reference/seeded_models.py`.

use std::collections::BTreeMap;

use kvferry_kernels::Precision;
use kvferry_model::{Config, Decoder, Model, Options};
use safetensors::SafeTensors;

use crate::support::{
    Layer, Recording, caches, decode, largest_difference, open, options, python_output,
};

/// The largest difference allowed in one attention weight, in f32 and in 16 bits.
const EXACT: f32 = 2e-5;
const ROUNDED: f32 = 2e-2;
/// The largest difference allowed in one logit, in f32. A cached value that lies between two
/// bf16 values may round either way.
const LOGITS: f32 = 3e-3;
/// Where the reference's `continued` logits start: the cache before is rounded to bf16.
const PROMPT: usize = 250;

struct Case {
    name: &'static str,
    model: Model,
    reference: BTreeMap<String, Vec<f32>>,
    tokens: Vec<u32>,
    positions: Vec<usize>,
}

impl Case {
    fn load(name: &'static str) -> Self {
        let folder = python_output("seeded_models.py").join(name);
        let bytes = std::fs::read(folder.join("reference.safetensors")).unwrap();
        let floats =
            |data: &[u8]| data.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        let reference: BTreeMap<_, Vec<f32>> =
            tensors.iter().map(|(name, tensor)| (name.to_owned(), floats(tensor.data()))).collect();
        Self {
            name,
            model: open(&folder).unwrap_or_else(|error| panic!("{name}: {error}")),
            tokens: reference["tokens"].iter().map(|&token| token as u32).collect(),
            positions: reference["positions"].iter().map(|&position| position as usize).collect(),
            reference,
        }
    }

    fn options(&self, precision: Precision, chunk: usize) -> Options {
        Options { nf4: self.name.ends_with("as_nf4"), ..options(precision, chunk) }
    }

    /// The largest difference from the reference, over all rows of all layers.
    fn row_error(&self, options: &Options) -> f32 {
        let seen =
            Recording::of(&self.model, &self.tokens, &self.positions, options).unwrap().layers;
        assert_eq!(
            seen.len(),
            self.reference.keys().filter(|key| key.starts_with("rows.")).count()
        );
        let error = |layer: &Layer| {
            let rows = attention_rows(self.model.config(), layer, &self.positions);
            largest_difference(&rows, &self.reference[&format!("rows.{}", layer.index)])
        };
        seen.iter().map(error).max_by(f32::total_cmp).unwrap()
    }

    /// The largest difference in a logit: of the whole text in one decoder, and after a handoff.
    fn logit_errors(&self) -> [f32; 2] {
        let options = self.options(Precision::F32, 128);
        let mut decoder = Decoder::load(&self.model, &options).unwrap();
        let whole = decoder.forward(&self.tokens).unwrap();
        let (prompt, rest) = self.tokens.split_at(PROMPT);
        let continued = decode(&mut decoder, &caches(&self.model, prompt, &options), rest, 1);
        [(whole, "logits"), (continued, "continued")]
            .map(|(logits, name)| largest_difference(&logits, &self.reference[name]))
    }
}

/// `[positions, heads, keys]`.
fn attention_rows(config: &Config, layer: &Layer, positions: &[usize]) -> Vec<f32> {
    let (dim, group) = (config.head_dim, config.heads / config.kv_heads);
    let mut rows = Vec::new();
    for (row, query) in layer.queries.chunks(dim).enumerate() {
        let (position, kv_head) = (positions[row / config.heads], row % config.heads / group);
        let visible =
            layer.window.map_or(0, |window| (position + 1).saturating_sub(window))..=position;
        let weight = |(index, key): (usize, &[f32])| {
            let score: f32 = query.iter().zip(key).map(|(q, k)| q * k).sum();
            if visible.contains(&index) { (f64::from(score) * config.scale()).exp() } else { 0.0 }
        };
        let keys = layer.keys.chunks(dim).skip(kv_head).step_by(config.kv_heads);
        let weights: Vec<f64> = keys.enumerate().map(weight).collect();
        let total: f64 = weights.iter().sum();
        rows.extend(weights.iter().map(|weight| (weight / total) as f32));
    }
    rows
}

fn agrees(names: &[&'static str]) {
    for name in names {
        let case = Case::load(name);
        let mut runs = vec![(Precision::F32, 1024, EXACT), (Precision::F32, 53, EXACT)];
        // Rounding can send a token to another expert, which no tolerance covers.
        if !name.contains("moe") {
            runs.push((Precision::Bf16, 128, ROUNDED));
        }
        for (precision, chunk, tolerance) in runs {
            let error = case.row_error(&case.options(precision, chunk));
            println!("{name}, {precision:?}, chunks of {chunk}: rows within {error:.1e}");
            assert!(error < tolerance, "{name}, {precision:?}, chunks of {chunk}: off by {error}");
        }
        let errors = case.logit_errors();
        println!("{name}: logits within {errors:?}");
        assert!(errors.iter().all(|&error| error < LOGITS), "{name}: logits off by {errors:?}");
    }
}

macro_rules! cases {
    ($($test:ident: [$($name:literal),+ $(,)?],)+) => {$(
        #[test]
        #[ignore = "needs the Python reference environment"]
        fn $test() {
            agrees(&[$($name),+]);
        }
    )+};
}

cases! {
    python_llama: ["llama", "llama_biases", "llama_bf16_sharded", "llama_f16"],
    python_rope_scaling: ["rope_llama3", "rope_yarn", "rope_yarn_tuned", "rope_linear"],
    python_rope_scaling_in_the_old_spelling: [
        "rope_llama3_old", "rope_yarn_old", "rope_yarn_tuned_old", "rope_linear_old",
    ],
    python_mistral: ["mistral", "mistral_window"],
    python_qwen2: ["qwen2", "qwen2_window", "qwen2_window_old"],
    python_qwen3: ["qwen3", "qwen3_window"],
    python_qwen3_moe: ["qwen3_moe", "qwen3_moe_mixed", "qwen3_moe_stacked"],
    python_qwen3_5: ["qwen3_5", "qwen3_5_biases", "qwen3_5_yarn"],
    python_qwen3_5_under_either_name_with_or_without_its_prefix: [
        "qwen3_5_unprefixed", "qwen3_5_text", "qwen3_5_text_prefixed",
    ],
    python_nf4_on_load: ["llama_bf16_sharded_as_nf4", "qwen3_moe_as_nf4", "qwen3_5_as_nf4"],
    python_stored_nf4: [
        "llama_bf16_sharded_stored_nf4", "qwen3_moe_stored_nf4", "qwen3_5_stored_nf4",
    ],
    python_stored_nf4_with_double_quantisation: [
        "llama_bf16_sharded_stored_double_nf4", "qwen3_moe_stored_double_nf4",
        "qwen3_5_stored_double_nf4",
    ],
}

#[test]
#[ignore = "needs the Python reference environment"]
fn python_reference_tells_nf4_from_exact_weights() {
    let error = Case::load("qwen3_5_as_nf4").row_error(&options(Precision::F32, 1024));
    assert!(error > 1000.0 * EXACT, "{error}");
}
