//! Codes some tokens layer after layer, each layer from what the receiver has of the one before.

use std::{collections::HashMap, ops::Range};

use super::{Block, Layer, Quantised, Rotation, Rows};
use crate::Damaged;

/// A layer, its tokens and its heads.
type Place = (u32, Range<u32>, Range<u32>);

/// What one side remembers between layers. Both must code the same blocks in the same order.
#[derive(Debug, Default)]
pub struct Chain {
    /// Each group's coefficients.
    known: HashMap<Place, Vec<Vec<f32>>>,
    rotation: (Range<u32>, Rotation),
}

impl Chain {
    /// Appends the code of `rows`.
    pub fn encode(&mut self, layer: &Layer, block: &Block, rows: &Rows, out: &mut Vec<u8>) {
        self.quantise(layer, block, rows).encode(layer, block, out);
    }

    /// The reverse of [`Self::encode`], given all that it wrote. An error ends the chain.
    pub fn decode(&mut self, layer: &Layer, block: &Block, coded: &[u8]) -> Result<Rows, Damaged> {
        Quantised::decode(layer, block, coded).map(|it| self.reconstruct(layer, block, &it))
    }

    /// The sender's transforms.
    pub fn quantise(&mut self, layer: &Layer, block: &Block, rows: &Rows) -> Quantised {
        let (steps, groups, half) =
            (block.steps(), layer.groups_of(&block.heads), layer.width() / 2);
        let (analysed, mut guesses) =
            (self.analyse(layer, block, rows), self.guesses(layer, block));
        let mut out = Quantised { symbols: vec![0; 2 * rows.keys.len()], ..Quantised::default() };
        for (group, (own, guess)) in analysed.into_iter().zip(&mut guesses).enumerate() {
            let symbols = &mut out.symbols[group * guess.len()..];
            let (references, exact) =
                groups[group].quantise(own, guess, (block.step, &steps), symbols);
            out.references.extend(references);
            out.exact.extend(exact.into_iter().map(|token| {
                let at = (token * groups.len() + group) * half;
                let values = [&rows.keys[at..][..half], &rows.values[at..][..half]].concat();
                (group * steps.len() + token, values)
            }));
        }
        self.known.insert(key(layer.facts.index, block), guesses);
        out
    }

    /// The receiver's transforms.
    pub fn reconstruct(&mut self, layer: &Layer, block: &Block, quantised: &Quantised) -> Rows {
        let (steps, groups, half) =
            (block.steps(), layer.groups_of(&block.heads), layer.width() / 2);
        let mut rows = Rows::zeros(steps.len() * groups.len() * half);
        let mut guesses = self.guesses(layer, block);
        for (group, (transform, guess)) in groups.iter().zip(&mut guesses).enumerate() {
            let symbols = &quantised.symbols[group * guess.len()..];
            let references = &quantised.references[group * steps.len()..][..steps.len()];
            transform.correct(guess, (block.step, &steps), symbols, references);
            rows.set_group(group, groups.len(), half, &transform.synthesise(guess));
        }
        rows.scale(layer.facts.units);
        let rotation = self.rotation(layer, block);
        rotation.restore(layer.context, &mut rows.keys, block.heads.len(), layer.head_dim);
        for (row, joined) in &quantised.exact {
            let at = (row % steps.len() * groups.len() + row / steps.len()) * half;
            rows.keys[at..][..half].copy_from_slice(&joined[..half]);
            rows.values[at..][..half].copy_from_slice(&joined[half..]);
        }
        self.known.insert(key(layer.facts.index, block), guesses);
        rows
    }

    /// Each group's coefficients in a layer that was coded, and that none has followed yet.
    pub fn coefficients(&self, layer: u32, block: &Block) -> Option<&[Vec<f32>]> {
        self.known.get(&key(layer, block)).map(Vec::as_slice)
    }

    /// Each group's coefficients, before any rounding.
    pub(super) fn analyse(&mut self, layer: &Layer, block: &Block, rows: &Rows) -> Vec<Vec<f32>> {
        let (groups, mut plain) = (layer.groups_of(&block.heads), rows.clone());
        let rotation = self.rotation(layer, block);
        rotation.remove(layer.context, &mut plain.keys, block.heads.len(), layer.head_dim);
        plain.scale(layer.facts.units.map(f32::recip));
        let joined = |group| plain.group(group, groups.len(), layer.width() / 2);
        groups.iter().enumerate().map(|(group, it)| it.analyse(&joined(group))).collect()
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
        let (rope, tokens) = (&layer.facts.rope, &block.tokens);
        if (&self.rotation.0, self.rotation.1.rope()) != (tokens, rope) {
            self.rotation = (tokens.clone(), Rotation::new(rope, tokens.clone()));
        }
        &self.rotation.1
    }
}

fn key(layer: u32, block: &Block) -> Place {
    (layer, block.tokens.clone(), block.heads.clone())
}
