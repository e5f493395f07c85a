//! One strided tensor of a cache.

use std::{fmt, ops::Range};

use borsh::{BorshDeserialize, BorshSerialize};

use crate::{Content, Result, error::require};

/// With these two, listing the byte ranges of one page takes bounded memory and time.
const MAX_PAGE_CELLS: u64 = 1 << 18;
const MAX_PAGE_BYTES: u64 = 1 << 30;

/// One paged tensor, such as a layer's keys: a grid of cells, one for each page, head and token.
///
/// A cell is a run of bytes that is never split. It starts at
/// `offset + page * page_stride + (head - first_head) * head_stride + token * token_stride`.
/// Peers match regions by layer and name, and may differ in every stride, in the page size and in
/// the heads that they hold.
///
/// An MLA latent is a region with one head. A recurrent state has one token a page and a page list
/// of its own (see [`Region::group`]); a state made of parts that are sharded apart is one region
/// for each part.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Region(pub(crate) Geometry);

impl Region {
    /// One page of one token and one head, at the start of pool 0, in group 0.
    pub fn new(layer: u32, name: impl Into<String>, cell_bytes: usize) -> Self {
        Self(Geometry {
            layer,
            name: name.into(),
            group: 0,
            pool: 0,
            offset: 0,
            cell_bytes: cell_bytes as u64,
            pages: 1,
            page_stride: 0,
            page_tokens: 1,
            token_stride: 0,
            heads: 0..1,
            total_heads: 1,
            head_stride: 0,
            content: Content::Unknown,
        })
    }

    /// Places the region `offset` bytes into the engine's pool with this index.
    pub fn at(mut self, pool: usize, offset: usize) -> Self {
        (self.0.pool, self.0.offset) = (pool.try_into().unwrap_or(u32::MAX), offset as u64);
        self
    }

    /// Sets the number of pages and the bytes from one to the next.
    pub fn pages(mut self, count: u32, stride: usize) -> Self {
        (self.0.pages, self.0.page_stride) = (count, stride as u64);
        self
    }

    /// Sets the tokens in a page and the bytes from one to the next.
    pub fn tokens(mut self, per_page: u32, stride: usize) -> Self {
        (self.0.page_tokens, self.0.token_stride) = (per_page, stride as u64);
        self
    }

    /// Sets which of the model's `total` heads lie here, and the bytes from one to the next.
    pub fn heads(mut self, held: Range<u32>, total: u32, stride: usize) -> Self {
        (self.0.heads, self.0.total_heads, self.0.head_stride) = (held, total, stride as u64);
        self
    }

    /// Says what the cells hold, which a [`Codec`](crate::Codec) needs to know.
    pub fn holds(mut self, content: Content) -> Self {
        self.0.content = content;
        self
    }

    /// Sets which of a request's page lists applies: see [`Pages::group`](crate::Pages::group).
    pub fn group(mut self, group: u32) -> Self {
        self.0.group = group;
        self
    }
}

/// A region's fields, as they travel in the handshake.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct Geometry {
    pub layer: u32,
    pub name: String,
    pub group: u32,
    pub pool: u32,
    pub offset: u64,
    pub cell_bytes: u64,
    pub pages: u32,
    pub page_stride: u64,
    pub page_tokens: u32,
    pub token_stride: u64,
    pub heads: Range<u32>,
    pub total_heads: u32,
    pub head_stride: u64,
    pub content: Content,
}

impl Geometry {
    pub fn key(&self) -> (u32, &str) {
        (self.layer, &self.name)
    }

    /// Each axis as (stride, length).
    fn axes(&self) -> [(u64, u64); 3] {
        [
            (self.page_stride, self.pages.into()),
            (self.token_stride, self.page_tokens.into()),
            (self.head_stride, self.heads.len() as u64),
        ]
    }

    /// One past the region's last byte, unless that overflows.
    pub fn end(&self) -> Option<u64> {
        self.axes().into_iter().try_fold(self.offset.checked_add(self.cell_bytes)?, |end, axis| {
            end.checked_add(axis.0.checked_mul(axis.1.checked_sub(1)?)?)
        })
    }

    /// Whether a page holds all tokens of one head before those of the next.
    pub fn heads_first(&self) -> bool {
        self.heads.len() == 1 || (self.page_tokens > 1 && self.head_stride > self.token_stride)
    }

    pub fn validate(&self) -> Result<()> {
        let mut axes = self.axes();
        require!(
            self.cell_bytes > 0 && axes.iter().all(|axis| axis.1 > 0),
            "{self} is empty: it needs bytes, pages, tokens and heads"
        );
        require!(
            self.heads.end <= self.total_heads,
            "{self} holds heads {:?} of only {}",
            self.heads,
            self.total_heads
        );
        let cells = u64::from(self.page_tokens) * self.heads.len() as u64;
        require!(
            cells <= MAX_PAGE_CELLS && cells.saturating_mul(self.cell_bytes) <= MAX_PAGE_BYTES,
            "a page of {self} has more than {MAX_PAGE_CELLS} cells or 1 GiB; use smaller pages"
        );
        require!(self.end().is_some_and(|end| end < 1 << 48), "{self} ends beyond any memory");
        axes.sort_unstable();
        let mut extent = self.cell_bytes;
        for (stride, length) in axes.into_iter().filter(|axis| axis.1 > 1) {
            require!(
                stride >= extent,
                "cells of {self} overlap: a stride of {stride} bytes steps over {extent}"
            );
            extent += stride * (length - 1);
        }
        Ok(())
    }
}

impl fmt::Display for Geometry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "region {:?} of layer {}", self.name, self.layer)
    }
}
