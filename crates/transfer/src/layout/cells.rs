//! Where a block's keys and values lie, for code that indexes a pool as an array of numbers.

use std::ops::Range;

use super::{Geometry, Layout, PageMap};
use crate::{Result, config::transforms::Cells, error::require};

impl Layout {
    /// Each coded layer with its heads, if all their numbers lie at multiples of their size.
    pub(crate) fn indexable_layers(&self) -> Result<Vec<(u32, Range<u32>)>> {
        let mut layers = Vec::new();
        for it in self.regions.iter().filter(|it| !it.content.stays_exact()) {
            let places = [it.offset, it.page_stride, it.token_stride, it.head_stride];
            require!(
                places.iter().all(|bytes| bytes.is_multiple_of(it.content.element().1)),
                "the offset and strides of {it} must be multiples of the size of its numbers"
            );
            layers.push((it.layer, it.heads.clone()));
        }
        layers.dedup();
        Ok(layers)
    }
}

impl Geometry {
    /// Its keys if `half` is 0, and its values if it is 1. `None` if it does not hold those.
    pub fn cells(
        &self,
        half: usize,
        pages: &PageMap,
        tokens: Range<u32>,
        first_head: u32,
    ) -> Option<Cells> {
        let (halves, page_tokens) = (self.content.halves(), u64::from(self.page_tokens));
        let row_bytes = if halves == [true; 2] { self.cell_bytes / 2 } else { self.cell_bytes };
        let element = self.content.element().1;
        let (skipped, token_stride, channel_stride) = match (self.content.has_key_columns(), half) {
            (true, 0) => (0, element, page_tokens * element),
            (true, _) => (page_tokens * row_bytes, row_bytes, element),
            (false, 0) => (0, self.token_stride, element),
            (false, _) => (self.cell_bytes - row_bytes, self.token_stride, element),
        };
        let start = self.offset + u64::from(first_head - self.heads.start) * self.head_stride;
        let offset = |token| {
            let page = u64::from(pages.locate(self.group, token, self.page_tokens).0);
            start
                + skipped
                + page * self.page_stride
                + u64::from(token) % page_tokens * token_stride
        };
        halves[half].then(|| Cells {
            pool: self.pool,
            content: self.content,
            offsets: tokens.map(offset).collect(),
            head_stride: self.head_stride,
            channel_stride,
        })
    }
}
