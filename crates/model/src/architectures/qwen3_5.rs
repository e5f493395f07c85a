//! Qwen3.5's text model: gated delta nets, with gated attention in every few layers.

use serde_json::json;

use crate::config::{Defaults, Fields, delta_net_shape};
use crate::{Config, Result};

const DEFAULTS: Defaults = Defaults { max_positions: 32_768, partial_rotary: Some(0.25) };

pub(super) fn read(fields: &mut Fields) -> Result<Config> {
    let mut config = Config::read_common(fields, &DEFAULTS)?;
    config.norm_offset = 1.0;
    config.qk_norm = true;
    config.attention_gate = true;
    config.read_attention_bias(fields)?;
    fields.only("attn_output_gate", &[json!(true)])?;
    fields.only("output_gate_type", &[json!("silu"), json!("swish")])?;

    fields.ignore(&["full_attention_interval"]);
    config.delta_net = delta_net_shape(fields)?;
    Ok(config)
}
