//! The shape of the cache that a sweep moves.

use std::ops::Range;

use kvferry_codecs::{Content, Piece};
use kvferry_model::{KvShape, Source};
use kvferry_results::transfer::CacheShape;
use kvferry_transfer::{Layout, PageOrder, PagedCache};

use super::error::{Result, require};

const BF16_BYTES: u64 = 2;
const MAX_LAYERS: u64 = 1024;
const MAX_TOKEN_BYTES: u64 = 64 << 20;
const MAX_PAGE_TOKENS: u64 = 1024;

/// The cache of Qwen3-30B-A3B in bf16: 98,304 bytes a token.
pub const DEFAULT_SHAPE: CacheShape = CacheShape {
    layers: 48,
    kv_heads: 4,
    head_dim: 128,
    element_bytes: BF16_BYTES,
    page_tokens: 16,
};

/// The cache of a model (a hub name or a folder) in bf16. Only its config is read.
pub fn model_shape(model: &str) -> std::result::Result<CacheShape, kvferry_model::Error> {
    let KvShape { layers, kv_heads, head_dim } = Source::resolve(model)?.kv_shape()?;
    let [layers, kv_heads, head_dim] = [layers, kv_heads, head_dim].map(|count| count as u64);
    Ok(CacheShape { layers, kv_heads, head_dim, ..DEFAULT_SHAPE })
}

/// A cache of exactly `bytes` a token, whose pieces are as close to the default's as that allows.
pub fn shape_of_size(bytes: u64) -> Result<CacheShape> {
    require(
        bytes.is_multiple_of(2) && (2..=MAX_TOKEN_BYTES).contains(&bytes),
        format_args!(
            "a token's bytes are half keys and half values, so they must be an even number from \
             2 to {MAX_TOKEN_BYTES}, not {bytes}"
        ),
    )?;
    let CacheShape { kv_heads, head_dim, .. } = DEFAULT_SHAPE;
    let usual_row = kv_heads * head_dim * BF16_BYTES;
    let most_layers = (bytes / 2 / usual_row).min(MAX_LAYERS);
    let layers = (2..=most_layers).rfind(|layers| bytes.is_multiple_of(2 * layers)).unwrap_or(1);
    let row = bytes / 2 / layers;
    let element_bytes = if row.is_multiple_of(BF16_BYTES) { BF16_BYTES } else { 1 };
    let elements = row / element_bytes;
    let head_dim = if elements.is_multiple_of(head_dim) { head_dim } else { elements };
    Ok(CacheShape {
        layers,
        kv_heads: elements / head_dim,
        head_dim,
        element_bytes,
        ..DEFAULT_SHAPE
    })
}

/// A shape that is within the limits, so that its arithmetic cannot overflow.
#[derive(Debug, Clone, Copy)]
pub(super) struct Geometry(CacheShape);

impl Geometry {
    pub fn new(shape: CacheShape) -> Result<Self> {
        let factors = [2, shape.layers, shape.kv_heads, shape.head_dim, shape.element_bytes];
        let token_bytes = factors.into_iter().fold(1, u64::saturating_mul);
        require(
            (1..=MAX_TOKEN_BYTES).contains(&token_bytes)
                && shape.layers <= MAX_LAYERS
                && (1..=MAX_PAGE_TOKENS).contains(&shape.page_tokens),
            format_args!(
                "a cache has 1 to {MAX_LAYERS} layers, at most {MAX_TOKEN_BYTES} bytes a token \
                 and 1 to {MAX_PAGE_TOKENS} tokens a page"
            ),
        )?;
        Ok(Self(shape))
    }

    /// One for each layer's keys, and one for its values.
    pub fn regions(self) -> usize {
        2 * self.0.layers as usize
    }

    pub fn page_tokens(self) -> u32 {
        self.0.page_tokens as u32
    }

    /// A token's bytes in one region.
    pub fn row_bytes(self) -> usize {
        (self.0.kv_heads * self.0.head_dim * self.0.element_bytes) as usize
    }

    /// A token's bytes in all regions.
    pub fn token_bytes(self) -> u64 {
        (self.regions() * self.row_bytes()) as u64
    }

    /// A page's bytes in all regions.
    pub fn page_bytes(self) -> u64 {
        self.token_bytes() * self.0.page_tokens
    }

    pub fn pages_for(self, tokens: u32) -> u32 {
        tokens.div_ceil(self.page_tokens())
    }

    /// Where a page's piece of one region starts, in a pool of `pool_pages`.
    pub fn offset(self, pool_pages: u32, region: usize, page: u32) -> usize {
        let piece = region * pool_pages as usize + page as usize;
        piece * self.row_bytes() * self.0.page_tokens as usize
    }

    /// Tokens come first in a page, so a partly filled one is a prefix of each of its pieces.
    pub fn layout(self, pool_pages: u32) -> Result<Layout> {
        let CacheShape { layers, kv_heads, head_dim, element_bytes, .. } = self.0;
        let head_bytes = (head_dim * element_bytes) as usize;
        let mut cache = PagedCache::new(layers as u32, kv_heads as u32, head_bytes, pool_pages);
        cache.page_tokens = self.page_tokens();
        cache.order = PageOrder::TokensFirst;
        Ok(cache.layout(
            "kvferry bench: a sweep",
            if element_bytes == BF16_BYTES { "bf16" } else { "bytes" },
        )?)
    }

    /// A request's `tokens` in one page of one region, as a codec sees them.
    pub fn piece(self, region: usize, tokens: Range<u32>) -> Piece {
        Piece {
            content: [Content::Keys, Content::Values][region % 2],
            layer: region as u32 / 2,
            heads: 0..self.0.kv_heads as u32,
            tokens,
            cell_bytes: (self.0.head_dim * self.0.element_bytes) as usize,
            heads_first: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_gives_a_shape_of_exactly_that_size() {
        assert_eq!(shape_of_size(98_304).unwrap(), DEFAULT_SHAPE);
        for bytes in (2..300_000).step_by(202).chain([23_040, MAX_TOKEN_BYTES]) {
            let geometry = Geometry::new(shape_of_size(bytes).unwrap()).unwrap();
            assert_eq!(geometry.token_bytes(), bytes);
        }
    }

    #[test]
    fn impossible_sizes_and_shapes_are_refused() {
        for bytes in [0, 1, 1001, MAX_TOKEN_BYTES + 2, u64::MAX] {
            assert!(shape_of_size(bytes).is_err(), "{bytes}");
        }
        for head_dim in [0, u64::MAX] {
            assert!(Geometry::new(CacheShape { head_dim, ..DEFAULT_SHAPE }).is_err());
        }
    }
}
