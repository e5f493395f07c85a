//! A folder with a tiny seeded model, whose tokens are single characters, and a text.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use fastrand::Rng;
use serde_json::{Map, Value, json};

pub const LAYERS: usize = 3;
pub const HEADS: usize = 4;
const HIDDEN: usize = 64;
const VOCABULARY: usize = 128;

pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self::with_query_gain(1.0)
    }

    /// The gain scales every query weight: zero makes attention uniform.
    pub fn with_query_gain(gain: f32) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::create_dir(folder.path("model")).unwrap();
        let config = json!({
            "model_type": "mistral", "sliding_window": null, "num_hidden_layers": LAYERS,
            "hidden_size": HIDDEN, "intermediate_size": HIDDEN, "vocab_size": VOCABULARY,
            "num_attention_heads": HEADS, "num_key_value_heads": HEADS / 2,
            "max_position_embeddings": 4096, "tie_word_embeddings": true,
        });
        let vocab: Map<_, _> =
            (0..VOCABULARY as u8).map(|id| (char::from(id).to_string(), json!(id))).collect();
        let model = json!({"type": "BPE", "vocab": vocab, "merges": [], "unk_token": "?"});
        let template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}";
        folder.write("model/config.json", config.to_string());
        folder.write("model/tokenizer.json", json!({"version": "1.0", "model": model}).to_string());
        folder.write("model/chat_template.jinja", template);
        folder.write("model/model.safetensors", weights(gain));
        folder.write("text.txt", text(0));
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    pub fn configure(&self, field: &str, value: Value) {
        let mut config = self.json("model/config.json");
        config[field] = value;
        self.write("model/config.json", config.to_string());
    }

    /// `kvferry` with these space-separated arguments, in this folder.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kvferry"));
        command.args(arguments.split_whitespace()).current_dir(self.0.path()).stdin(Stdio::null());
        command
    }

    /// `kvferry profile`, with each required flag that `flags` leaves out.
    pub fn profile_command(&self, flags: &str) -> Command {
        let mut command = self.command(&format!("profile {flags}"));
        let required =
            [["--model", "model"], ["--text", "text.txt"], ["--ctx", "200"], ["--out", "out.json"]];
        let given = |flag| flags.split_whitespace().any(|word| word == flag);
        command.args(required.into_iter().filter(|[flag, _]| !given(*flag)).flatten());
        command
    }

    /// The profile that a successful run wrote to `out.json`, and what it said on stderr.
    pub fn profile(&self, flags: &str) -> (Value, String) {
        let output = succeed(&mut self.profile_command(flags));
        (self.json("out.json"), String::from_utf8(output.stderr).unwrap())
    }
}

pub fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output
}

/// 3,000 seeded characters, in lines.
pub fn text(seed: u64) -> String {
    let (mut random, letters) = (Rng::with_seed(seed), b"abcdefghijklmnopqrst   \n");
    (0..3000).map(|_| char::from(letters[random.usize(..letters.len())])).collect()
}

/// A profile without the keys that depend on the run rather than on the model and the tokens.
pub fn measurements(mut profile: Value) -> Value {
    for key in ["corpus", "prefill_s", "load_s", "peak_alloc_MiB", "peak_reserved_MiB", "threads"] {
        profile.as_object_mut().unwrap().remove(key).unwrap();
    }
    profile
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn weights(query_gain: f32) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    let mut random = Rng::with_seed(1);
    let mut add = |name: String, shape: &[usize], gain: f32| {
        let start = data.len();
        for _ in 0..shape.iter().product() {
            data.extend((gain * (2.0 * random.f32() - 1.0)).to_le_bytes());
        }
        let entry = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
        header.insert(format!("model.{name}.weight"), entry);
    };
    add("embed_tokens".into(), &[VOCABULARY, HIDDEN], 1.0);
    add("norm".into(), &[HIDDEN], 1.0);
    for layer in 0..LAYERS {
        let name = |part| format!("layers.{layer}.{part}");
        for norm in ["input_layernorm", "post_attention_layernorm"] {
            add(name(norm), &[HIDDEN], 2.0);
        }
        add(name("self_attn.q_proj"), &[HIDDEN, HIDDEN], 0.4 * query_gain);
        for half in ["self_attn.k_proj", "self_attn.v_proj"] {
            add(name(half), &[HIDDEN / 2, HIDDEN], 0.2);
        }
        for square in ["self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"] {
            add(name(square), &[HIDDEN, HIDDEN], 0.2);
        }
    }
    let header = Value::Object(header).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}
