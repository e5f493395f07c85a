//! Which layers attend to what, in each of the ways that configs say it.

use serde_json::{Value, json};

use super::Span;
use crate::Result;
use crate::config::Fields;

/// Far above any real model; bounds what a damaged config can make us allocate.
const MOST_LAYERS: usize = 4096;
const FULL: Layer = Layer::Attention(Span::All);
/// Stand for the config's own sizes until every layer's kind is known.
const WINDOWED: Layer = Layer::Attention(Span::Window(0));
const CHUNKED: Layer = Layer::Attention(Span::Chunk(0));

const NAMES: &[(&str, Layer)] = &[
    ("full_attention", FULL),
    ("attention", FULL),
    ("deepseek_sparse_attention", FULL),
    ("indexed_attention", FULL),
    ("sliding_attention", WINDOWED),
    ("compressed_sparse_attention", WINDOWED),
    ("heavily_compressed_attention", WINDOWED),
    ("chunked_attention", CHUNKED),
    ("linear_attention", Layer::Recurrent),
    ("mamba", Layer::Recurrent),
    ("conv", Layer::Recurrent),
    ("mlp", Layer::FeedForward),
    ("moe", Layer::Experts),
];
const LETTERS: &[(&str, Layer)] =
    &[("*", FULL), ("M", Layer::Recurrent), ("-", Layer::FeedForward), ("E", Layer::Experts)];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layer {
    Attention(Span),
    Recurrent,
    /// Attention and a recurrent mixer side by side.
    Both(Span),
    /// It does not mix tokens.
    FeedForward,
    /// Likewise, with experts.
    Experts,
}

pub(super) fn read(fields: &mut Fields) -> Result<Vec<Layer>> {
    let window = window(fields)?;
    let layers = match listed(fields)? {
        Some(layers) => layers,
        None => implied(fields, window.is_some())?,
    };
    // What a list makes needless, and what a type's rule did not need.
    fields.ignore(&[
        "attention_chunk_size",
        "attn_layer_indices",
        "attn_layer_offset",
        "attn_layer_period",
        "full_attention_interval",
        "full_attn_idxs",
        "global_attention_every_n_layers",
        "hybrid_layer_ids",
        "global_attn_every_n_layers",
        "max_window_layers",
        "sliding_window_pattern",
        "_sliding_window_pattern",
    ]);
    fields.ignore_if(&["attn_type_list"], |it| {
        it.as_array().is_some_and(|it| it.iter().all(|it| it == 1))
    });
    let sized = |layer| match layer {
        WINDOWED => window
            .map(|size| Layer::Attention(Span::Window(size as u64)))
            .ok_or_else(|| fields.invalid("sliding_window", "is off, but `layer_types` needs it")),
        CHUNKED => Ok(Layer::Attention(Span::Chunk(fields.size("attention_chunk_size")? as u64))),
        layer => Ok(layer),
    };
    layers.into_iter().map(sized).collect()
}

fn window(fields: &mut Fields) -> Result<Option<usize>> {
    // A type that has a window and no such switch, like Mistral, pays no heed to one.
    let always = fields.has_default("sliding_window") && !fields.has_default("use_sliding_window");
    let on = fields.or("use_sliding_window", true)? || always;
    // MiMo-V2 states it twice, and vLLM reads this one.
    let second = fields.optional_size("sliding_window_size")?;
    if fields.optional::<Value>("sliding_window")? == Some(json!(0)) || !on {
        return Ok(None);
    }
    Ok(second.or(fields.optional_size("sliding_window")?))
}

fn count(fields: &mut Fields) -> Result<usize> {
    // Each of LongCat's layers attends twice. Only `transformers` counts both.
    let count = match fields.get("model_type").as_str().is_some_and(|it| it.starts_with("longcat"))
    {
        true => {
            2 * fields
                .optional_size("num_layers")?
                .map_or_else(|| fields.size("num_hidden_layers").map(|it| it / 2), Ok)?
        }
        false => fields.size("num_hidden_layers")?,
    };
    match count {
        count @ ..=MOST_LAYERS => Ok(count),
        _ => Err(fields.invalid("num_hidden_layers", &format!("is above {MOST_LAYERS}"))),
    }
}

