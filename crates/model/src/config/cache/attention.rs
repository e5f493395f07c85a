//! What an attention layer keeps: heads of keys and values, or a latent and its indexer's keys.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{CacheDtype, CellContent, Part, Span, Work, model_type};
use crate::Result;
use crate::config::Fields;

/// fp8 numbers share an f32 scale in blocks of this many.
const SCALED_TOGETHER: f64 = 128.0;

/// Holds the fields that have an entry for each layer.
pub(super) struct Reader {
    dtype: CacheDtype,
    /// Nemotron-NAS's `block_configs`.
    blocks: Vec<Fields>,
    /// `per_layer_config`.
    overrides: Option<BTreeMap<usize, Fields>>,
    /// DeepSeek-V4's `compress_ratios`.
    ratios: Vec<u64>,
    /// Whether each layer has a sparse indexer of its own.
    indexed: Vec<bool>,
}

impl Reader {
    pub fn new(fields: &mut Fields, count: usize, dtype: CacheDtype) -> Result<Self> {
        let blocks = fields.optional_for_each_layer("block_configs", count)?.into_iter().flatten();
        let blocks = blocks.map(|block| fields.nested("block_configs", block)).collect();
        let overrides = fields.optional::<BTreeMap<String, _>>("per_layer_config")?.map(|layers| {
            let entry = |(index, layer): (String, _)| match index.parse() {
                Ok(index) => Ok((index, fields.nested("per_layer_config", layer))),
                Err(_) => Err(fields.invalid("per_layer_config", "must be keyed by layer index")),
            };
            layers.into_iter().map(entry).collect::<Result<_>>()
        });
        let ratios = fields.optional_for_each_layer("compress_ratios", count)?.unwrap_or_default();
        let (overrides, indexed) = (overrides.transpose()?, indexed_layers(fields, count)?);
        Ok(Self { dtype, blocks, overrides, ratios, indexed })
    }

    pub fn layer(
        &mut self,
        fields: &mut Fields,
        index: usize,
        span: Span,
        work: &mut Work,
    ) -> Result<Vec<Part>> {
        if let Some(&ratio) = self.ratios.get(index) {
            self.compressed(fields, ratio, span, work)
        } else if fields.optional_size("kv_lora_rank")?.is_some() {
            self.latent(fields, self.indexed[index], span, work)
        } else {
            Ok(self.heads(fields, index, span, work)?.into_iter().collect())
        }
    }

    fn has_scales(&self) -> bool {
        matches!(self.dtype, CacheDtype::Fp8 | CacheDtype::Fp8E5m2)
    }

    fn plain(&self, name: &'static str, span: Span, numbers: f64, words: String) -> Part {
        let size = self.dtype.bytes();
        let content = if size == 2.0 { CellContent::Vector } else { CellContent::Fp8 };
        Part { content, ..Part::new(name, span, numbers * size, format!("{words} x {size} B")) }
    }

    /// `None` if the layer's attention was removed.
    fn heads(
        &mut self,
        fields: &mut Fields,
        index: usize,
        span: Span,
        work: &mut Work,
    ) -> Result<Option<Part>> {
        let (hidden, heads) = (fields.size("hidden_size")?, fields.size("num_attention_heads")?);
        let mut kv_heads = fields.size_or("num_key_value_heads", heads)?;
        if fields.or("multi_query", false)? && !fields.or("new_decoder_architecture", false)? {
            kv_heads = 1;
        }
        fields.ignore(&["num_attention_heads_per_layer"]);
        let mut key = fields.size_or("head_dim", hidden / heads)?;
        let mut value = fields.optional_size("v_head_dim")?;
        fields.ignore_if(&["attention_head_dim", "kv_channels"], |it| it == key);

        let model_type = fields.or("model_type", String::new())?;
        if model_type == "mimo_v2_flash" && span != Span::All {
            fields.ignore(&["swa_num_attention_heads"]);
            kv_heads = fields.size_or("swa_num_key_value_heads", 2 * kv_heads)?;
            key = fields.size_or("swa_head_dim", key)?;
            value = fields.optional_size("swa_v_head_dim")?.or(value);
        }
        if model_type.starts_with("gemma4") {
            // Values that are made from the keys are still stored apart, without RoPE.
            let fewer = fields.or("attention_k_eq_v", false)?;
            let fewer = fields.optional_size("num_global_key_value_heads")?.filter(|_| fewer);
            let wider = fields.size_or("global_head_dim", 512)?;
            if span == Span::All && self.overrides.is_none() {
                (kv_heads, key) = (fewer.unwrap_or(kv_heads), wider);
            }
        }
        if let Some(own) = self.overrides.as_mut().and_then(|layers| layers.get_mut(&index)) {
            kv_heads = own.size_or("num_key_value_heads", kv_heads)?;
            key = own.size_or("head_dim", key)?;
            own.ignore(&["num_attention_heads"]);
            model_type::refuse_unknown_fields(own)?;
        }
        if let Some(block) = self.blocks.get_mut(index) {
            let own = block.required("attention")?;
            let mut own = block.nested("attention", own);
            if own.or("no_op", false)? || own.or("replace_with_linear", false)? {
                return Ok(None);
            }
            kv_heads = heads / own.size("n_heads_in_group")?;
            model_type::refuse_unknown_fields(&own)?;
        }
        if !heads.is_multiple_of(kv_heads) {
            let problem = format!("is {kv_heads}, which does not divide the {heads} query heads");
            return Err(fields.invalid("num_key_value_heads", &problem));
        }
        if key == 0 {
            return Err(fields.invalid("num_attention_heads", "is above `hidden_size`"));
        }

        let value = value.unwrap_or(key);
        let width = (key + value) as f64;
        work.weights += hidden as f64 * width * (heads + kv_heads) as f64;
        work.attends(span, heads as f64 * width);
        let words = format!("{kv_heads} heads x ({key} + {value})");
        let mut part =
            Part { heads: kv_heads as u64, ..self.plain("keys and values", span, width, words) };
        if key == value && part.content == CellContent::Vector {
            part.content = CellContent::KeysAndValues;
        }
        Ok(Some(part))
    }

