//! The size of a model's cache and of its prefill, from `config.json` in any common dialect.
//!
//! Sizes are `f64`: they are exact far beyond any real model, and a damaged config overflows nothing.

use kvferry_codecs::Content;
use kvferry_codecs::calibrated::Facts;
use serde_json::{Map, Value};

const BF16: f64 = 2.0;
const F32: f64 = 4.0;
const MOST_LAYERS: f64 = 4096.0;
const MOST_SIZE: f64 = 16_777_216.0;
/// Fields that mark a cache which these sums would get wrong.
const UNSUPPORTED: [&str; 12] = [
    "hybrid_override_pattern",
    "layers_block_type",
    "attn_layer_period",
    "attn_layer_indices",
    "mamba_d_state",
    "state_size",
    "linear_attn_config",
    "attn_type_list",
    "num_kv_shared_layers",
    "index_head_dim",
    "global_head_dim",
    "is_encoder_decoder",
];

type Result<T> = std::result::Result<T, String>;

#[derive(Clone, Copy, PartialEq)]
enum Layer {
    Full,
    Window(f64),
    Recurrent,
}

pub(super) struct Shape {
    layers: Vec<Layer>,
    kv_heads: f64,
    /// What a codec sees of one head and token.
    pub content: Content,
    pub cell_bytes: usize,
    /// Of all recurrent layers.
    pub state_bytes: f64,
    /// The weights that one token passes through, in all layers.
    weights: f64,
    /// The multiply-adds of one query and key, in all heads of a layer.
    pair_cost: f64,
}

struct Fields(Map<String, Value>);

impl Fields {
    /// The first of these that is set.
    fn optional(&self, names: &[&str]) -> Result<Option<f64>> {
        let set = names
            .iter()
            .find_map(|name| Some((name, self.0.get(*name).filter(|it| !it.is_null())?)));
        let whole = |size: &f64| size.fract() == 0.0 && (0.0..=MOST_SIZE).contains(size);
        let read = |(name, value): (&&str, &Value)| {
            value
                .as_f64()
                .filter(whole)
                .ok_or(format!("`{name}` is no whole number up to {MOST_SIZE}"))
        };
        set.map(read).transpose()
    }

    fn positive(&self, names: &[&str]) -> Result<Option<f64>> {
        Ok(self.optional(names)?.filter(|&size| size > 0.0))
    }

    fn size(&self, names: &[&str]) -> Result<f64> {
        self.positive(names)?.ok_or(format!("it needs `{}`, above 0", names[0]))
    }

    fn is_on(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|value| !value.is_null() && *value != false && *value != 0)
    }

    fn model_type(&self) -> &str {
        self.0.get("model_type").and_then(Value::as_str).unwrap_or("")
    }
}

impl Shape {
    /// Whether it has the layers and heads that a codebook was fitted to.
    pub fn is_described_by(&self, facts: &Facts) -> bool {
        let layers = (0..).zip(&self.layers).filter(|it| *it.1 != Layer::Recurrent).map(|it| it.0);
        layers.eq(facts.layers.iter().map(|layer| layer.index))
            && self.kv_heads == facts.kv_heads as f64
            && self.content.head_dim(self.cell_bytes) == facts.head_dim
    }

