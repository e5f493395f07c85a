//! Qwen3.5's text model: gated delta nets, with gated attention in every few layers.

use serde_json::json;

use crate::config::{Defaults, DeltaNetShape, Fields};
use crate::{Config, LayerKind, Result};

const DEFAULTS: Defaults = Defaults {
    kv_heads: Some(4),
    head_dim: Some(256),
    max_positions: 32_768,
    partial_rotary: Some(0.25),
};

pub(super) fn read(fields: &mut Fields) -> Result<Config> {
    let mut config = Config::read_common(fields, &DEFAULTS)?;
    config.norm_offset = 1.0;
    config.qk_norm = true;
    config.attention_gate = true;
    config.read_attention_bias(fields)?;
    fields.only("attn_output_gate", &[json!(true)])?;
    fields.only("output_gate_type", &[json!("silu"), json!("swish")])?;

    let interval = fields.size_or("full_attention_interval", 4)?;
    for (index, layer) in config.layers.iter_mut().enumerate() {
        if (index + 1) % interval != 0 {
            *layer = LayerKind::DeltaNet;
        }
    }
    config.read_layer_types(fields, &[("linear_attention", LayerKind::DeltaNet)])?;
    if config.kv_layers().is_empty() {
        return Err(fields.invalid("layer_types", "has no attention layer, and so no KV cache"));
    }

    config.delta_net = DeltaNetShape {
        key_heads: fields.size_or("linear_num_key_heads", 16)?,
        value_heads: fields.size_or("linear_num_value_heads", 32)?,
        key_dim: fields.size_or("linear_key_head_dim", 128)?,
        value_dim: fields.size_or("linear_value_head_dim", 128)?,
        conv_width: fields.size_or("linear_conv_kernel_dim", 4)?,
    };
    if !config.delta_net.value_heads.is_multiple_of(config.delta_net.key_heads) {
        let problem = "is not a multiple of `linear_num_key_heads`";
        return Err(fields.invalid("linear_num_value_heads", problem));
    }
    Ok(config)
}
