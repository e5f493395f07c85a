//! The keys by which sparse attention chooses its tokens.

use serde_json::Value;

use super::{Part, Span, Work};
use crate::Result;
use crate::config::Fields;

/// fp8 numbers share an f32 scale in blocks of this many.
pub(super) const SCALED_TOGETHER: f64 = 128.0;

/// Beside a latent they are in fp8, whatever the cache's type.
pub(super) fn of_latent(fields: &mut Fields, span: Span, work: &mut Work) -> Result<Vec<Part>> {
    let [hidden, width, heads] =
        fields.reals(["hidden_size", "index_head_dim", "index_n_heads"])?;
    // GLM-5.3 keeps one key for each so many tokens, and those of the last group with their gates.
    let pooled = fields.optional_size("index_kpool")?.map(|it| it as u64).filter(|&it| it > 1);
    let span = pooled.map_or(span, Span::Every);
    work.weights += fields.or("q_lora_rank", hidden)? * heads * width + hidden * (width + heads);
    work.attends(span, heads * width);
    let scales = 4.0 * (width / SCALED_TOGETHER).ceil();
    let keys = Part::new(
        "indexer keys",
        span,
        width + scales,
        format!("{width} x 1 B + {scales} B of scales"),
    );
    let words = format!("2 x {width} x 2 B");
    let pending = pooled
        .map(|size| Part::new("indexer's pending keys", Span::Window(size), 4.0 * width, words));
    Ok([keys].into_iter().chain(pending).collect())
}

/// Beside heads of keys and values they are in bf16. Also returns the keys that a query then sees.
pub(super) fn of_heads(
    fields: &mut Fields,
    index: usize,
    work: &mut Work,
) -> Result<Option<(Vec<Part>, Span)>> {
    let keys =
        |name, span, width: f64| Part::new(name, span, 2.0 * width, format!("{width} x 2 B"));
    if fields.contains("indexer_head_dim") {
        // Qwen4 keeps one key for each group of tokens.
        let [width, heads, ratio, seen] = fields.reals([
            "indexer_head_dim",
            "indexer_n_heads",
            "indexer_compress_ratio",
            "indexer_budget",
        ])?;
        fields.only("indexer_kv_heads", &[1.into()])?;
        let (span, pending) = (Span::Every(ratio as u64), Span::Window(ratio as u64));
        work.attends(span, heads * width);
        let parts =
            vec![keys("indexer keys", span, width), keys("indexer's pending keys", pending, width)];
        return Ok(Some((parts, Span::Window(seen as u64))));
    }
    // MiniMax-M3, as `transformers` saves it or as it was published.
    let [width, heads, blocks, block_tokens] =
        if fields.get("layer_types")[index] == "indexed_attention" {
            fields.ignore(&["sparse_attention_config", "index_local_blocks"]);
            fields.reals([
                "index_head_dim",
                "index_n_heads",
                "index_topk_blocks",
                "index_block_size",
            ])?
        } else if fields.get("sparse_attention_config")["sparse_attention_freq"][index] == 1 {
            let own = fields.required("sparse_attention_config")?;
            let names = [
                "sparse_index_dim",
                "sparse_num_index_heads",
                "sparse_topk_blocks",
                "sparse_block_size",
            ];
            fields.nested("sparse_attention_config", own).reals(names)?
        } else {
            return Ok(None);
        };
    work.attends(Span::All, heads * width);
    Ok(Some((
        vec![keys("indexer keys", Span::All, width)],
        Span::Window((blocks * block_tokens) as u64),
    )))
}

/// Whether each layer with a latent has an indexer. The others reuse the choice of the layer before.
pub(super) fn layers(fields: &mut Fields, count: usize) -> Result<Vec<bool>> {
    let every = fields.size_or("index_topk_freq", 1)?;
    let offset: usize = fields.or("index_skip_topk_offset", 2)?;
    let pattern: Option<String> = fields.optional("index_topk_pattern")?;
    let letters = pattern.as_deref().map(str::as_bytes);
    let Some(types) = fields.optional_for_each_layer::<Value>("indexer_types", count)? else {
        let is_own = |at: usize| match letters {
            Some(letters) => letters.get(at) != Some(&b'S'),
            None => (at + 1).saturating_sub(offset).is_multiple_of(every),
        };
        return Ok((0..count).map(is_own).collect());
    };
    let is_own = |kind: &Value| match kind.as_str() {
        Some(kind @ ("full" | "shared")) => Ok(kind == "full"),
        _ => Err(fields.unsupported("indexer_types", kind, "full, shared")),
    };
    types.iter().map(is_own).collect()
}
