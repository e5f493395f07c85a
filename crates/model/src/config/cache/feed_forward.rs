//! The weights that a token passes in the feed-forward blocks, dense or of experts.
//!
//! A field of an unexpected form is passed over here, since it has no bearing on the cache.

use serde_json::Value;

use super::{Layer, model_type};
use crate::config::Fields;

const DENSE_WIDTH: &[&str] = &[
    "intermediate_size_mlp",
    "dense_intermediate_size",
    "first_dense_intermediate_size",
    "intermediate_size",
    "ffn_hidden_size",
    "ffn_dim",
    "n_inner",
    "dff",
];
const EXPERT_WIDTH: &[&str] =
    &["moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"];
const EXPERTS: &[&str] =
    &["n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"];
/// `num_experts_per_tok` comes last, since a type's default may have it.
const CHOSEN: &[&str] = &[
    "num_experts_per_token",
    "top_k_experts",
    "moe_top_k",
    "moe_topk",
    "moe_k",
    "num_experts_per_tok",
];
/// The routed experts work on a vector of this size, in place of the model's own.
const LATENT: &[&str] = &["moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size"];
const SHARED_WIDTH: &[&str] = &[
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_experts_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
];
const SHARED: &[&str] =
    &["n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts"];
const LEADING_DENSE: &[&str] =
    &["first_k_dense_replace", "num_dense_layers", "num_dense_blocks", "moe_layer_start_index"];
/// Every so many blocks have experts.
const PERIOD: &[&str] = &[
    "interleave_moe_layer_step",
    "decoder_sparse_step",
    "expert_layer_period",
    "moe_layer_interval",
    "moe_layer_freq",
];

/// In all layers.
pub(super) fn weights(fields: &Fields, layers: &[Layer], hidden: f64) -> f64 {
    let size = |names: &[&str]| {
        // Of a list, the first entry is that for text.
        let number = |it: &Value| it.as_f64().or(it[0].as_f64());
        names.iter().find_map(|name| number(fields.get(name)).filter(|it| (1.0..1e9).contains(it)))
    };
    let model_type = fields.get("model_type").as_str().unwrap_or_default();
    let matrices = if model_type::is_ungated(model_type) { 2.0 } else { 3.0 };
    // Models that leave the size out have two matrices, four times as wide as the model.
    let dense = hidden * size(DENSE_WIDTH).map_or(8.0 * hidden, |width| matrices * width);

    let is_off = ["is_moe", "enable_moe_block"].iter().any(|name| *fields.get(name) == false);
    let sparse = size(CHOSEN).filter(|_| !is_off).map_or(dense, |chosen| {
        let (width, experts) = (size(EXPERT_WIDTH).unwrap_or(0.0), size(EXPERTS).unwrap_or(0.0));
        let latent = size(LATENT).unwrap_or(hidden);
        let projections = if latent < hidden { 2.0 * hidden * latent } else { 0.0 };
        let shared = size(SHARED_WIDTH).unwrap_or(size(SHARED).unwrap_or(0.0) * width);
        let routed = matrices * chosen * latent * width + projections + hidden * experts;
        match size(&["zero_expert_num"]) {
            // LongCat has experts for each pair of dense blocks, and some of them do nothing.
            Some(idle) => dense + routed * experts / (experts + idle) / 2.0,
            None if *fields.get("enable_moe_block") == true => dense + routed,
            None => routed + matrices * hidden * shared,
        }
    });

    let (leading, period) =
        (size(LEADING_DENSE).unwrap_or(0.0) as usize, size(PERIOD).unwrap_or(1.0) as usize);
    let has_experts =
        |at: usize| match (&fields.get("mlp_layer_types")[at], &fields.get("moe_layer_freq")[at]) {
            (Value::String(kind), _) => kind != "dense",
            (_, Value::Number(flag)) => flag.as_u64() != Some(0),
            _ => at >= leading && (at + 1).is_multiple_of(period),
        };
    // Where some layers are feed-forward blocks alone, the others have none. Nor has Mamba.
    let is_apart = layers.iter().any(|layer| [Layer::FeedForward, Layer::Experts].contains(layer));
    let has_none = is_apart || !fields.contains("num_attention_heads");
    let block = |(at, layer): (usize, &Layer)| {
        let own = &fields.get("block_configs")[at]["ffn"];
        match (layer, own["ffn_mult"].as_f64()) {
            (Layer::FeedForward, _) => dense,
            (Layer::Experts, _) => sparse,
            _ if has_none || own["no_op"] == true => 0.0,
            // Nemotron-NAS's three matrices are each two thirds of this times the model's width.
            (_, Some(multiple)) => 2.0 * multiple.clamp(0.0, 1e3) * hidden * hidden,
            _ if has_experts(at) => sparse,
            _ => dense,
        }
    };
    layers.iter().enumerate().map(block).sum()
}
