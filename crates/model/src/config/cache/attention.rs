//! What an attention layer keeps: heads of keys and values, or a latent and its indexer's keys.

use std::collections::BTreeMap;

use serde_json::json;

use super::indexer::{self, SCALED_TOGETHER};
use super::{CacheDtype, CellContent, Part, Span, Work, model_type};
use crate::Result;
use crate::config::Fields;

/// vLLM keeps the state of DeepSeek-V4.1's compressor for this many tokens.
const RING_TOKENS: u64 = 8;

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
        let ratios = match fields.optional::<BTreeMap<String, u64>>("compress_rates")? {
            // As `transformers` saves them.
            Some(rates) if !fields.contains("compress_ratios") => {
                let kinds: Vec<String> = fields.required("layer_types")?;
                kinds.iter().map(|kind| rates.get(kind).copied().unwrap_or(0)).collect()
            }
            _ => fields.optional_for_each_layer("compress_ratios", count)?.unwrap_or_default(),
        };
        // Layers without attention, or with a latent, have no use for these.
        fields.ignore(&["num_key_value_heads"]);
        let (overrides, indexed) = (overrides.transpose()?, indexer::layers(fields, count)?);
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
            self.compressed(fields, index, ratio, span, work)
        } else if fields.optional_size("kv_lora_rank")?.is_some() && fields.or("use_mla", true)? {
            self.latent(fields, index, span, work)
        } else {
            let sparse =
                if span == Span::All { indexer::of_heads(fields, index, work)? } else { None };
            let (keys, seen) = sparse.unwrap_or((Vec::new(), span));
            Ok(self.heads(fields, index, [span, seen], work)?.into_iter().chain(keys).collect())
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

    /// It keeps `span`, and a query sees `seen`. `None` if the layer's attention was removed.
    fn heads(
        &mut self,
        fields: &mut Fields,
        index: usize,
        [span, seen]: [Span; 2],
        work: &mut Work,
    ) -> Result<Option<Part>> {
        let (hidden, heads) = (fields.size("hidden_size")?, fields.size("num_attention_heads")?);
        let model_type = fields.or("model_type", String::new())?;
        let mut kv_heads = fields.size_or("num_key_value_heads", heads)?;
        kv_heads = fields.size_or("num_attention_groups", kv_heads)?;
        let groups = fields.size_or("multi_query_group_num", 1)?;
        if fields.or("multi_query_attention", false)? {
            kv_heads = groups;
        }
        if fields.or("multi_query", false)? && !fields.or("new_decoder_architecture", false)? {
            fields.ignore(&["num_kv_heads"]);
            kv_heads = 1;
        }
        fields.ignore(&["num_attention_heads_per_layer", "num_sliding_attention_heads"]);
        fields.ignore_if(&["attention_hidden_size"], |_| model_type == "zamba2");
        let mut key = match model_type.as_str() {
            "chatglm" => fields.size("kv_channels")?,
            // Its attention sees the embedding beside the layer's input.
            "zamba2" => 2 * hidden / heads,
            _ => fields.size_or("head_dim", hidden / heads)?,
        };
        let mut value = fields.optional_size("v_head_dim")?;
        // What some configs say again in other words.
        fields.ignore_if(&["attention_head_dim", "head_size", "kv_channels"], |it| it == key);
        fields.ignore_if(&["kv_channels"], |_| model_type == "zamba2");
        fields.ignore_if(&["num_heads", "n_heads"], |it| it == heads);
        fields.ignore_if(&["n_kv_heads", "n_head_kv", "kv_n_heads", "num_query_groups"], |it| {
            it == kv_heads
        });

        if model_type.starts_with("mimo_v2") && span != Span::All {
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
        work.attends(seen, heads as f64 * width);
        if fields.contains("linear_num_value_heads") && model_type.starts_with("qwen") {
            // The gate on its output.
            work.weights += hidden as f64 * (heads * value) as f64;
        }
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
        &mut self,
        fields: &mut Fields,
        index: usize,
        span: Span,
        work: &mut Work,
    ) -> Result<Vec<Part>> {
        fields.ignore(&["head_dim", "qk_head_dim", "q_head_dim", "mla_use_nope"]);
        let names = ["num_attention_heads", "kv_lora_rank", "qk_nope_head_dim"];
        let mut sizes = fields.reals(names)?;
        if let Some(own) = self.overrides.as_mut().and_then(|layers| layers.get_mut(&index)) {
            for (size, name) in sizes.iter_mut().zip(names) {
                *size = own.size_or(name, *size as usize)? as f64;
            }
            own.ignore(&["num_key_value_heads"]);
            model_type::refuse_unknown_fields(own)?;
        }
        let ([heads, rank, nope], hidden) = (sizes, fields.size("hidden_size")? as f64);
        let rope = f64::from(fields.required::<u16>("qk_rope_head_dim")?);
        let value = fields.optional_size("v_head_dim")?.map_or(hidden / heads, |it| it as f64);
        let query = heads * (nope + rope);
        let through: f64 = fields.or("q_lora_rank", 0.0)?;
        work.weights += if through > 0.0 { through * (hidden + query) } else { hidden * query };
        work.weights += hidden * (rank + rope + heads * value) + rank * heads * (nope + value);

        let chosen = fields.optional_size("index_topk")?.filter(|_| span == Span::All);
        work.attends(chosen.map_or(span, |it| Span::Window(it as u64)), query + heads * value);
        let mut parts = vec![if chosen.is_some() && self.has_scales() {
            let scales = 4.0 * (rank / SCALED_TOGETHER).ceil();
            let words = format!("{rank} x 1 B + {scales} B of scales + {rope} x 2 B");
            Part::new("MLA latent", span, rank + scales + 2.0 * rope, words)
        } else {
            self.plain("MLA latent", span, rank + rope, format!("({rank} + {rope})"))
        }];
        if chosen.is_some() && self.indexed[index] {
            parts.extend(indexer::of_latent(fields, span, work)?);
        }
        Ok(parts)
    }

    /// DeepSeek-V4: a short window, and one cell for every `ratio` tokens.
    fn compressed(
        &self,
        fields: &mut Fields,
        index: usize,
        ratio: u64,
        window: Span,
        work: &mut Work,
    ) -> Result<Vec<Part>> {
        fields.only("num_key_value_heads", &[json!(1)])?;
        let [hidden, heads, width, rope] =
            fields.reals(["hidden_size", "num_attention_heads", "head_dim", "qk_rope_head_dim"])?;
        let [query, output, chosen] = fields.reals(["q_lora_rank", "o_lora_rank", "index_topk"])?;
        let groups = fields.size_or("o_groups", 8)? as f64;
        work.weights +=
            (query + output) * heads * width + hidden * (query + groups * output + width);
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
        // In V4.1 only some layers keep such cells, and those after them read the same.
        if let Some(sources) = fields.optional::<Vec<usize>>("kv_source_layer_ids")? {
            fields.ignore(&["index_source_layer_ids"]);
            work.attends(
                Span::Window(chosen as u64),
                if ratio > 0 { 2.0 * heads * width } else { 0.0 },
            );
            if ratio > 0 && sources.contains(&index) {
                parts.push(cells("compressed latent", Span::Every(ratio)));
                parts.extend(indexer::of_latent(fields, Span::Every(ratio), work)?);
                let ring =
                    Part { span: Span::Window(RING_TOKENS), ..pending("compressor state", width) };
                parts.extend((ratio > 1).then_some(ring));
            }
            return Ok(parts);
        }
        match ratio {
            0 | 1 => return Ok(parts),
            4 => {
                parts.extend(indexer::of_latent(fields, Span::Every(ratio), work)?);
                parts.push(pending(
                    "indexer's compressor state",
                    fields.size("index_head_dim")? as f64,
                ));
                work.attends(Span::Window(chosen as u64), 2.0 * heads * width);
            }
            128 => work.attends(Span::Every(ratio), 2.0 * heads * width),
            _ => return Err(fields.unsupported("compress_ratios", &json!(ratio), "0, 4, 128")),
        }
        work.weights += 2.0 * overlap as f64 * hidden * width;
        parts.extend([
            cells("compressed latent", Span::Every(ratio)),
            pending("compressor state", width),
        ]);
        Ok(parts)
    }
}
