//! The bytes that a block's symbols travel in.

use std::ops::Range;

use super::{
    Block, Layer, Reference, decode_symbols, encode_symbols,
    entropy::{MOST_TOKENS, take},
};
use crate::Damaged;

/// Tokens differ in how well they are predicted, so those of a run are sorted into classes by the
/// size of their symbols. Each class then gets the tables that suit it.
const CLASSES: usize = 4;
/// Exact, usual, recent, latest and unwritten.
const STEP_SIZES: usize = 5;

/// A row that travels exactly: its `group * tokens + token`, and its keys and values as the cache
/// holds them.
pub type ExactRow = (usize, Vec<f32>);

/// What the transforms make of a block, and the entropy coder carries.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Quantised {
    /// `[groups, tokens, width]`.
    pub symbols: Vec<i16>,
    /// `[groups, tokens]`.
    pub references: Vec<Reference>,
    /// In order.
    pub exact: Vec<ExactRow>,
}

/// The tokens that share their streams: one class of a run of tokens with one step.
pub(crate) struct Segment {
    pub run: Range<usize>,
    pub class: usize,
}

impl Segment {
    pub fn tokens(&self) -> usize {
        MOST_TOKENS.min(self.run.len() - self.class * MOST_TOKENS)
    }

    /// `headers` are those of one group.
    fn members(&self, headers: &[u16]) -> impl Iterator<Item = usize> {
        self.run
            .clone()
            .filter(|&token| usize::from(headers[token] >> Reference::BITS) == self.class)
    }
}

impl Quantised {
    /// Appends its code.
    pub fn encode(&self, layer: &Layer, block: &Block, out: &mut Vec<u8>) {
        let (tokens, width) = (block.tokens.len(), layer.width());
        let (headers, mut gathered) = (self.headers(block, width), Vec::new());
        block.write_code(&headers, &self.exact, out, |group, segment, out| {
            gathered.clear();
            for token in segment.members(&headers[group * tokens..]) {
                gathered.extend(&self.symbols[(group * tokens + token) * width..][..width]);
            }
            encode_symbols(&gathered, width, out);
        });
    }

    /// The reverse of [`Self::encode`], given all that it wrote.
    pub fn decode(layer: &Layer, block: &Block, coded: &[u8]) -> Result<Self, Damaged> {
        let (tokens, width) = (block.tokens.len(), layer.width());
        let mut symbols = vec![0; layer.groups_of(&block.heads).len() * tokens * width];
        let (headers, exact) =
            block.read_code(layer, coded, |group, segment, headers, coded| {
                let mut gathered = vec![0; segment.tokens() * width];
                decode_symbols(coded, width, &mut gathered)?;
                for (token, row) in segment.members(headers).zip(gathered.chunks(width)) {
                    symbols[(group * tokens + token) * width..][..width].copy_from_slice(row);
                }
                Ok(())
            })?;
        Ok(Self { symbols, references: headers.into_iter().map(reference_in).collect(), exact })
    }

    /// Each row's reference, with its class in the bits above.
    fn headers(&self, block: &Block, width: usize) -> Vec<u16> {
        let size = |row: &[i16]| row.iter().map(|it| u32::from(it.unsigned_abs())).sum::<u32>();
        let sizes = Vec::from_iter(self.symbols.chunks(width).map(size));
        let (mut headers, runs) =
            (Vec::from_iter(self.references.iter().map(|it| it.0)), block.runs());
        for first in (0..sizes.len()).step_by(block.tokens.len()) {
            for run in &runs {
                let mut rows = Vec::from_iter(first + run.start..first + run.end);
                rows.sort_by_key(|&row| sizes[row]);
                for (rank, row) in rows.into_iter().enumerate() {
                    headers[row] |= ((rank / MOST_TOKENS) as u16) << Reference::BITS;
                }
            }
        }
        headers
    }
}

fn reference_in(header: u16) -> Reference {
    Reference(header % (1 << Reference::BITS))
}

/// A block's code, around its streams. Those are visited by group and then by segment.
impl Block {
    /// The most that [`Quantised::encode`] writes.
    pub fn most_coded_bytes(&self, head_dim: usize) -> usize {
        // A token takes 4 bytes a value if it is exact, and a symbol in an escape under 5.
        let (heads, width) = (self.heads.len(), 2 * head_dim);
        let segments = self.tokens.len() / MOST_TOKENS + STEP_SIZES;
        4 + heads * (2 + self.tokens.len() * (5 + 6 * width) + segments * width)
    }

    /// Stretches of tokens that share a step. Other tokens have no symbols.
    fn runs(&self) -> Vec<Range<usize>> {
        let (steps, mut end) = (self.steps(), 0);
        let runs = steps.chunk_by(|a, b| a == b).flat_map(|run| run.chunks(CLASSES * MOST_TOKENS));
        let place = |run: &[f32]| {
            end += run.len();
            run[0].is_normal().then_some(end - run.len()..end)
        };
        runs.filter_map(place).collect()
    }

    pub(crate) fn segments(&self) -> Vec<Segment> {
        let classes = |run: Range<usize>| {
            (0..run.len().div_ceil(MOST_TOKENS))
                .map(move |class| Segment { run: run.clone(), class })
        };
        self.runs().into_iter().flat_map(classes).collect()
    }

    /// `headers` has one for each row.
    pub(crate) fn write_code(
        &self,
        headers: &[u16],
        exact: &[ExactRow],
        out: &mut Vec<u8>,
        mut streams: impl FnMut(usize, &Segment, &mut Vec<u8>),
    ) {
        let (start, tokens) = (out.len(), self.tokens.len());
        let (runs, segments) = (self.runs(), self.segments());
        for (group, headers) in headers.chunks(tokens).enumerate() {
            out.extend(runs.iter().cloned().flatten().flat_map(|at| headers[at].to_le_bytes()));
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

    /// Returns the rows' headers, and the exact rows. `streams` is given its group's headers.
    pub(crate) fn read_code(
        &self,
        layer: &Layer,
        coded: &[u8],
        mut streams: impl FnMut(usize, &Segment, &[u16], &mut &[u8]) -> Result<(), Damaged>,
    ) -> Result<(Vec<u16>, Vec<ExactRow>), Damaged> {
        let check = |is_valid: bool| is_valid.then_some(()).ok_or(Damaged);
        let (mut coded, sum) = coded.split_last_chunk().ok_or(Damaged)?;
        check(crc_fast::crc32_iscsi(coded) == u32::from_le_bytes(*sum))?;
        let (tokens, runs, segments) = (self.tokens.len(), self.runs(), self.segments());
        let (mut headers, mut exact) =
            (vec![0; layer.groups_of(&self.heads).len() * tokens], Vec::new());
        for (group, headers) in headers.chunks_mut(tokens).enumerate() {
            for token in runs.iter().cloned().flatten() {
                headers[token] = u16::from_le_bytes(take(&mut coded)?);
                check(reference_in(headers[token]).is_valid(token, tokens))?;
            }
            for segment in &segments {
                check(segment.members(headers).count() == segment.tokens())?;
                streams(group, segment, headers, &mut coded)?;
            }
            for _ in 0..u16::from_le_bytes(take(&mut coded)?) {
                let token = usize::from(u16::from_le_bytes(take(&mut coded)?));
                check(token < tokens)?;
                exact.push((group * tokens + token, read_exactly(&mut coded, layer.width())?));
            }
        }
        check(coded.is_empty()).map(|()| (headers, exact))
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
