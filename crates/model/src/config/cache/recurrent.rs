//! What a recurrent layer keeps: a state of fixed size, and the last inputs of its convolution.

use serde_json::json;

use super::{Part, Span, Work};
use crate::Result;
use crate::config::{DeltaNetShape, Fields};

pub(crate) const DELTA_NET: &str = "gated delta net state";

struct Mixer {
    name: &'static str,
    /// The state has `width` times `depth` numbers.
    width: f64,
    depth: f64,
    /// The convolution's.
    channels: f64,
    kernel: f64,
}

pub(super) fn read(fields: &mut Fields, work: &mut Work) -> Result<Part> {
    let hidden = fields.size("hidden_size")? as f64;
    let mut number_bytes = state_number_bytes(fields)?;
    let Mixer { name, width, depth, channels, kernel } =
        if fields.contains("linear_num_value_heads") {
            let shape = delta_net_shape(fields)?;
            let [width, depth, channels, kernel] =
                [shape.value_width(), shape.key_dim, shape.channels(), shape.conv_width]
                    .map(|it| it as f64);
            Mixer { name: DELTA_NET, width, depth, channels, kernel }
        } else if fields.contains("linear_attn_config") || fields.contains("linear_num_heads") {
            number_bytes = 4.0;
            kimi_delta_attention(fields)?
        } else if fields.contains("layer_group_size") {
            // Ling's lightning attention has no convolution. Its successor is Kimi's delta attention.
            let [heads, depth] = fields.reals(["num_attention_heads", "head_dim"])?;
            let kernel = fields.size_or("short_conv_kernel_size", 1)? as f64;
            number_bytes = if kernel > 1.0 { 4.0 } else { 2.0 };
            fields.ignore(&["num_kv_heads_for_linear_attn"]);
            let width = heads * depth;
            Mixer { name: "linear attention state", width, depth, channels: 3.0 * width, kernel }
        } else if let Some(kernel) = fields.optional_size("conv_L_cache")? {
            fields.ignore_if(&["conv_dim", "conv_dim_out"], |it| *it == hidden);
            Mixer {
                name: "convolution state",
                width: 0.0,
                depth: 0.0,
                channels: hidden,
                kernel: kernel as f64,
            }
        } else {
            mamba(fields, hidden)?
        };
    work.weights += hidden * (channels + 2.0 * width.max(hidden));
    let history = kernel - 1.0;
    let state = format!("{width} x {depth} x {number_bytes} B + ");
    let words = format!("{}{history} x {channels} x 2 B", if width > 0.0 { &state } else { "" });
    Ok(Part::new(name, Span::Fixed, width * depth * number_bytes + 2.0 * history * channels, words))
}

/// Qwen4 convolves the n-gram embeddings that it adds to some layers.
pub(super) fn of_embeddings(fields: &mut Fields, index: usize) -> Result<Option<Part>> {
    fields.ignore(&["ple_conv_kernel_size", "heads_per_ngram", "number_of_conv_states"]);
    // The list counts from 1.
    if !fields.or("ple_layer_ids", Vec::new())?.contains(&(index + 1)) {
        return Ok(None);
    }
    let [hidden, streams, kernel, step] =
        fields.reals(["hidden_size", "hc_count", "ple_conv_kernel_size", "ngram_size"])?;
    let (history, channels) = ((kernel - 1.0) * step, hidden * streams);
    let words = format!("{history} x {channels} x 2 B");
    Ok(Some(Part::new(
        "embeddings' convolution state",
        Span::Fixed,
        2.0 * history * channels,
        words,
    )))
}

/// vLLM keeps the state in the model's own type unless the config asks for f32.
fn state_number_bytes(fields: &mut Fields) -> Result<f64> {
    let mut bytes = 2.0;
    for name in ["mamba_ssm_dtype", "mamba_ssm_cache_dtype"] {
        fields.only(name, &["float32", "bfloat16", "float16", "auto"].map(|it| json!(it)))?;
        if fields.or(name, json!(null))? == "float32" {
            bytes = 4.0;
        }
    }
    Ok(bytes)
}

pub(crate) fn delta_net_shape(fields: &mut Fields) -> Result<DeltaNetShape> {
    let shape = DeltaNetShape {
        key_heads: fields.size("linear_num_key_heads")?,
        value_heads: fields.size("linear_num_value_heads")?,
        key_dim: fields.size("linear_key_head_dim")?,
        value_dim: fields.size("linear_value_head_dim")?,
        conv_width: fields.size("linear_conv_kernel_dim")?,
    };
    if !shape.value_heads.is_multiple_of(shape.key_heads) {
        let problem = "is not a multiple of `linear_num_key_heads`";
        return Err(fields.invalid("linear_num_value_heads", problem));
    }
    Ok(shape)
}

fn kimi_delta_attention(fields: &mut Fields) -> Result<Mixer> {
    let flat = ["linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"];
    fields.ignore(&flat);
    let [heads, depth, kernel] = match fields.object("linear_attn_config")? {
        Some(mut own) => {
            let sizes = own.reals(["num_heads", "head_dim", "short_conv_kernel_size"])?;
            own.ignore(&["kda_layers", "full_attn_layers"]);
            super::model_type::refuse_unknown_fields(&own)?;
            sizes
        }
        None => fields.reals(flat)?,
    };
    let width = heads * depth;
    Ok(Mixer { name: "Kimi delta attention state", width, depth, channels: 3.0 * width, kernel })
}

fn mamba(fields: &mut Fields, hidden: f64) -> Result<Mixer> {
    let mut first = |names: &[&str]| {
        let set = names.iter().find_map(|name| fields.optional_size(name).transpose());
        fields.ignore(names);
        set.transpose().map(|size| size.map(|size| size as f64))
    };
    let depth = first(&["mamba_d_state", "ssm_state_size", "state_size"])?;
    let kernel = first(&["mamba_d_conv", "conv_kernel"])?;
    let groups = first(&["mamba_n_groups", "mamba_ngroups", "n_groups"])?;
    let expanded = first(&["mamba_expand", "expand"])?.map(|factor| factor * hidden);
    let stated = first(&["mamba_d_ssm"])?;
    let in_heads = first(&["mamba_num_heads"])?.zip(first(&["mamba_head_dim"])?);
    let width = in_heads.map(|(heads, each)| heads * each).or(stated).or(expanded);
    let (Some(width), Some(depth), Some(kernel)) = (width, depth, kernel) else {
        let problem = "has recurrent layers, such as \"mamba\", but no fields give their shape";
        return Err(fields.invalid("layer_types", problem));
    };
    // These only divide the width among heads, or the work among kernels.
    fields.ignore(&["mamba_n_heads", "mamba_d_head", "num_heads", "head_dim"]);
    fields.ignore(&["n_mamba_heads", "mamba_headdim"]);
    fields.ignore(&["mamba_dt_rank", "mamba_chunk_size", "chunk_size"]);
    // Mamba-2 also convolves each group's B and C.
    let channels = width + 2.0 * groups.unwrap_or(0.0) * depth;
    Ok(Mixer { name: "Mamba state", width, depth, channels, kernel })
}