/// From the first field that has an entry for each layer.
fn listed(fields: &mut Fields) -> Result<Option<Vec<Layer>>> {
    let mut found = None;
    for (field, kinds) in [
        ("layer_types", NAMES),
        ("layers_block_type", &[NAMES, &[("hybrid", Layer::Both(Span::All))]].concat()),
        ("hybrid_override_pattern", LETTERS),
        ("hybrid_layer_pattern", &[("0", FULL), ("1", WINDOWED)]),
    ] {
        let names: Vec<String> = match fields.optional(field)? {
            None => continue,
            Some(Value::String(letters)) => letters.chars().map(String::from).collect(),
            Some(Value::Array(items)) => {
                items.iter().map(|it| it.to_string().trim_matches('"').into()).collect()
            }
            Some(_) => return Err(fields.invalid(field, "is not a list")),
        };
        let kind = |name: &String| {
            let known = || kinds.iter().map(|it| it.0).collect::<Vec<_>>().join(", ");
            let kind = kinds.iter().find(|it| it.0 == name).map(|it| it.1);
            kind.ok_or_else(|| fields.unsupported(field, &json!(name), &known()))
        };
        let mut layers = names.iter().map(kind).collect::<Result<Vec<_>>>()?;
        let stated = fields.contains("num_hidden_layers");
        let count = if stated { count(fields)? } else { layers.len().min(MOST_LAYERS) };
        layers = fields.one_for_each_layer(field, layers, count)?;
        if found.get_or_insert_with(|| layers.clone()) != &layers {
            return Err(fields.invalid(field, "disagrees with another list of the layers"));
        }
    }
    Ok(found)
}

/// What `transformers` derives where a config has no such list.
fn implied(fields: &mut Fields, has_window: bool) -> Result<Vec<Layer>> {
    let count = count(fields)?;
    let model_type = fields.or("model_type", String::new())?;
    let full_where = |is_full: &dyn Fn(usize) -> bool, other| {
        Ok((0..count).map(|at| if is_full(at) { FULL } else { other }).collect())
    };
    let full_every = |period: usize, other| full_where(&|at| (at + 1) % period == 0, other);

    if fields.contains("compress_ratios") {
        return Ok(vec![WINDOWED; count]);
    }
    if model_type == "falcon_h1" {
        return Ok(vec![Layer::Both(Span::All); count]);
    }
    if fields.contains("state_size") && !fields.contains("num_attention_heads") {
        return Ok(vec![Layer::Recurrent; count]);
    }
    if let Some(period) = fields.optional_size("attn_layer_period")? {
        let offset: usize = fields.or("attn_layer_offset", 0)?;
        return full_where(&|at| at % period == offset, Layer::Recurrent);
    }
    for name in ["attn_layer_indices", "full_attn_idxs"] {
        if let Some(full) = fields.optional::<Vec<usize>>(name)? {
            return full_where(&|at| full.contains(&at), Layer::Recurrent);
        }
    }
    if let Some(mut linear) = fields.object("linear_attn_config")? {
        let recurrent: Vec<usize> = linear.required("kda_layers")?;
        return full_where(&|at| !recurrent.contains(&(at + 1)), Layer::Recurrent);
    }
    if let Some(period) = fields.optional_size("layer_group_size")? {
        // With delta attention, the layers after the last whole group are full too.
        let grouped =
            if fields.contains("short_conv_kernel_size") { count - count % period } else { count };
        return full_where(&|at| (at + 1) % period == 0 || at >= grouped, Layer::Recurrent);
    }
    if fields.contains("linear_num_value_heads") {
        return full_every(fields.size_or("full_attention_interval", 4)?, Layer::Recurrent);
    }
    if fields.optional_size("attention_chunk_size")?.is_some() {
        // Despite its name, the list has 1 for a layer with RoPE, and those are chunked.
        let rotary: Vec<u8> = fields.or("no_rope_layers", Vec::new())?;
        if rotary.is_empty() {
            return full_every(fields.size_or("no_rope_layer_interval", 4)?, CHUNKED);
        }
        let rotary = fields.one_for_each_layer("no_rope_layers", rotary, count)?;
        return full_where(&|at| rotary[at] == 0, CHUNKED);
    }
    let usual_period: Option<usize> = fields.optional("_full_every")?;
    if usual_period == Some(0) && (has_window || !fields.has_default("use_sliding_window")) {
        return Err(fields.invalid("layer_types", "is missing, and this type of model needs it"));
    }
    if !has_window {
        return Ok(vec![FULL; count]);
    }
    if let Some(Value::String(letters)) = fields.optional("sliding_window_pattern")? {
        let is_full = |at| letters.as_bytes().get(at % letters.len().max(1)) != Some(&b'L');
        return full_where(&is_full, WINDOWED);
    }
    let stated = fields.optional_size("sliding_window_pattern")?;
    match stated.or(fields.optional_size("global_attn_every_n_layers")?).or(usual_period) {
        Some(period) if model_type.starts_with("gemma4") => {
            full_where(&|at| (at + 1) % period == 0 || at + 1 == count, WINDOWED)
        }
        Some(period) => full_every(period, WINDOWED),
        // Unlike Qwen3's, its window covers every layer.
        None if model_type == "qwen3_moe" => Ok(vec![WINDOWED; count]),
        None => {
            let first: usize = fields.or("max_window_layers", 0)?;
            full_where(&|at| at < first, WINDOWED)
        }
    }
}
