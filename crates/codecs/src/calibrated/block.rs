//! The tokens that are coded together, and the bytes that their symbols travel in.

use std::ops::Range;

use super::{
    Layer, decode_symbols, encode_symbols,
    entropy::{MOST_TOKENS, take},
};
use crate::Damaged;

/// The first tokens draw much of all attention and are unlike any others, so they travel exactly.
pub const SINK_TOKENS: u32 = 4;
/// The prompt's last tokens are read most, and get finer steps.
const RECENT_TOKENS: u32 = 64;
const LATEST_TOKENS: u32 = 16;
const STEP_SIZES: usize = 5;

/// What one call codes.
#[derive(Debug, Clone)]
pub struct Block {
    /// Their positions in the request; fewer than 65,536.
    pub tokens: Range<u32>,
    /// The model's numbers of the KV heads: whole groups.
    pub heads: Range<u32>,
    /// The length of the whole prompt.
    pub prompt_tokens: u32,
    /// Slots from this position on hold nothing, and arrive with other content.
    pub written: u32,
    /// See [`Facts::step`](super::Facts::step).
    pub step: f32,
}

impl Block {
    /// The most that [`Quantised::encode`] writes.
    pub fn most_coded_bytes(&self, head_dim: usize) -> usize {
        // A token takes 4 bytes a value if it is exact, and a symbol in an escape under 5.
        let (heads, width) = (self.heads.len(), 2 * head_dim);
        let segments = self.tokens.len() / MOST_TOKENS + STEP_SIZES;
        4 + heads * (2 + self.tokens.len() * (3 + 6 * width) + segments * width)
    }

    /// Each token's step: 0 if it travels exactly, and infinite if it is not written.
    pub fn steps(&self) -> Vec<f32> {
        let step = |position| match self.prompt_tokens.saturating_sub(position) {
            _ if position >= self.written => f32::INFINITY,
            _ if position < SINK_TOKENS => 0.0,
            ..=LATEST_TOKENS => self.step / 8.0,
            from_end if from_end <= RECENT_TOKENS => self.step / 4.0,
            _ => self.step,
        };
        self.tokens.clone().map(step).collect()
    }
}

/// A row that travels exactly: its `group * tokens + token`, and its keys and values as the cache
/// holds them.
pub type ExactRow = (usize, Vec<f32>);

/// What the transforms make of a block, and the entropy coder carries.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Quantised {
    /// `[groups, tokens, width]`.
    pub symbols: Vec<i16>,
    /// In order.
    pub exact: Vec<ExactRow>,
}

impl Quantised {
    /// Appends its code.
    pub fn encode(&self, layer: &Layer, block: &Block, out: &mut Vec<u8>) {
        let (tokens, width) = (block.tokens.len(), layer.width());
        block.write_code(layer, &self.exact, out, |group, segment, out| {
            let symbols = &self.symbols[(group * tokens + segment.start) * width..];
            encode_symbols(&symbols[..segment.len() * width], width, out);
        });
    }

    /// The reverse of [`Self::encode`], given all that it wrote.
    pub fn decode(layer: &Layer, block: &Block, coded: &[u8]) -> Result<Self, Damaged> {
        let (tokens, width) = (block.tokens.len(), layer.width());
        let mut symbols = vec![0; layer.groups_of(&block.heads).len() * tokens * width];
        let exact = block.read_code(layer, coded, |group, segment, coded| {
            let symbols = &mut symbols[(group * tokens + segment.start) * width..];
            decode_symbols(coded, width, &mut symbols[..segment.len() * width])
        })?;
        Ok(Self { symbols, exact })
    }
}

/// A block's code, around its streams. Those are visited by group and then by segment.
impl Block {
    /// The stretches of its tokens that share a step and their streams. Other tokens have no symbols.
    pub(crate) fn segments(&self) -> Vec<Range<usize>> {
        let (steps, mut end) = (self.steps(), 0);
        let runs = steps.chunk_by(|a, b| a == b).flat_map(|run| run.chunks(MOST_TOKENS));
        let place = |run: &[f32]| {
            end += run.len();
            run[0].is_normal().then_some(end - run.len()..end)
        };
        runs.filter_map(place).collect()
    }

    pub(crate) fn write_code(
        &self,
        layer: &Layer,
        exact: &[ExactRow],
        out: &mut Vec<u8>,
        mut streams: impl FnMut(usize, &Range<usize>, &mut Vec<u8>),
    ) {
        let (start, tokens, segments) = (out.len(), self.tokens.len(), self.segments());
        for group in 0..layer.groups_of(&self.heads).len() {
            segments.iter().for_each(|segment| streams(group, segment, out));
            let exact = exact.iter().filter(|it| it.0 / tokens == group);
            out.extend((exact.clone().count() as u16).to_le_bytes());
            for (row, values) in exact {
                out.extend(((row % tokens) as u16).to_le_bytes());
                write_exactly(values, out);
            }
        }
        out.extend(crc_fast::crc32_iscsi(&out[start..]).to_le_bytes());
    }

    pub(crate) fn read_code(
        &self,
        layer: &Layer,
        coded: &[u8],
        mut streams: impl FnMut(usize, &Range<usize>, &mut &[u8]) -> Result<(), Damaged>,
    ) -> Result<Vec<ExactRow>, Damaged> {
        let (mut coded, sum) = coded.split_last_chunk().ok_or(Damaged)?;
        if crc_fast::crc32_iscsi(coded) != u32::from_le_bytes(*sum) {
            return Err(Damaged);
        }
        let (tokens, segments, mut exact) = (self.tokens.len(), self.segments(), Vec::new());
        for group in 0..layer.groups_of(&self.heads).len() {
            segments.iter().try_for_each(|segment| streams(group, segment, &mut coded))?;
            for _ in 0..u16::from_le_bytes(take(&mut coded)?) {
                let token = usize::from(u16::from_le_bytes(take(&mut coded)?));
                (token < tokens).then_some(()).ok_or(Damaged)?;
                exact.push((group * tokens + token, read_exactly(&mut coded, layer.width())?));
            }
        }
        coded.is_empty().then_some(exact).ok_or(Damaged)
    }
}

/// A byte says whether 2 or 4 bytes a value follow: the high ones of each `f32`.
fn write_exactly(values: &[f32], out: &mut Vec<u8>) {
    let size = if values.iter().all(|value| value.to_bits() as u16 == 0) { 2 } else { 4 };
    out.push(size as u8);
    values.iter().for_each(|value| out.extend(&value.to_le_bytes()[4 - size..]));
}

fn read_exactly(coded: &mut &[u8], count: usize) -> Result<Vec<f32>, Damaged> {
    let [size] = take(coded)?;
    let value = |_| match size {
        2 => take(coded).map(|[low, high]| f32::from_le_bytes([0, 0, low, high])),
        4 => take(coded).map(f32::from_le_bytes),
        _ => Err(Damaged),
    };
    (0..count).map(value).collect()
}
