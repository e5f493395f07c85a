//! Qwen3-MoE: Qwen3's attention, and a mixture of experts for the feed-forward block.

use serde_json::json;

use super::qwen2::WINDOW_FIELDS;
use crate::config::{Defaults, Experts, Fields};
use crate::{Config, Result};

const DEFAULTS: Defaults = Defaults { max_positions: 32_768, partial_rotary: None };

/// Far above any real model; bounds what a damaged config can make us allocate.
const MOST_EXPERTS: usize = 4096;

pub(super) fn read(fields: &mut Fields) -> Result<Config> {
    let mut config = Config::read_common(fields, &DEFAULTS)?;
    config.qk_norm = true;
    config.read_attention_bias(fields)?;
    fields.ignore(WINDOW_FIELDS);
    fields.only("use_qk_norm", &[json!(true)])?;
    fields.only("shared_expert_intermediate_size", &[json!(0)])?;

    let count = fields.optional_size("num_experts")?.or(fields.optional_size("num_local_experts")?);
    let (count, per_token) = (count.unwrap_or(128), fields.size_or("num_experts_per_tok", 8)?);
    if count > MOST_EXPERTS {
        return Err(fields.invalid("num_experts", &format!("is above {MOST_EXPERTS}")));
    }
    if per_token > count {
        return Err(fields.invalid("num_experts_per_tok", "is above `num_experts`"));
    }
    let step = fields.size_or("decoder_sparse_step", 1)?;
    let dense: Vec<usize> = fields.or("mlp_only_layers", Vec::new())?;
    config.experts = Some(Experts {
        count,
        per_token,
        intermediate_size: fields.size_or("moe_intermediate_size", 768)?,
        renormalise: fields.or("norm_topk_prob", false)?,
        layers: (step - 1..config.layers.len())
            .step_by(step)
            .filter(|layer| !dense.contains(layer))
            .collect(),
    });
    Ok(config)
}
