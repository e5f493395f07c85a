//! Tiny random checkpoints that need no Python.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use kvferry_model::{Model, Result};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::support::open;

const HIDDEN: usize = 32;
pub const VOCABULARY: usize = 50;

pub fn tokens(count: u32) -> Vec<u32> {
    (0..count).map(|index| (index * index + 3 * index) % VOCABULARY as u32).collect()
}

pub struct Fixture {
    pub config: Value,
    /// Shapes by name. The values follow from the name.
    pub tensors: BTreeMap<String, Vec<usize>>,
}

impl Fixture {
    pub fn llama() -> Self {
        let mut this = Self::without_mixers("llama");
        (0..4).for_each(|layer| this.add_attention(layer, HIDDEN));
        this
    }

    /// Delta nets in layers 0 and 2, attention in 1 and 3.
    pub fn qwen3_5() -> Self {
        let mut this = Self::without_mixers("qwen3_5_text").with(json!({
            "full_attention_interval": 2, "head_dim": 8, "linear_num_key_heads": 1,
            "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
        }));
        for layer in [0, 2] {
            for (name, rows) in [("qkv", 32), ("z", 16), ("a", 2), ("b", 2)] {
                this.add(layer, &format!("linear_attn.in_proj_{name}.weight"), &[rows, HIDDEN]);
            }
            this.add(layer, "linear_attn.out_proj.weight", &[HIDDEN, 16]);
            this.add(layer, "linear_attn.conv1d.weight", &[32, 1, 4]);
            this.add(layer, "linear_attn.A_log", &[2]);
            this.add(layer, "linear_attn.dt_bias", &[2]);
            this.add(layer, "linear_attn.norm.weight", &[8]);
            this.add_attention(layer + 1, 2 * HIDDEN);
            this.add(layer + 1, "self_attn.q_norm.weight", &[8]);
            this.add(layer + 1, "self_attn.k_norm.weight", &[8]);
        }
        this
    }

    /// Sets the config's `fields`.
    pub fn with(mut self, fields: Value) -> Self {
        self.config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self
    }

    pub fn add(&mut self, layer: usize, name: &str, shape: &[usize]) {
        self.tensors.insert(format!("model.layers.{layer}.{name}"), shape.to_vec());
    }

    pub fn write(&self) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        self.write_weights(&folder.path().join("model.safetensors"));
        folder
    }

    /// The open files outlive the folder.
    pub fn open(&self) -> Result<Model> {
        open(self.write().path())
    }

    pub fn write_weights(&self, path: &Path) {
        let (mut header, mut data) = (Map::new(), Vec::new());
        for (name, shape) in &self.tensors {
            let seed = name.bytes().fold(0_u64, |seed, byte| seed.rotate_left(5) ^ u64::from(byte));
            let (mut rng, start) = (SmallRng::seed_from_u64(seed), data.len());
            for _ in 0..shape.iter().product() {
                data.extend(rng.random_range(-0.5_f32..0.5).to_le_bytes());
            }
            let entry =
                json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
            header.insert(name.clone(), entry);
        }
        let header = serde_json::to_vec(&header).unwrap();
        fs::write(path, [&(header.len() as u64).to_le_bytes(), &header[..], &data].concat())
            .unwrap();
    }

    fn without_mixers(model_type: &str) -> Self {
        let config = json!({
            "model_type": model_type, "num_hidden_layers": 4, "hidden_size": HIDDEN,
            "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2,
            "vocab_size": VOCABULARY, "tie_word_embeddings": true,
        });
        let tensors = BTreeMap::from([
            ("model.embed_tokens.weight".to_owned(), vec![VOCABULARY, HIDDEN]),
            ("model.norm.weight".to_owned(), vec![HIDDEN]),
        ]);
        let mut this = Self { config, tensors };
        for layer in 0..4 {
            this.add(layer, "input_layernorm.weight", &[HIDDEN]);
            this.add(layer, "post_attention_layernorm.weight", &[HIDDEN]);
            this.add(layer, "mlp.gate_proj.weight", &[48, HIDDEN]);
            this.add(layer, "mlp.up_proj.weight", &[48, HIDDEN]);
            this.add(layer, "mlp.down_proj.weight", &[HIDDEN, 48]);
        }
        this
    }

    fn add_attention(&mut self, layer: usize, query_rows: usize) {
        for (name, rows) in [("q", query_rows), ("k", 16), ("v", 16), ("o", HIDDEN)] {
            self.add(layer, &format!("self_attn.{name}_proj.weight"), &[rows, HIDDEN]);
        }
    }
}
