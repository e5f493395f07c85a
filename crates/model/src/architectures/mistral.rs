//! Mistral: Llama with one sliding window for all layers.

use crate::config::{Defaults, Fields};
use crate::{Config, LayerKind, Result};

const DEFAULTS: Defaults =
    Defaults { kv_heads: Some(8), head_dim: None, max_positions: 131_072, partial_rotary: None };

pub(super) fn read(fields: &mut Fields) -> Result<Config> {
    let mut config = Config::read_common(fields, &DEFAULTS)?;
    let window = fields.nullable_size("sliding_window", 4096)?;
    config.layers.fill(LayerKind::Attention { window });
    Ok(config)
}
