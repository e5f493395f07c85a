//! What a model keeps for a request, from `config.json`, as vLLM keeps it.
//!
//! Sizes are multiplied as `f64`. That is exact far beyond any real model, and a damaged config
//! overflows nothing.

mod attention;
mod dtype;
mod layers;
mod model_type;
mod recurrent;
mod work;

use serde_json::{Map, Value};

pub use dtype::CacheDtype;
pub(crate) use model_type::text_model;
pub(crate) use recurrent::{DELTA_NET, delta_net_shape};

use self::layers::Layer;
use self::work::Work;
use super::Fields;
use crate::Result;

/// A model's cache, by kind of layer.
#[derive(Clone, Debug)]
pub struct Cache {
    /// Never empty. A layer may have several parts, or none.
    pub parts: Vec<Part>,
    /// How keys and values are stored. Never `Auto`.
    pub dtype: CacheDtype,
    /// The model's layers, with those that keep nothing.
    pub layer_count: usize,
    work: Work,
}

/// Layers that keep the same thing in the same shape.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    /// What it is, such as `MLA latent`.
    pub name: &'static str,
    /// The layers' indices, rising.
    pub layers: Vec<usize>,
    /// KV heads; 1 for anything else.
    pub heads: u64,
    /// Of one head and token, keys and values together. Under [`Span::Fixed`], of a layer's state.
    pub cell_bytes: u64,
    /// The sum that gives `heads` times `cell_bytes`, in words.
    pub arithmetic: String,
    /// What a codec may do with it.
    pub content: CellContent,
    /// The tokens that it keeps.
    pub span: Span,
}

/// What a cell holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CellContent {
    /// A key and a value of equal length, in bf16.
    KeysAndValues,
    /// Any other vector in bf16, such as an MLA latent.
    Vector,
    /// Recurrent state or fp8, which no codec changes.
    Exact,
}

/// The cells that a part keeps of a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    /// One for each token.
    All,
    /// Those of the last so many tokens.
    Window(u64),
    /// Those of the current chunk, which is counted whole.
    Chunk(u64),
    /// One for each so many tokens.
    Every(u64),
    /// One, whatever the length.
    Fixed,
}

impl Span {
    /// The cells that a receiver lacks if it holds the first `cached` of `tokens`.
    pub fn cells(self, tokens: u64, cached: u64) -> u64 {
        match self {
            Self::All => tokens - cached,
            Self::Window(size) | Self::Chunk(size) => size.min(tokens - cached),
            Self::Every(ratio) => tokens / ratio - cached / ratio,
            Self::Fixed => 1,
        }
    }
}

impl Part {
    /// Of one layer, with no layer named yet. `bytes` is of one head.
    fn new(name: &'static str, span: Span, bytes: f64, arithmetic: String) -> Self {
        let (cell_bytes, content) = (bytes as u64, CellContent::Exact);
        Self { name, layers: Vec::new(), heads: 1, cell_bytes, arithmetic, content, span }
    }

    /// Of one cell in every head and layer.
    pub fn unit_bytes(&self) -> f64 {
        self.layers.len() as f64 * self.heads as f64 * self.cell_bytes as f64
    }

    /// How many times it crosses to a worker of so many tensor-parallel ranks. Ranks that share
    /// a head each need it whole, while recurrent state is split among them.
    pub fn copies(&self, ranks: u32) -> f64 {
        if self.span == Span::Fixed { 1.0 } else { (f64::from(ranks) / self.heads as f64).max(1.0) }
    }
}

impl Cache {
    /// The whole cache after a prompt of this length.
    pub fn bytes(&self, tokens: u64) -> u64 {
        let bytes = |part: &Part| part.unit_bytes() * part.span.cells(tokens, 0) as f64;
        self.parts.iter().map(bytes).sum::<f64>() as u64
    }

    /// What a token adds while no window is full.
    pub fn bytes_per_token(&self) -> u64 {
        let bytes = |part: &Part| match part.span {
            Span::Fixed => 0.0,
            Span::Every(ratio) => part.unit_bytes() / ratio as f64,
            _ => part.unit_bytes(),
        };
        self.parts.iter().map(bytes).sum::<f64>() as u64
    }

    /// An estimate of a prefill's FLOPs.
    pub fn prefill_flops(&self, tokens: u64) -> f64 {
        self.work.flops(tokens as f64)
    }

    pub(crate) fn from_json(json: Map<String, Value>, dtype: CacheDtype) -> Result<Self> {
        let (mut fields, mut outer) = text_model(Fields::new(json))?;
        let dtype = dtype.resolve(&mut fields, outer.as_mut())?;
        let cache = Self::read(&mut fields, dtype)?;
        model_type::refuse_unknown_fields(&fields)?;
        Ok(cache)
    }

    pub(crate) fn read(fields: &mut Fields, dtype: CacheDtype) -> Result<Self> {
        let layers = layers::read(fields)?;
        let mut work = Work::of_feed_forward(fields, &layers)?;
        let own_caches = layers.len().saturating_sub(fields.or("num_kv_shared_layers", 0)?);
        let mut attention = attention::Reader::new(fields, layers.len(), dtype)?;
        let mut parts: Vec<Part> = Vec::new();
        for (index, layer) in layers.iter().enumerate() {
            let mut kept = Vec::new();
            if let Layer::Attention(span) | Layer::Both(span) = *layer {
                kept = attention.layer(fields, index, span, &mut work)?;
            }
            if let Layer::Recurrent | Layer::Both(_) = layer {
                kept.push(recurrent::read(fields, &mut work)?);
            }
            for part in kept.into_iter().filter(|_| index < own_caches) {
                let same = |it: &Part| {
                    (it.name, it.span, &it.arithmetic) == (part.name, part.span, &part.arithmetic)
                };
                let at = parts.iter().position(same).unwrap_or_else(|| {
                    parts.push(part);
                    parts.len() - 1
                });
                parts[at].layers.push(index);
            }
        }
        if parts.is_empty() {
            return Err(fields.invalid("num_hidden_layers", "counts no layer that keeps a cache"));
        }
        Ok(Self { parts, dtype, layer_count: layers.len(), work })
    }
}
