//! The shape of the cache that a sweep moves.

use std::ops::Range;

use kvferry_model::{self as model, CacheDtype, CellContent, Source};
use kvferry_results::transfer::CacheShape;
use kvferry_transfer::Codebook;
use serde::{Deserialize, Serialize};

use super::error::{Result, require};

const BF16_BYTES: u64 = 2;
pub(super) const MAX_LAYERS: u64 = 1024;
pub(super) const MAX_TOKEN_BYTES: u64 = 64 << 20;

/// The cache of Qwen3-30B-A3B in bf16: 98,304 bytes a token.
pub const DEFAULT_SHAPE: CacheShape = CacheShape {
    layers: 48,
    kv_heads: 4,
    head_dim: 128,
    element_bytes: BF16_BYTES,
    page_tokens: 16,
};

/// A cache, by kind of layer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Shape {
    pub(super) parts: Vec<Part>,
    pub(super) page_tokens: u64,
    /// The same in the result's terms, which fit only a cache whose layers are all alike.
    #[serde(skip)]
    pub(super) uniform: Option<CacheShape>,
}

/// Layers that keep the same thing.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Part {
    pub layers: Vec<u32>,
    pub heads: u64,
    /// Of one head and token, keys and values together.
    pub cell_bytes: u64,
    pub cells: Cells,
    pub span: Span,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Cells {
    /// In bf16.
    KeysAndValues,
    /// Two equal halves of no type of number.
    Halves,
    /// Any other vector in bf16.
    Vector,
    /// What no codec changes.
    Exact,
    /// Numbers in fp8.
    Fp8,
}

/// The cells that a part keeps of a prompt.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Span {
    All,
    Last(u64),
    /// One for each so many tokens.
    Every(u64),
    Fixed,
}

impl Span {
    pub fn kept(self, tokens: u32) -> Range<u32> {
        match self {
            Self::All => 0..tokens,
            Self::Last(size) => u64::from(tokens).saturating_sub(size.max(1)) as u32..tokens,
            Self::Every(ratio) => 0..(u64::from(tokens) / ratio.max(1)) as u32,
            Self::Fixed => 0..1,
        }
    }
}

impl Part {
    /// Of one cell in every head and layer.
    pub fn unit_bytes(&self) -> u64 {
        (self.layers.len() as u64).saturating_mul(self.heads).saturating_mul(self.cell_bytes)
    }
}

impl Shape {
    /// What a request of this length moves.
    pub fn bytes(&self, tokens: u32) -> u64 {
        let bytes = |it: &Part| it.unit_bytes().saturating_mul(it.span.kept(tokens).len() as u64);
        self.parts.iter().map(bytes).fold(0, u64::saturating_add)
    }
}

impl From<CacheShape> for Shape {
    fn from(shape: CacheShape) -> Self {
        let part = Part {
            // One layer too many is enough to be refused.
            layers: (0..shape.layers.min(MAX_LAYERS + 1) as u32).collect(),
            heads: shape.kv_heads,
            cell_bytes: shape.head_dim.saturating_mul(shape.element_bytes).saturating_mul(2),
            cells: match shape.element_bytes {
                BF16_BYTES => Cells::KeysAndValues,
                _ => Cells::Halves,
            },
            span: Span::All,
        };
        Self { parts: vec![part], page_tokens: shape.page_tokens, uniform: Some(shape) }
    }
}

impl From<&model::Part> for Part {
    fn from(part: &model::Part) -> Self {
        Self {
            layers: part.layers.iter().map(|&it| it.try_into().unwrap_or(u32::MAX)).collect(),
            heads: part.heads,
            cell_bytes: part.cell_bytes,
            cells: match part.content {
                CellContent::KeysAndValues => Cells::KeysAndValues,
                CellContent::Vector => Cells::Vector,
                CellContent::Fp8 => Cells::Fp8,
                CellContent::Exact => Cells::Exact,
            },
            span: match part.span {
                model::Span::All => Span::All,
                model::Span::Window(size) | model::Span::Chunk(size) => Span::Last(size),
                model::Span::Every(ratio) => Span::Every(ratio),
                model::Span::Fixed => Span::Fixed,
            },
        }
    }
}

/// The cache of a model: a hub name, a folder or a config. Only the config is read.
pub fn model_shape(name: &str, dtype: CacheDtype) -> model::Result<Shape> {
    let cache = Source::cache_of(name, dtype)?;
    let parts = Vec::from_iter(cache.parts.iter().map(Part::from));
    let uniform = match &parts[..] {
        [part @ Part { cells: Cells::KeysAndValues, span: Span::All, .. }] => Some(CacheShape {
            layers: part.layers.len() as u64,
            kv_heads: part.heads,
            head_dim: part.cell_bytes / 2 / BF16_BYTES,
            ..DEFAULT_SHAPE
        }),
        _ => None,
    };
    Ok(Shape { parts, page_tokens: DEFAULT_SHAPE.page_tokens, uniform })
}

/// The attention layers of the model that a codebook was fitted to, each keeping every token.
pub fn codebook_shape(codebook: &Codebook) -> Shape {
    let facts = codebook.facts();
    let [layers, kv_heads, head_dim] =
        [facts.layers.len(), facts.kv_heads, facts.head_dim].map(|count| count as u64);
    let mut shape = Shape::from(CacheShape { layers, kv_heads, head_dim, ..DEFAULT_SHAPE });
    shape.parts[0].layers = facts.layers.iter().map(|layer| layer.index).collect();
    shape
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::geometry::Geometry;

    #[test]
    fn a_size_gives_a_shape_of_exactly_that_size() {
        assert_eq!(shape_of_size(98_304).unwrap(), DEFAULT_SHAPE);
        for bytes in (2..300_000).step_by(202).chain([23_040, MAX_TOKEN_BYTES]) {
            let geometry = Geometry::new(&shape_of_size(bytes).unwrap().into()).unwrap();
            assert_eq!(geometry.bytes(&geometry.pages_for(16)), 16 * bytes);
        }
    }

    #[test]
    fn impossible_sizes_and_shapes_are_refused() {
        for bytes in [0, 1, 1001, MAX_TOKEN_BYTES + 2, u64::MAX] {
            assert!(shape_of_size(bytes).is_err(), "{bytes}");
        }
        for head_dim in [0, u64::MAX] {
            assert!(Geometry::new(&CacheShape { head_dim, ..DEFAULT_SHAPE }.into()).is_err());
        }
    }
}
