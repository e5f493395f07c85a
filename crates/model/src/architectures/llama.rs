//! Llama 2 and 3, and the many models that share their layout.

use crate::config::{Defaults, Fields};
use crate::{Config, Result};

const DEFAULTS: Defaults = Defaults { max_positions: 2048, partial_rotary: None };

pub(super) fn read(fields: &mut Fields) -> Result<Config> {
    let mut config = Config::read_common(fields, &DEFAULTS)?;
    config.read_attention_bias(fields)?;
    config.bias.mlp = fields.or("mlp_bias", false)?;
    Ok(config)
}
