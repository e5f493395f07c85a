//! What `config.json` says about a model, in terms that all architectures share.

mod cache;
mod cost;
mod delta_net;
mod fields;
mod rope;

pub(crate) use cache::text_model;

use serde_json::json;

pub(crate) use cache::delta_net_shape;
pub use cache::{Cache, CacheDtype, CellContent, Part, Span};
pub(crate) use fields::Fields;
pub(crate) use rope::Rope;

use crate::{Error, Result};
pub(crate) use delta_net::DeltaNetShape;

/// How a layer mixes tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerKind {
    /// Softmax attention, with a KV cache.
    Attention {
        /// With a sliding window, a query sees this many keys, its own among them.
        window: Option<usize>,
    },
    /// A gated delta net, with a state of fixed size.
    DeltaNet,
}

/// A model's shape and arithmetic.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// Every layer, in order.
    pub layers: Vec<LayerKind>,
    /// Width of the residual stream.
    pub hidden_size: usize,
    /// Query heads of an attention layer.
    pub heads: usize,
    /// KV heads of an attention layer. Query head `h` uses KV head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    /// Elements in one head.
    pub head_dim: usize,
    /// Rows of the embedding table.
    pub vocab_size: usize,
    /// Whether the checkpoint is already quantised to NF4.
    pub prequantised: bool,
    pub(crate) intermediate_size: usize,
    pub(crate) norm_eps: f32,
    /// Added to every RMSNorm weight: 1 where the checkpoint stores them centred on zero.
    pub(crate) norm_offset: f32,
    pub(crate) qk_norm: bool,
    /// `q_proj` gives each head a gate beside its query.
    pub(crate) attention_gate: bool,
    pub(crate) bias: Biases,
    pub(crate) rope: Rope,
    pub(crate) experts: Option<Experts>,
    pub(crate) delta_net: DeltaNetShape,
    pub(crate) tied_embeddings: bool,
}

/// Which projections have a bias.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Biases {
    pub(crate) qkv: bool,
    pub(crate) output: bool,
    pub(crate) mlp: bool,
}

/// A mixture of experts in place of the feed-forward block.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Experts {
    pub(crate) count: usize,
    pub(crate) per_token: usize,
    pub(crate) intermediate_size: usize,
    /// The chosen experts' weights are rescaled to sum to one.
    pub(crate) renormalise: bool,
    /// The layers that have experts; the others are dense.
    pub(crate) layers: Vec<usize>,
}

/// What `transformers` assumes for an architecture's RoPE where a config is silent.
pub(crate) struct Defaults {
    pub(crate) max_positions: usize,
    /// `None`: the whole head rotates, and the config cannot change that.
    pub(crate) partial_rotary: Option<f64>,
}

impl Config {
    /// What the scores `q·k` are multiplied by.
    pub fn scale(&self) -> f64 {
        (self.head_dim as f64).powf(-0.5)
    }

    /// The longest context that the model is meant for, RoPE scaling included.
    pub fn max_positions(&self) -> usize {
        self.rope.max_positions
    }

    /// RoPE's radians a position. Pair `i` is channels `i` and `i + len` of a head.
    pub fn rope_frequencies(&self) -> &[f32] {
        &self.rope.frequencies
    }

    /// Indices of the layers that have a KV cache. Never empty.
    pub fn kv_layers(&self) -> Vec<usize> {
        (0..self.layers.len()).filter(|&layer| self.layers[layer] != LayerKind::DeltaNet).collect()
    }

    /// Elements in the two parts of a layer's [`crate::LayerCache`] after `tokens` tokens.
    pub fn cache_lengths(&self, layer: usize, tokens: usize) -> [usize; 2] {
        match self.layers[layer] {
            LayerKind::Attention { .. } => [tokens * self.kv_width(); 2],
            LayerKind::DeltaNet => self.delta_net.state_lengths(),
        }
    }

