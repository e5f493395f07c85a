//! One layer's keys and values for some tokens, and the pieces that they come from and go to.

use std::ops::Range;

use crate::{Content, Piece};

/// Each is `[tokens, heads, head_dim]`, as the cache holds it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Rows {
    /// After RoPE.
    pub keys: Vec<f32>,
    /// As long as the keys.
    pub values: Vec<f32>,
}

impl Rows {
    /// With this many keys' channels in all.
    pub fn zeros(len: usize) -> Self {
        Self { keys: vec![0.0; len], values: vec![0.0; len] }
    }

    /// Multiplies the keys and the values, each by its factor.
    pub fn scale(&mut self, factors: [f32; 2]) {
        let halves = [&mut self.keys, &mut self.values].into_iter().zip(factors);
        for (half, factor) in halves.filter(|it| it.1 != 1.0) {
            half.iter_mut().for_each(|it| *it *= factor);
        }
    }

    /// Takes what a piece holds. These rows have its heads, and begin at the token `first`.
    pub fn read(&mut self, first: u32, piece: &Piece, raw: &[u8]) {
        let (element, dim) = (piece.content.split().1, piece.content.head_dim(piece.cell_bytes));
        let mut wide = vec![0.0; raw.len() / element.bytes()];
        element.widen(raw, &mut wide);
        for (half, at, stride, row) in places(first, piece, dim) {
            let out = &mut [&mut self.keys, &mut self.values][half][row];
            match stride {
                1 => out.copy_from_slice(&wide[at..][..dim]),
                _ => {
                    out.iter_mut().zip(wide[at..].chunks(stride)).for_each(|(out, it)| *out = it[0])
                }
            }
        }
    }

    /// The reverse of [`Self::read`].
    pub fn write(&self, first: u32, piece: &Piece, raw: &mut [u8]) {
        let (element, dim) = (piece.content.split().1, piece.content.head_dim(piece.cell_bytes));
        let mut wide = vec![0.0; raw.len() / element.bytes()];
        for (half, at, stride, row) in places(first, piece, dim) {
            let own = &[&self.keys, &self.values][half][row];
            match stride {
                1 => wide[at..][..dim].copy_from_slice(own),
                _ => wide[at..].chunks_mut(stride).zip(own).for_each(|(out, it)| out[0] = *it),
            }
        }
        element.narrow(&wide, raw);
    }

    /// One group of heads as the transforms see it: for each token, `width` keys and then as many
    /// values. A token has `groups` of them.
    pub fn group(&self, group: usize, groups: usize, width: usize) -> Vec<f32> {
        let [keys, values] =
            [&self.keys, &self.values].map(|it| it.chunks(width).skip(group).step_by(groups));
        Vec::from_iter(keys.zip(values).flat_map(|(keys, values)| [keys, values])).concat()
    }

    pub(super) fn set_group(&mut self, group: usize, groups: usize, width: usize, joined: &[f32]) {
        for (half, own) in [&mut self.keys, &mut self.values].into_iter().enumerate() {
            let rows = own.chunks_mut(width).skip(group).step_by(groups);
            let parts = joined.chunks(width).skip(half).step_by(2);
            rows.zip(parts).for_each(|(row, part)| row.copy_from_slice(part));
        }
    }
}

/// For each key (0) and value (1) of one head and token: where in the piece it starts, the step
/// between its channels, and its place in the rows.
fn places(
    first: u32,
    piece: &Piece,
    dim: usize,
) -> impl Iterator<Item = (usize, usize, usize, Range<usize>)> {
    let (heads, tokens, halves) = (piece.heads.len(), piece.tokens.len(), piece.content.halves());
    let (parts, skipped) =
        (1 + usize::from(halves == [true; 2]), (piece.tokens.start - first) as usize);
    let by_column = piece.content.split().0 == Content::KeyColumns;
    let cells = (0..tokens).flat_map(move |token| (0..heads).map(move |head| (token, head)));
    cells.flat_map(move |(token, head)| {
        let row = ((skipped + token) * heads + head) * dim;
        let cell = if piece.heads_first { head * tokens + token } else { token * heads + head };
        (0..2).filter(move |&half| halves[half]).map(move |half| {
            let page = 2 * head * tokens * dim;
            let (at, stride) = match (by_column, half) {
                (true, 0) => (page + token, tokens),
                (true, _) => (page + (tokens + token) * dim, 1),
                (false, _) => ((cell * parts + half % parts) * dim, 1),
            };
            (half, at, stride, row..row + dim)
        })
    })
}
