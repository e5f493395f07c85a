//! The tokens that are coded together, and the bytes that their symbols travel in.

use std::ops::Range;

use super::{
    Layer, decode_symbols, encode_symbols,
    entropy::{BAND, take},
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
        4 + heads * (2 + self.tokens.len() * (3 + 6 * width) + STEP_SIZES * (width / BAND + 24))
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

/// What the transforms make of a block, and the entropy coder carries.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Quantised {
    /// `[groups, tokens, width]`.
    pub symbols: Vec<i16>,
    /// The rows that travel exactly, in order: each its `group * tokens + token`, and its keys and
    /// values as the cache holds them.
    pub exact: Vec<(usize, Vec<f32>)>,
}

impl Quantised {
    /// Appends its code.
    pub fn encode(&self, layer: &Layer, block: &Block, out: &mut Vec<u8>) {
        let (start, steps, width) = (out.len(), block.steps(), layer.width());
        for (group, symbols) in self.symbols.chunks(steps.len() * width).enumerate() {
            runs(&steps, width).for_each(|run| encode_symbols(&symbols[run], width, out));
            let exact = self.exact.iter().filter(|it| it.0 / steps.len() == group);
            out.extend((exact.clone().count() as u16).to_le_bytes());
            for (row, values) in exact {
                out.extend(((row % steps.len()) as u16).to_le_bytes());
                write_exactly(values, out);
            }
        }
        out.extend(crc_fast::crc32_iscsi(&out[start..]).to_le_bytes());
    }

    /// The reverse of [`Self::encode`], given all that it wrote.
    pub fn decode(layer: &Layer, block: &Block, coded: &[u8]) -> Result<Self, Damaged> {
        let (mut coded, sum) = coded.split_last_chunk().ok_or(Damaged)?;
        if crc_fast::crc32_iscsi(coded) != u32::from_le_bytes(*sum) {
            return Err(Damaged);
        }
        let (steps, width) = (block.steps(), layer.width());
        let mut symbols = vec![0; layer.groups_of(&block.heads).len() * steps.len() * width];
        let mut exact = Vec::new();
        for (group, symbols) in symbols.chunks_mut(steps.len() * width).enumerate() {
            runs(&steps, width)
                .try_for_each(|run| decode_symbols(&mut coded, width, &mut symbols[run]))?;
            for _ in 0..u16::from_le_bytes(take(&mut coded)?) {
                let token = usize::from(u16::from_le_bytes(take(&mut coded)?));
                steps.get(token).ok_or(Damaged)?;
                exact.push((group * steps.len() + token, read_exactly(&mut coded, width)?));
            }
        }
        coded.is_empty().then_some(Self { symbols, exact }).ok_or(Damaged)
    }
}

/// The symbols of each run of tokens that share a step, and are rounded at all.
fn runs(steps: &[f32], width: usize) -> impl Iterator<Item = Range<usize>> {
    let places = steps.chunk_by(|a, b| a == b).scan(0, move |end, run| {
        Some((run[0], std::mem::replace(end, *end + run.len() * width)..*end))
    });
    places.filter(|run| run.0.is_normal()).map(|run| run.1)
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