    pub fn read(mut json: Map<String, Value>) -> Result<Self> {
        if let Some(Value::Object(text)) = json.remove("text_config") {
            json = text;
        }
        let fields = Fields(json);
        if let Some(name) = UNSUPPORTED.iter().find(|name| fields.is_on(name)) {
            return Err(format!("`{name}` changes the cache in a way that `plan` does not know"));
        }
        let layers = read_layers(&fields)?;
        let hidden = fields.size(&["hidden_size", "n_embd"])?;
        let heads = fields.size(&["num_attention_heads", "n_head"])?;
        let one_kv_head = fields.is_on("multi_query") && !fields.is_on("new_decoder_architecture");

        let (kv_heads, content, width, attention, pair_cost);
        if let Some(rank) = fields.positive(&["kv_lora_rank"])? {
            let (rope, nope) =
                (fields.size(&["qk_rope_head_dim"])?, fields.size(&["qk_nope_head_dim"])?);
            let (value, query) = (fields.size(&["v_head_dim"])?, heads * (nope + rope));
            let to_query = fields
                .positive(&["q_lora_rank"])?
                .map_or(hidden * query, |it| it * (hidden + query));
            (kv_heads, content, width) = (1.0, Content::Keys, rank + rope);
            attention = to_query + hidden * (width + heads * value) + rank * heads * (nope + value);
            pair_cost = query + heads * value;
        } else {
            let head = fields.positive(&["head_dim"])?.unwrap_or((hidden / heads).ceil());
            let stated = fields.positive(&["num_key_value_heads", "num_kv_heads"])?;
            kv_heads = if one_kv_head { 1.0 } else { stated.unwrap_or(heads) };
            (content, width) =
                (Content::KeysAndValues, head + fields.positive(&["v_head_dim"])?.unwrap_or(head));
            (attention, pair_cost) = (hidden * width * (heads + kv_heads), heads * width);
        }

        let recurrent = layers.iter().filter(|&&layer| layer == Layer::Recurrent).count() as f64;
        let (state, mixer) =
            if recurrent > 0.0 { read_delta_net(&fields, hidden)? } else { (0.0, 0.0) };
        let count = layers.len() as f64;
        let weights = (count - recurrent) * attention
            + recurrent * mixer
            + feed_forward(&fields, hidden, count)?;
        let (cell_bytes, state_bytes) = ((width * BF16) as usize, recurrent * state);
        Ok(Self { layers, kv_heads, content, cell_bytes, state_bytes, weights, pair_cost })
    }

    /// The tokens that each attention layer keeps.
    fn kept(&self, tokens: f64) -> impl Iterator<Item = f64> {
        self.layers.iter().filter_map(move |layer| match *layer {
            Layer::Full => Some(tokens),
            Layer::Window(window) => Some(tokens.min(window)),
            Layer::Recurrent => None,
        })
    }

    /// While no window is full.
    pub fn bytes_per_token(&self) -> f64 {
        self.cache_bytes(1)
    }

    pub fn cache_bytes(&self, tokens: u64) -> f64 {
        self.kept(tokens as f64).sum::<f64>() * self.kv_heads * self.cell_bytes as f64
    }

    pub fn prefill_flops(&self, tokens: u64) -> f64 {
        let tokens = tokens as f64;
        let pairs: f64 = self.kept(tokens).map(|kept| kept * (tokens - kept / 2.0)).sum();
        2.0 * (tokens * self.weights + pairs * self.pair_cost)
    }

    pub fn describe(&self) -> String {
        let values = self.cell_bytes as f64 / BF16;
        let mut parts = vec![match self.content {
            Content::Keys => format!("an MLA latent of {values}"),
            _ => format!("{} KV heads of {}", self.kv_heads, values / 2.0),
        }];
        let mut kinds: Vec<Layer> = Vec::new();
        for &layer in &self.layers {
            if !kinds.contains(&layer) {
                kinds.push(layer);
                let count = self.layers.iter().filter(|&&other| other == layer).count();
                parts.push(match layer {
                    Layer::Full => format!("{count} layers of full attention"),
                    Layer::Window(window) => format!("{count} layers with a window of {window}"),
                    Layer::Recurrent => format!("{count} recurrent layers"),
                });
            }
        }
        parts.join(", ") + ", in bf16"
    }
}

