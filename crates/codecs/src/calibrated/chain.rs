//! Codes some tokens layer after layer, each layer from what the receiver has of the one before.

use std::{collections::HashMap, ops::Range};

use super::{
    Layer, Rotation, Rows, decode_symbols, encode_symbols,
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
    /// The most that [`Chain::encode`] writes.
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

/// A layer, its tokens and its heads.
type Place = (u32, Range<u32>, Range<u32>);

/// What one side remembers between layers. Both must code the same blocks in the same order.
#[derive(Debug, Default)]
pub struct Chain {
    /// Each group's coefficients.
    known: HashMap<Place, Vec<Vec<f32>>>,
    rotation: (Vec<f32>, Range<u32>, Rotation),
}

impl Chain {
    /// Appends the code of `rows`.
    pub fn encode(&mut self, layer: &Layer, block: &Block, rows: &Rows, out: &mut Vec<u8>) {
        let (start, steps, groups) = (out.len(), block.steps(), layer.groups_of(&block.heads));
        let mut plain = rows.clone();
        let rotation = self.rotation(layer, block);
        rotation.remove(layer.context, &mut plain.keys, block.heads.len(), layer.head_dim);
        let mut guesses = self.guesses(layer, block);
        for (group, (transform, guess)) in groups.iter().zip(&mut guesses).enumerate() {
            let (width, half) = (transform.width(), transform.width() / 2);
            let joined = plain.group(group, groups.len(), half);
            let (symbols, exact) = transform.quantise(&joined, guess, &steps);
            transform.correct(guess, &symbols, &steps);
            runs(&steps, width).for_each(|run| encode_symbols(&symbols[run], width, out));
            out.extend((exact.len() as u16).to_le_bytes());
            for token in exact {
                out.extend((token as u16).to_le_bytes());
                let at = (token * groups.len() + group) * half;
                write_exactly([&rows.keys[at..][..half], &rows.values[at..][..half]].concat(), out);
            }
        }
        self.known.insert(key(layer.facts.index, block), guesses);
        out.extend(crc_fast::crc32_iscsi(&out[start..]).to_le_bytes());
    }

    /// The reverse of [`Self::encode`], given all that it wrote. An error ends the chain.
    pub fn decode(&mut self, layer: &Layer, block: &Block, coded: &[u8]) -> Result<Rows, Damaged> {
        let (mut coded, sum) = coded.split_last_chunk().ok_or(Damaged)?;
        if crc_fast::crc32_iscsi(coded) != u32::from_le_bytes(*sum) {
            return Err(Damaged);
        }
        let (steps, groups) = (block.steps(), layer.groups_of(&block.heads));
        let (width, half) = (groups[0].width(), groups[0].width() / 2);
        let (mut rows, mut exact) = (Rows::zeros(steps.len() * groups.len() * half), Vec::new());
        let mut guesses = self.guesses(layer, block);
        for (group, (transform, guess)) in groups.iter().zip(&mut guesses).enumerate() {
            let mut symbols = vec![0; guess.len()];
            runs(&steps, width)
                .try_for_each(|run| decode_symbols(&mut coded, width, &mut symbols[run]))?;
            transform.correct(guess, &symbols, &steps);
            rows.set_group(group, groups.len(), half, &transform.synthesise(guess));
            for _ in 0..u16::from_le_bytes(take(&mut coded)?) {
                let token = usize::from(u16::from_le_bytes(take(&mut coded)?));
                steps.get(token).ok_or(Damaged)?;
                exact.push((
                    (token * groups.len() + group) * half,
                    read_exactly(&mut coded, width)?,
                ));
            }
        }
        let rotation = self.rotation(layer, block);
        rotation.restore(layer.context, &mut rows.keys, block.heads.len(), layer.head_dim);
        for (at, joined) in exact {
            rows.keys[at..][..half].copy_from_slice(&joined[..half]);
            rows.values[at..][..half].copy_from_slice(&joined[half..]);
        }
        self.known.insert(key(layer.facts.index, block), guesses);
        coded.is_empty().then_some(rows).ok_or(Damaged)
    }

    /// Each group's coefficients in a layer that was coded, and that none has followed yet.
    pub fn coefficients(&self, layer: u32, block: &Block) -> Option<&[Vec<f32>]> {
        self.known.get(&key(layer, block)).map(Vec::as_slice)
    }

    /// The layer before is missing at the start of a pipeline stage, which only costs bytes.
    fn guesses(&mut self, layer: &Layer, block: &Block) -> Vec<Vec<f32>> {
        let before = layer.facts.after.and_then(|index| self.known.remove(&key(index, block)));
        let guess = |(group, transform): (usize, &super::transform::Transform)| {
            transform.predict(before.as_ref().map(|it| &it[group][..]), block.tokens.len())
        };
        layer.groups_of(&block.heads).iter().enumerate().map(guess).collect()
    }

    fn rotation(&mut self, layer: &Layer, block: &Block) -> &Rotation {
        let (frequencies, tokens) = (&layer.facts.frequencies, &block.tokens);
        if (&self.rotation.0, &self.rotation.1) != (frequencies, tokens) {
            let rotation = Rotation::new(frequencies, tokens.clone());
            self.rotation = (frequencies.clone(), tokens.clone(), rotation);
        }
        &self.rotation.2
    }
}

fn key(layer: u32, block: &Block) -> Place {
    (layer, block.tokens.clone(), block.heads.clone())
}

/// The symbols of each run of tokens that share a step, and are rounded at all.
fn runs(steps: &[f32], width: usize) -> impl Iterator<Item = Range<usize>> {
    let places = steps.chunk_by(|a, b| a == b).scan(0, move |end, run| {
        Some((run[0], std::mem::replace(end, *end + run.len() * width)..*end))
    });
    places.filter(|run| run.0.is_normal()).map(|run| run.1)
}

/// A byte says whether 2 or 4 bytes a value follow: the high ones of each `f32`.
fn write_exactly(values: Vec<f32>, out: &mut Vec<u8>) {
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
