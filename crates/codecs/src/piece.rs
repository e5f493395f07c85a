//! Cuts a piece of a request into blocks.

use std::ops::Range;

use fearless_simd::{Level, dispatch};

use super::error::Damaged;
use crate::{
    Coding, Content,
    block::{self, Grid, MAX_ROWS, Scheme},
    storage::{Element, KeyColumns},
};

/// Some tokens and heads of one region, densely packed.
///
/// Its content and cell size must have passed [`Coding::unsupported_reason`], and for an fp8 cache
/// [`Coding::acts_on`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Piece {
    /// What the cells hold.
    pub content: Content,
    /// The region's layer.
    pub layer: u32,
    /// The model's numbers of the heads.
    pub heads: Range<u32>,
    /// The tokens' positions in their request.
    pub tokens: Range<u32>,
    /// The bytes of one head for one token.
    pub cell_bytes: usize,
    /// Whether all tokens of a head come before the next head.
    pub heads_first: bool,
}

/// A block's header, and on a GPU the length that stands before it.
pub(crate) const SLOT_OVERHEAD: usize = 8;

pub(crate) struct Block {
    pub offset: usize,
    pub grid: Grid,
    pub head: u32,
    pub token: u32,
    pub is_keys: bool,
}

impl Block {
    pub fn scheme(&self, coding: &Coding, &Piece { content, layer, .. }: &Piece) -> Scheme {
        match coding {
            Coding::Lossless if content == Content::Fp8 => Scheme::Bytes(7),
            Coding::Lossless => Scheme::Lossless,
            Coding::Fp8 => Scheme::Fp8,
            Coding::Calibrated { .. } => unreachable!("it codes whole layers, not pieces"),
            Coding::Integers(table) => match table.bits(layer, self.head, self.token) {
                [bits, _] if self.is_keys => Scheme::ByChannel(bits),
                [_, bits] => Scheme::ByToken(bits),
            },
        }
    }
}

impl Piece {
    /// Its size as it lies in memory.
    pub fn raw_bytes(&self) -> usize {
        self.heads.len() * self.tokens.len() * self.cell_bytes
    }

    /// Room enough for its code, on a GPU too. A block that would grow is sent raw, after its header.
    pub fn most_coded_bytes(&self) -> usize {
        let most_blocks = 2 * self.heads.len() * (self.tokens.len() / MAX_ROWS + 2);
        self.raw_bytes() + most_blocks * SLOT_OVERHEAD
    }

    /// Codes `raw` into the front of `out`, and returns the bytes written.
    pub fn encode(&self, coding: &Coding, raw: &[u8], out: &mut [u8]) -> usize {
        let Some((plain, element)) = self.in_bf16_rows() else {
            return self.encode_at(Level::new(), coding, raw, out);
        };
        let mut values = element.round_to_bf16(raw);
        if let Some(columns) = self.key_columns() {
            values = columns.to_rows(&values);
        }
        plain.encode(coding, values.as_flattened(), out)
    }

    /// Fills `raw` from the front of `coded`, and returns the bytes read.
    pub fn decode(&self, coded: &[u8], raw: &mut [u8]) -> Result<usize, Damaged> {
        let Some((plain, element)) = self.in_bf16_rows() else {
            return self.decode_at(Level::new(), coded, raw);
        };
        let mut values = vec![[0; 2]; plain.raw_bytes() / 2];
        let read = plain.decode(coded, values.as_flattened_mut())?;
        if let Some(columns) = self.key_columns() {
            values = columns.to_pages(&values);
        }
        element.fill_from_bf16(&values, raw);
        Ok(read)
    }

    /// In a page that moves whole, keeps the slots from token `end` on from affecting any scale.
    pub fn mask_unwritten(&self, end: u32, raw: &mut [u8]) {
        let written = end.saturating_sub(self.tokens.start) as usize;
        if let Some(columns) = self.key_columns().filter(|it| (1..it.tokens).contains(&written)) {
            columns.repeat_last_token(written, self.content.split().1.bytes(), raw);
        }
    }

