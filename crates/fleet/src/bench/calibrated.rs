//! A pool for the calibrated codec, which shrinks only what looks like its model's cache.
//!
//! Keys depend on their position, so the sender's pool holds one synthetic prompt, and each request
//! is a beginning of it. The receiver makes the same pool, to compare with.

use std::collections::BTreeMap;
use std::ops::Range;

use kvferry_codecs::Content;
use kvferry_codecs::calibrated::{Rows, Synthetic};

use super::Placement;
use super::cache::{Cache, Request};
use super::error::{Error, Result};
use super::geometry::{Geometry, Ids};
use super::rotation::{Rotation, Side, Stream};

/// So many pages go through the transforms at once.
const BLOCK_PAGES: usize = 16;

/// Some tokens of one layer, page by page.
type Block = [(u32, Range<u32>)];

/// Overwrites the keys and values in a sender's pool.
pub(super) fn fill(cache: &Cache, synthetic: Synthetic, placement: Placement) -> Result<()> {
    let (geometry, layers) = (&cache.geometry, coded_layers(&cache.geometry));
    let order = Rotation::whole(&cache.extent.pages, placement, Side::Sender(Stream::Beside)).order;
    let Some(group) = layers.values().next().map(|it| geometry.tensors[it[0]].group) else {
        return Ok(());
    };
    // All groups of keys and values reach as far as the prompt.
    let size = geometry.groups[group].page_tokens;
    for first in (0..order[group].len()).step_by(BLOCK_PAGES) {
        let places = first..order[group].len().min(first + BLOCK_PAGES);
        let tokens = places.start as u32 * size..places.end as u32 * size;
        for (layer, rows) in synthetic.layers(tokens.clone()) {
            for &region in layers.get(&layer).into_iter().flatten() {
                let tensor = &geometry.tensors[region];
                let pages = order[tensor.group].iter().skip(first).take(places.len());
                for (&page, start) in pages.zip(tokens.clone().step_by(size as usize)) {
                    let piece = tensor.piece(start..start + size);
                    let mut raw = vec![0; piece.raw_bytes()];
                    rows.write(tokens.start, &piece, &mut raw);
                    cache.pool.write(geometry.offset(&cache.extent, region, page, start), &raw)?;
                }
            }
        }
    }
    Ok(())
}

/// Checks that each token's keys and values in `cache` are within the codec's error of `source`'s.
pub(super) fn check(
    cache: &Cache,
    source: &Cache,
    synthetic: Synthetic,
    request: &Request,
) -> Result<()> {
    for (layer, regions) in coded_layers(&cache.geometry) {
        let group = cache.geometry.tensors[regions[0]].group;
        let pieces = |ids: &Ids| {
            let tokens = cache.geometry.groups[group].pieces(request.tokens);
            Vec::from_iter(ids[group].iter().copied().zip(tokens))
        };
        let (from, to) = (pieces(&request.from), pieces(&request.to));
        for (from, to) in from.chunks(BLOCK_PAGES).zip(to.chunks(BLOCK_PAGES)) {
            let (sent, landed) = (read(source, &regions, from)?, read(cache, &regions, to)?);
            if !synthetic.is_close(layer, tokens_of(to), &sent, &landed) {
                let (tokens, region, page) = (request.tokens, regions[0], to[0].0);
                return Err(Error::WrongBytes { tokens, region, page });
            }
        }
    }
    Ok(())
}

/// Each layer's regions of keys and values.
fn coded_layers(geometry: &Geometry) -> BTreeMap<u32, Vec<usize>> {
    let mut layers = BTreeMap::<_, Vec<_>>::new();
    for (region, tensor) in geometry.tensors.iter().enumerate() {
        if tensor.content != Content::Exact {
            layers.entry(tensor.layer).or_default().push(region);
        }
    }
    layers
}

fn tokens_of(block: &Block) -> Range<u32> {
    block[0].1.start..block[block.len() - 1].1.end
}

fn read(cache: &Cache, regions: &[usize], block: &Block) -> Result<Rows> {
    let (geometry, all) = (&cache.geometry, tokens_of(block));
    let channels = geometry.tensors[regions[0]].row_bytes() / size_of::<u16>();
    let mut rows = Rows::zeros(all.len() * channels);
    for &region in regions {
        for (page, tokens) in block {
            let piece = geometry.tensors[region].piece(tokens.clone());
            let mut raw = vec![0; piece.raw_bytes()];
            cache
                .pool
                .read(geometry.offset(&cache.extent, region, *page, tokens.start), &mut raw)?;
            rows.read(all.start, &piece, &raw);
        }
    }
    Ok(rows)
}
