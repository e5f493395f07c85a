//! Qwen2 and Qwen2.5: biases on Q, K and V, and optionally a window on the upper layers.

use serde_json::json;

use crate::config::{Defaults, Fields};
use crate::{Config, Result};

const DEFAULTS: Defaults = Defaults { max_positions: 32_768, partial_rotary: None };

pub(super) const WINDOW_FIELDS: &[&str] =
    &["use_sliding_window", "sliding_window", "max_window_layers"];

pub(super) fn read(fields: &mut Fields) -> Result<Config> {
    let mut config = Config::read_common(fields, &DEFAULTS)?;
    config.bias.qkv = true;
    fields.only("attention_bias", &[json!(true)])?;
    fields.ignore(WINDOW_FIELDS);
    Ok(config)
}