fn read_layers(fields: &Fields) -> Result<Vec<Layer>> {
    let count = fields.size(&["num_hidden_layers", "n_layer"])?;
    if count > MOST_LAYERS {
        return Err(format!("`num_hidden_layers` is above {MOST_LAYERS}"));
    }
    let layers = if let Some(names) = fields.0.get("layer_types").and_then(Value::as_array) {
        if names.len() != count as usize {
            return Err(format!("`layer_types` has {} entries for {count} layers", names.len()));
        }
        let layer = |name: &Value| match name.as_str() {
            Some("full_attention") => Ok(Layer::Full),
            Some("sliding_attention") => fields.size(&["sliding_window"]).map(Layer::Window),
            Some("chunked_attention") => fields.size(&["attention_chunk_size"]).map(Layer::Window),
            Some("linear_attention") => Ok(Layer::Recurrent),
            _ => Err(format!("`layer_types` holds {name}, which `plan` does not know")),
        };
        names.iter().map(layer).collect::<Result<_>>()?
    } else {
        implied_layers(fields, count as usize)?
    };
    if layers.iter().all(|&layer| layer == Layer::Recurrent) {
        return Err("no layer has a KV cache".into());
    }
    Ok(layers)
}

/// What `transformers` derives where a config has no `layer_types`.
fn implied_layers(fields: &Fields, count: usize) -> Result<Vec<Layer>> {
    let full_every = |period: f64, other| {
        (1..=count).map(|n| if n % period as usize == 0 { Layer::Full } else { other }).collect()
    };
    if fields.is_on("linear_num_value_heads") {
        let period = fields.positive(&["full_attention_interval"])?.unwrap_or(4.0);
        return Ok(full_every(period, Layer::Recurrent));
    }
    let opts_in =
        fields.0.contains_key("use_sliding_window") || fields.model_type().starts_with("qwen");
    let window = fields.positive(&["sliding_window"])?;
    let Some(window) = window.filter(|_| !opts_in || fields.is_on("use_sliding_window")) else {
        return Ok(vec![Layer::Full; count]);
    };
    let usual_period = match fields.model_type() {
        "gemma2" | "gpt_oss" => Some(2.0),
        "cohere2" => Some(4.0),
        "gemma3_text" => Some(6.0),
        _ => None,
    };
    if let Some(period) = fields.positive(&["sliding_window_pattern"])?.or(usual_period) {
        return Ok(full_every(period, Layer::Window(window)));
    }
    let first = fields.optional(&["max_window_layers"])?.unwrap_or(0.0) as usize;
    Ok((0..count).map(|at| if at < first { Layer::Full } else { Layer::Window(window) }).collect())
}

/// One gated delta net's bytes of state (f32, and bf16 for its convolution), and its weights.
fn read_delta_net(fields: &Fields, hidden: f64) -> Result<(f64, f64)> {
    let key = fields.size(&["linear_key_head_dim"])?;
    let values =
        fields.size(&["linear_num_value_heads"])? * fields.size(&["linear_value_head_dim"])?;
    let channels = 2.0 * fields.size(&["linear_num_key_heads"])? * key + values;
    let history = fields.size(&["linear_conv_kernel_dim"])? - 1.0;
    Ok((F32 * key * values + BF16 * history * channels, hidden * (channels + 2.0 * values)))
}

/// The weights that one token passes through, in the feed-forward blocks of all layers.
fn feed_forward(fields: &Fields, hidden: f64, layers: f64) -> Result<f64> {
    // Models that leave the size out have a plain block of two matrices, four times as wide.
    let dense = fields.positive(&["intermediate_size"])?.map_or(8.0 * hidden, |width| 3.0 * width);
    let Some(chosen) = fields.positive(&["num_experts_per_tok"])? else {
        return Ok(layers * hidden * dense);
    };
    let expert = fields.positive(&["moe_intermediate_size"])?.map_or(dense, |width| 3.0 * width);
    let shared = fields.optional(&["n_shared_experts"])?.unwrap_or(0.0) * expert
        + 3.0 * fields.optional(&["shared_expert_intermediate_size"])?.unwrap_or(0.0);
    let leading = fields.optional(&["first_k_dense_replace"])?.unwrap_or(0.0).min(layers);
    Ok(hidden * (leading * dense + (layers - leading) * (chosen * expert + shared)))
}