    fn key_columns(&self) -> Option<KeyColumns> {
        let (content, element) = self.content.split();
        let (tokens, channels) = (self.tokens.len(), self.cell_bytes / element.bytes() / 2);
        (content == Content::KeyColumns).then_some(KeyColumns { tokens, channels })
    }

    /// This piece as the blocks see it, unless it is stored so already.
    pub(crate) fn in_bf16_rows(&self) -> Option<(Self, Element)> {
        let (content, element) = self.content.split();
        let mut plain =
            Self { content, cell_bytes: self.cell_bytes / element.bytes() * 2, ..self.clone() };
        if content == Content::KeyColumns {
            (plain.content, plain.heads_first) = (Content::KeysAndValues, true);
        }
        (plain.content != self.content).then_some((plain, element))
    }

    fn encode_at(&self, level: Level, coding: &Coding, raw: &[u8], out: &mut [u8]) -> usize {
        if self.content == Content::Exact {
            out[..raw.len()].copy_from_slice(raw);
            return raw.len();
        }
        self.blocks().fold(0, |written, block| {
            let scheme = block.scheme(coding, self);
            let (raw, out) = (&raw[block.offset..], &mut out[written..]);
            written + dispatch!(level, simd => block::encode(simd, scheme, block.grid, raw, out))
        })
    }

    fn decode_at(&self, level: Level, coded: &[u8], raw: &mut [u8]) -> Result<usize, Damaged> {
        if self.content == Content::Exact {
            raw.copy_from_slice(coded.get(..raw.len()).ok_or(Damaged)?);
            return Ok(raw.len());
        }
        self.blocks().try_fold(0, |read, block| {
            let (coded, raw) = (&coded[read..], &mut raw[block.offset..]);
            Ok(read + dispatch!(level, simd => block::decode(simd, block.grid, coded, raw))?)
        })
    }

    /// Blocks break at multiples of [`MAX_ROWS`] tokens, so a guide's edges fall between them.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = Block> + use<> {
        let Self { content, heads, tokens, .. } = self.clone();
        let (cell, group) = (self.cell_bytes, MAX_ROWS as u32);
        let (head_stride, stride) = match self.heads_first {
            true => (self.tokens.len() * cell, cell),
            false => (cell, self.heads.len() * cell),
        };
        let parts = if content == Content::KeysAndValues { 2 } else { 1 };
        let groups = tokens.start / group..tokens.end.div_ceil(group);
        let places = heads.clone().flat_map(move |head| groups.clone().map(move |g| (head, g)));
        places.flat_map(move |(head, index)| {
            let token = (index * group).max(tokens.start);
            let end = (index * group).saturating_add(group).min(tokens.end);
            let start = (head - heads.start) as usize * head_stride
                + (token - tokens.start) as usize * stride;
            (0..parts).map(move |part| Block {
                offset: start + part * cell / 2,
                grid: Grid { rows: (end - token) as usize, row_bytes: cell / parts, stride },
                head,
                token,
                is_keys: part == 0 && content != Content::Values,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;
    use crate::Codec;

    /// Peers with different CPUs must agree, and `bench` predicts what will land.
    #[test]
    fn every_instruction_set_gives_the_same_bytes() {
        let mut rng = SmallRng::seed_from_u64(1);
        let (content, heads, tokens) = (Content::KeysAndValues, 0..8, 0..48);
        let piece = Piece { content, layer: 0, heads, tokens, cell_bytes: 256, heads_first: true };
        let value = |_| half::bf16::from_f32(rng.random_range(-2f32..2.0).powi(3)).to_le_bytes();
        let raw: Vec<u8> = (0..piece.raw_bytes() / 2).flat_map(value).collect();
        for coding in Codec::UNIFORM.iter().filter_map(|codec| codec.coding(0..48)) {
            let [best, plain] = [Level::new(), Level::baseline()].map(|level| {
                let (mut coded, mut back) = (vec![0; piece.most_coded_bytes()], raw.clone());
                piece.encode_at(level, &coding, &raw, &mut coded);
                piece.decode_at(level, &coded, &mut back).unwrap();
                (coded, back)
            });
            assert!(best == plain, "{coding:?}");
        }
    }
}