    /// Where in the layer the observed queries are taken: a profile's `Q_is`.
    pub fn query_description(&self) -> String {
        let norm = if self.qk_norm { "post q_norm, " } else { "" };
        let share = (2 * self.rope.frequencies.len()) as f64 / self.head_dim as f64;
        let partial =
            if share < 1.0 { format!(" (partial rotary {share})") } else { String::new() };
        format!("{norm}post RoPE{partial}, pre-scale")
    }

    /// A plain decoder with the layers that its cache has, which an architecture then adjusts.
    /// Any field about windows or recurrent layers stays unread, until the architecture owns it.
    pub(crate) fn read_common(fields: &mut Fields, defaults: &Defaults) -> Result<Self> {
        let (layers, kv_heads, head_dim) =
            runnable_layers(&Cache::read(&mut fields.clone(), CacheDtype::Bf16)?)?;
        fields.ignore(&["num_hidden_layers", "layer_types", "num_key_value_heads", "head_dim"]);
        let (hidden_size, heads) =
            (fields.size("hidden_size")?, fields.size("num_attention_heads")?);
        let max_positions = fields.size_or("max_position_embeddings", defaults.max_positions)?;
        fields.only("hidden_act", &[json!("silu"), json!("swish")])?;
        fields.only("is_causal", &[json!(true)])?;
        Ok(Self {
            layers,
            hidden_size,
            heads,
            kv_heads,
            head_dim,
            vocab_size: fields.size("vocab_size")?,
            prequantised: false,
            intermediate_size: fields.size("intermediate_size")?,
            norm_eps: fields.optional_positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            norm_offset: 0.0,
            qk_norm: false,
            attention_gate: false,
            bias: Biases::default(),
            rope: Rope::read(fields, head_dim, max_positions, defaults.partial_rotary)?,
            experts: None,
            delta_net: DeltaNetShape::default(),
            tied_embeddings: fields.or("tie_word_embeddings", false)?,
        })
    }

    /// Reads `attention_bias`, which covers all four projections of an attention block.
    pub(crate) fn read_attention_bias(&mut self, fields: &mut Fields) -> Result<()> {
        self.bias.qkv = fields.or("attention_bias", false)?;
        self.bias.output = self.bias.qkv;
        Ok(())
    }

    pub(crate) fn experts_of(&self, layer: usize) -> Option<&Experts> {
        self.experts.as_ref().filter(|experts| experts.layers.contains(&layer))
    }

    pub(crate) fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    pub(crate) fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }
}

/// Each layer's kind, and the KV heads and head size that all attention layers must share.
fn runnable_layers(cache: &Cache) -> Result<(Vec<LayerKind>, usize, usize)> {
    let refused = |what: &str| {
        Error::Unsupported(format!(
            "config.json describes {what}, which the forward pass does not support"
        ))
    };
    let first = cache.parts.iter().find(|part| part.span != Span::Fixed);
    let first = first
        .ok_or_else(|| refused("`layer_types` with no attention layer, and so no KV cache"))?;
    let mut layers = vec![None; cache.layer_count];
    for part in &cache.parts {
        let alike =
            part.content == CellContent::KeysAndValues && part.arithmetic == first.arithmetic;
        let kind = match part.span {
            Span::All if alike => LayerKind::Attention { window: None },
            Span::Window(size) if alike => LayerKind::Attention { window: Some(size as usize) },
            Span::Fixed if part.name == cache::DELTA_NET => LayerKind::DeltaNet,
            span => {
                return Err(refused(&format!("{} of {} ({span:?})", part.name, part.arithmetic)));
            }
        };
        part.layers.iter().for_each(|&layer| layers[layer] = Some(kind));
    }
    let layers: Option<_> = layers.into_iter().collect();
    let layers = layers.ok_or_else(|| refused("layers without a cache of their own"))?;
    Ok((layers, first.heads as usize, first.cell_bytes as usize / 4))
}
