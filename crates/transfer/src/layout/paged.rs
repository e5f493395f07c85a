//! The layout of an ordinary attention cache, without working out strides.

use std::ops::Range;

use super::{Layout, Region};
use crate::{Content, Error, Result};

/// How the cells of a page are ordered.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum PageOrder {
    /// All tokens of a head, then the next head (HND).
    HeadsFirst,
    /// All heads of a token, then the next token (NHD).
    TokensFirst,
}

/// A densely packed attention cache in one pool: for each layer a region `k`, then a region `v`,
/// each a row of `pages` pages.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PagedCache {
    /// The layers held here. The default is all of them.
    pub layers: Range<u32>,
    /// The KV heads held here. The default is all of them.
    pub heads: Range<u32>,
    /// The model's KV heads.
    pub total_heads: u32,
    /// The bytes of one head's key, or value, for one token.
    pub head_bytes: usize,
    /// Pages in each region.
    pub pages: u32,
    /// Tokens in a page. The default is 16.
    pub page_tokens: u32,
    /// The order within a page. The default is heads first (HND).
    pub order: PageOrder,
}

impl PagedCache {
    /// A whole model's cache. Change the fields for a shard of it, or for other pages.
    pub fn new(layers: u32, kv_heads: u32, head_bytes: usize, pages: u32) -> Self {
        Self {
            layers: 0..layers,
            heads: 0..kv_heads,
            total_heads: kv_heads,
            head_bytes,
            pages,
            page_tokens: 16,
            order: PageOrder::HeadsFirst,
        }
    }

    /// The layout, for a pool of [`Layout::pool_bytes`].
    ///
    /// Codecs act on a `dtype` of `bf16`, `f16` or `f32`, also spelt as PyTorch does. They keep one
    /// that starts with `fp8` or `float8` exact, and are refused on any other.
    pub fn layout(&self, model: &str, dtype: &str) -> Result<Layout> {
        let (heads, tokens, cell) = (self.heads.len(), self.page_tokens as usize, self.head_bytes);
        [heads, tokens, self.pages as usize, self.layers.len(), 2]
            .into_iter()
            .try_fold(cell, |bytes, count| bytes.checked_mul(count.max(1)))
            .ok_or_else(|| Error::Invalid("the cache is larger than any memory".into()))?;
        let page = cell * heads * tokens;
        let (head_stride, token_stride) = match self.order {
            PageOrder::HeadsFirst => (cell * tokens, cell),
            PageOrder::TokensFirst => (cell, cell * heads),
        };
        let [keys, values] = match dtype {
            "bf16" | "bfloat16" => [Content::Keys, Content::Values],
            "f16" | "fp16" | "float16" => [Content::KeysF16, Content::ValuesF16],
            "f32" | "fp32" | "float32" => [Content::KeysF32, Content::ValuesF32],
            _ if dtype.starts_with("fp8") || dtype.starts_with("float8") => [Content::Fp8; 2],
            _ => [Content::Unknown; 2],
        };
        let names =
            self.layers.clone().flat_map(|layer| [(layer, "k", keys), (layer, "v", values)]);
        let regions = names.enumerate().map(|(index, (layer, name, content))| {
            Region::new(layer, name, cell)
                .holds(content)
                .at(0, index * self.pages as usize * page)
                .pages(self.pages, page)
                .tokens(self.page_tokens, token_stride)
                .heads(self.heads.clone(), self.total_heads, head_stride)
        });
        Layout::new(model, dtype, regions)
    }
}
