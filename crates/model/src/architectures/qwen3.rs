//! Qwen3: an RMSNorm on each head of Q and K.

use super::qwen2::WINDOW_FIELDS;
use crate::config::{Defaults, Fields};
use crate::{Config, Result};

const DEFAULTS: Defaults = Defaults { max_positions: 32_768, partial_rotary: None };

pub(super) fn read(fields: &mut Fields) -> Result<Config> {
    let mut config = Config::read_common(fields, &DEFAULTS)?;
    config.qk_norm = true;
    config.read_attention_bias(fields)?;
    fields.ignore(WINDOW_FIELDS);
    Ok(config)
}
