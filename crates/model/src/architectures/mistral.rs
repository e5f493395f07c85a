//! Mistral: Llama with one sliding window for all layers.

use crate::config::{Defaults, Fields};
use crate::{Config, Result};

const DEFAULTS: Defaults = Defaults { max_positions: 131_072, partial_rotary: None };

pub(super) fn read(fields: &mut Fields) -> Result<Config> {
    fields.ignore(&["sliding_window"]);
    Config::read_common(fields, &DEFAULTS)
}
