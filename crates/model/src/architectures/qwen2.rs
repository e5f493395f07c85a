//! Qwen2 and Qwen2.5: biases on Q, K and V, and optionally a window on the upper layers.

use serde_json::json;

use crate::config::{Defaults, Fields};
use crate::{Config, LayerKind, Result};

const DEFAULTS: Defaults =
    Defaults { kv_heads: Some(32), head_dim: None, max_positions: 32_768, partial_rotary: None };

pub(super) fn read(fields: &mut Fields) -> Result<Config> {
    let mut config = Config::read_common(fields, &DEFAULTS)?;
    config.bias.qkv = true;
    fields.only("attention_bias", &[json!(true)])?;
    read_sliding_layers(&mut config, fields)?;
    Ok(config)
}

/// The window, which counts only if `use_sliding_window` is set.
pub(super) fn read_window(fields: &mut Fields) -> Result<Option<usize>> {
    if fields.or("use_sliding_window", false)? {
        return fields.nullable_size("sliding_window", 4096);
    }
    fields.ignore(&["sliding_window"]);
    Ok(None)
}

pub(super) fn read_sliding_layers(config: &mut Config, fields: &mut Fields) -> Result<()> {
    let window = read_window(fields)?;
    let sliding = LayerKind::Attention { window };
    let full_layers = fields.or("max_window_layers", 28)?;
    config.layers.iter_mut().skip(full_layers).for_each(|layer| *layer = sliding);
    config.read_layer_types(fields, window.map(|_| ("sliding_attention", sliding)).as_slice())
}