    /// Multi-head latent attention.
    fn latent(
        &self,
        fields: &mut Fields,
        indexed: bool,
        span: Span,
        work: &mut Work,
    ) -> Result<Vec<Part>> {
        fields.ignore(&["num_key_value_heads", "head_dim", "qk_head_dim", "mla_use_nope"]);
        let [hidden, heads] = fields.reals(["hidden_size", "num_attention_heads"])?;
        let [rank, rope, nope] =
            fields.reals(["kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"])?;
        let value = fields.optional_size("v_head_dim")?.map_or(hidden / heads, |it| it as f64);
        let query = heads * (nope + rope);
        let through: f64 = fields.or("q_lora_rank", 0.0)?;
        work.weights += if through > 0.0 { through * (hidden + query) } else { hidden * query };
        work.weights += hidden * (rank + rope + heads * value) + rank * heads * (nope + value);

        let chosen = fields.optional_size("index_topk")?;
        work.attends(chosen.map_or(span, |it| Span::Window(it as u64)), query + heads * value);
        let mut parts = vec![if chosen.is_some() && self.has_scales() {
            let scales = 4.0 * (rank / SCALED_TOGETHER).ceil();
            let words = format!("{rank} x 1 B + {scales} B of scales + {rope} x 2 B");
            Part::new("MLA latent", span, rank + scales + 2.0 * rope, words)
        } else {
            self.plain("MLA latent", span, rank + rope, format!("({rank} + {rope})"))
        }];
        if chosen.is_some() && indexed {
            parts.push(indexer(fields, span, work)?);
        }
        Ok(parts)
    }

    /// DeepSeek-V4: a short window, and one cell for every `ratio` tokens.
    fn compressed(
        &self,
        fields: &mut Fields,
        ratio: u64,
        window: Span,
        work: &mut Work,
    ) -> Result<Vec<Part>> {
        fields.only("num_key_value_heads", &[json!(1)])?;
        let [hidden, heads, width, rope] =
            fields.reals(["hidden_size", "num_attention_heads", "head_dim", "qk_rope_head_dim"])?;
        let [query, output, chosen] = fields.reals(["q_lora_rank", "o_lora_rank", "index_topk"])?;
        work.weights += (query + output) * (hidden + heads * width) + hidden * width;
        let cells = |name, span| match self.dtype {
            _ if self.has_scales() => {
                let words = format!("{} x 1 B + 8 B of scales + {rope} x 2 B", width - rope);
                Part::new(name, span, width + 8.0 + rope, words)
            }
            _ => self.plain(name, span, width, width.to_string()),
        };
        // At a ratio of 4, each cell is made from its own tokens and from the four before them.
        let overlap = if ratio == 4 { 2 } else { 1 };
        let pending = |name, width: f64| {
            let (bytes, words) =
                (8.0 * overlap as f64 * width, format!("2 x {overlap} x {width} x 4 B"));
            Part::new(name, Span::Window(overlap * ratio), bytes, words)
        };
        let mut parts = vec![cells("latent", window)];
        work.attends(window, 2.0 * heads * width);
        match ratio {
            0 | 1 => return Ok(parts),
            4 => {
                parts.push(indexer(fields, Span::Every(ratio), work)?);
                parts.push(pending(
                    "indexer's compressor state",
                    fields.size("index_head_dim")? as f64,
                ));
                work.attends(Span::Window(chosen as u64), 2.0 * heads * width);
            }
            128 => work.attends(Span::Every(ratio), 2.0 * heads * width),
            _ => return Err(fields.unsupported("compress_ratios", &json!(ratio), "0, 4, 128")),
        }
        parts.extend([
            cells("compressed latent", Span::Every(ratio)),
            pending("compressor state", width),
        ]);
        Ok(parts)
    }
}

/// The keys by which sparse attention chooses tokens. They are in fp8 whatever the cache's type.
fn indexer(fields: &mut Fields, span: Span, work: &mut Work) -> Result<Part> {
    let [width, heads] = fields.reals(["index_head_dim", "index_n_heads"])?;
    work.attends(span, heads * width);
    let scales = 4.0 * (width / SCALED_TOGETHER).ceil();
    Ok(Part::new(
        "indexer keys",
        span,
        width + scales,
        format!("{width} x 1 B + {scales} B of scales"),
    ))
}

/// The other layers reuse the choice of the layer before.
fn indexed_layers(fields: &mut Fields, count: usize) -> Result<Vec<bool>> {
    let every = fields.size_or("index_topk_freq", 1)?;
    let offset: usize = fields.or("index_skip_topk_offset", 2)?;
    let pattern: Option<String> = fields.optional("index_topk_pattern")?;
    let letters = pattern.as_deref().map(str::as_bytes);
    let Some(types) = fields.optional_for_each_layer::<Value>("indexer_types", count)? else {
        let is_own = |at: usize| match letters {
            Some(letters) => letters.get(at) != Some(&b'S'),
            None => (at + 1).saturating_sub(offset).is_multiple_of(every),
        };
        return Ok((0..count).map(is_own).collect());
    };
    let is_own = |kind: &Value| match kind.as_str() {
        Some(kind @ ("full" | "shared")) => Ok(kind == "full"),
        _ => Err(fields.unsupported("indexer_types", kind, "full, shared")),
    };
    types.iter().map(is_own).collect()
}
