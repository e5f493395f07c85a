//! What a model keeps for a request, from `config.json`, as vLLM keeps it.
//!
//! Sizes are multiplied as `f64`. That is exact far beyond any real model, and a damaged config
//! overflows nothing.

mod attention;
mod dtype;
mod feed_forward;
mod indexer;
mod layers;
mod model_type;
mod part;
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
pub use part::{CellContent, Part, Span};

/// A model's cache, by kind of layer.
#[derive(Clone, Debug)]
pub struct Cache {
    /// Never empty. A layer may have several parts, or none.
    pub parts: Vec<Part>,
    /// How keys and values are stored. Never `Auto`.
    pub dtype: CacheDtype,
    /// The model's layers, with those that keep nothing.
    pub layer_count: usize,
    /// Where a server may keep another cache than this.
    pub notes: Vec<String>,
    work: Work,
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
        let stored = dtype.resolve(&mut fields, outer.as_mut())?;
        let mut cache = Self::read(&mut fields, stored)?;
        cache.notes.extend(dtype.other_layout(stored, &fields).map(Into::into));
        model_type::refuse_unknown_fields(&fields)?;
        cache.notes.extend(model_type::doubts(&fields));
        Ok(cache)
    }

    pub(crate) fn read(fields: &mut Fields, dtype: CacheDtype) -> Result<Self> {
        let layers = layers::read(fields)?;
        let hidden = fields.size("hidden_size")? as f64;
        let mut work = Work::new(feed_forward::weights(fields, &layers, hidden));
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
            kept.extend(recurrent::of_embeddings(fields, index)?);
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
        Ok(Self { parts, dtype, layer_count: layers.len(), notes: Vec::new(), work })
    }
}
