//! A layer's cache as the model has it, and as the codecs do.

use half::bf16;
use kvferry_codecs::calibrated::Rows;
use kvferry_codecs::{Codec, Content, Piece};
use kvferry_model::LayerCache;

use super::shape::Shape;

const PAGE_TOKENS: usize = 16;

pub(super) fn rows(cache: &LayerCache) -> Rows {
    let LayerCache::Kv { keys, values } = cache else { return Rows::default() };
    let [keys, values] = [keys, values].map(|half| half.iter().map(|it| it.to_f32()).collect());
    Rows { keys, values }
}

pub(super) fn cache(Rows { keys, values }: &Rows) -> LayerCache {
    let [keys, values] =
        [keys, values].map(|half| half.iter().copied().map(bf16::from_f32).collect());
    LayerCache::Kv { keys, values }
}

/// What lands after a transfer with `int4`.
pub(super) fn through_int4(shape: Shape, cache: &LayerCache) -> LayerCache {
    let (mut cache, coding) = (cache.clone(), Codec::Int4.coding(0..0).expect("int4 is a coding"));
    let LayerCache::Kv { keys, values } = &mut cache else { return cache };
    let (heads, width) = (0..shape.kv_heads as u32, shape.kv_heads * shape.head_dim);
    for (content, half) in [(Content::Keys, keys), (Content::Values, values)] {
        for page in half.chunks_mut(PAGE_TOKENS * width) {
            let (tokens, cell_bytes) = (0..(page.len() / width) as u32, 2 * shape.head_dim);
            let piece = Piece {
                content,
                layer: 0,
                heads: heads.clone(),
                tokens,
                cell_bytes,
                heads_first: false,
            };
            let (raw, mut coded) =
                (bytemuck::cast_slice_mut(page), vec![0; piece.most_coded_bytes()]);
            piece.encode(&coding, raw, &mut coded);
            piece.decode(&coded, raw).expect("it was just encoded");
        }
    }
    cache
}
