//! Codes symbols in about their entropy, with ANS.
//!
//! A band of 8 neighbouring coefficients has much the same spread, and picks the table that suits
//! these very tokens. Each band has a stream of its own, so a GPU can take them all at once.
//! Where that spread is small, several symbols take one step of the coder.

use std::{
    borrow::Borrow,
    num::NonZeroU16,
    slice::{ChunksExact, ChunksExactMut},
    sync::LazyLock,
};

use bytemuck::{Pod, Zeroable};
use constriction::{
    UnwrapInfallible,
    stream::{
        Decode, Encode,
        model::{DecoderModel, EncoderModel, EntropyModel},
        stack::SmallAnsCoder,
    },
};

use crate::Damaged;

pub(crate) const BAND: usize = 8;
const PRECISION: usize = 12;
const TOTAL: usize = 1 << PRECISION;
/// Table `n` is for a logistic distribution of scale `s = 2^(n / 4) / 18`. These are `exp(-1 / 2s)`
/// for the first four. The rest are square roots, so every CPU makes the same tables.
const FIRST_DECAYS: [f64; 4] = [0.000_123_41, 0.000_516_70, 0.001_722_53, 0.004_741_30];
const TABLE_COUNT: usize = 36;
/// The first that codes one symbol at a time. It takes the symbols of a tuple that no table lists.
const SINGLES: usize = 18;
/// A band of zeros names this in place of a table, and takes no more room.
const ZEROS: u8 = u8::MAX;
/// In one stream. More would save bytes, but a GPU takes a stream's symbols one after another.
pub(crate) const MOST_TOKENS: usize = 256;

static TABLES: LazyLock<Vec<Table>> = LazyLock::new(|| (0..TABLE_COUNT).map(Table::new).collect());

/// Lists the tuples whose symbols all lie within a radius, and then an escape for any other.
struct Table {
    tuple: usize,
    radius: i16,
    mean_size: f32,
    /// By entry.
    shares: Box<[(u16, NonZeroU16); 256]>,
    tuples: Box<[[i16; 4]; 256]>,
    escape: u8,
    /// By quantile.
    entries: Box<[u8; TOTAL]>,
}

impl Table {
    fn new(number: usize) -> Self {
        let decay = (0..number / 4).fold(FIRST_DECAYS[number % 4], |decay, _| decay.sqrt());
        // The chance of a symbol above each size.
        let powers = std::iter::successors(Some(decay), |power| Some(power * decay * decay));
        let above = Vec::from_iter(powers.take(512).map(|power| power / (1.0 + power)));
        let (tuple, widest) = match number {
            ..=9 => (4, 1),
            10..SINGLES => (2, 7),
            _ => (1, 127),
        };
        let radius = above.iter().take(widest).take_while(|&&tail| tail > 0.0005).count().max(1);
        let chance = |symbol: i16| match symbol.unsigned_abs() as usize {
            0 => 1.0 - 2.0 * above[0],
            size => above[size - 1] - above[size],
        };
        let (base, mut tuples) = (2 * radius + 1, Box::new([[0; 4]; 256]));
        let escape = base.pow(tuple as u32);
        let mut chances = Vec::new();
        for (entry, symbols) in tuples.iter_mut().enumerate().take(escape) {
            for (place, symbol) in symbols[..tuple].iter_mut().rev().enumerate() {
                *symbol = (entry / base.pow(place as u32) % base) as i16 - radius as i16;
            }
            chances.push(symbols[..tuple].iter().map(|&symbol| chance(symbol)).product::<f64>());
        }
        chances.push(1.0 - chances.iter().sum::<f64>());
        let mut counts =
            Vec::from_iter(chances.iter().map(|it| ((it * TOTAL as f64) as usize).max(1)));
        // The tuple of zeros is the likeliest, and takes up what rounding left over.
        counts[escape / 2] = TOTAL + counts[escape / 2] - counts.iter().sum::<usize>();
        let (mut shares, mut entries) =
            (Box::new([(0, NonZeroU16::MIN); 256]), Box::new([0; TOTAL]));
        let mut start = 0;
        for (entry, count) in counts.into_iter().enumerate() {
            shares[entry] =
                (start as u16, NonZeroU16::new(count as u16).expect("it is at least 1"));
            entries[start..start + count].fill(entry as u8);
            start += count;
        }
        let mean_size = 2.0 * above.iter().sum::<f64>() as f32;
        Self {
            tuple,
            radius: radius as i16,
            mean_size,
            shares,
            tuples,
            escape: escape as u8,
            entries,
        }
    }

    #[inline(always)]
    fn entry_of(&self, symbols: &[i16]) -> u8 {
        let (base, mut entry, mut listed) = (2 * self.radius as u16 + 1, 0u16, true);
        for symbol in symbols {
            let digit = symbol.wrapping_add(self.radius) as u16;
            (entry, listed) =
                (entry.wrapping_mul(base).wrapping_add(digit), listed & (digit < base));
        }
        if listed { entry as u8 } else { self.escape }
    }

    #[inline(always)]
    fn push<const N: usize>(&self, coder: &mut SmallAnsCoder, symbols: &[i16; N]) {
        let entry = self.entry_of(symbols);
        if entry == self.escape {
            push_unlisted(coder, symbols);
        }
        coder.encode_symbol(entry, self).expect("every entry has a share");
    }

    #[inline(always)]
    fn pop<const N: usize>(&self, coder: &mut SmallAnsCoder, symbols: &mut [i16; N]) {
        match coder.decode_symbol(self).unwrap_infallible() {
            entry if entry == self.escape => pop_unlisted(coder, symbols),
            entry => symbols.copy_from_slice(&self.tuples[usize::from(entry)][..N]),
        }
    }
}

/// The coder is a stack, so everything is pushed in the reverse of its order.
#[cold]
fn push_unlisted(coder: &mut SmallAnsCoder, symbols: &[i16]) {
    match symbols {
        [symbol] => symbol.to_be_bytes().into_iter().for_each(|byte| {
            coder.encode_symbol(byte, AnyByte).expect("every byte has a share");
        }),
        _ => symbols.iter().rev().for_each(|&symbol| TABLES[SINGLES].push(coder, &[symbol])),
    }
}

#[cold]
fn pop_unlisted(coder: &mut SmallAnsCoder, symbols: &mut [i16]) {
    match symbols {
        [symbol] => {
            let bytes = [(); 2].map(|()| coder.decode_symbol(AnyByte).unwrap_infallible());
            *symbol = i16::from_le_bytes(bytes);
        }
        _ => {
            symbols.as_chunks_mut::<1>().0.iter_mut().for_each(|it| TABLES[SINGLES].pop(coder, it))
        }
    }
}

/// Appends the code of `symbols`, which has `width` for each token, a multiple of 8.
pub fn encode_symbols(symbols: &[i16], width: usize, out: &mut Vec<u8>) {
    symbols.chunks(MOST_TOKENS * width).for_each(|segment| encode_segment(segment, width, out));
}

fn encode_segment(symbols: &[i16], width: usize, out: &mut Vec<u8>) {
    let (mut sizes, tokens) = (vec![0u32; width], symbols.len() / width);
    for row in symbols.chunks(width) {
        sizes.iter_mut().zip(row).for_each(|(sum, it)| *sum += u32::from(it.unsigned_abs()));
    }
    let choose = |band: &[u32]| {
        let mean = band.iter().sum::<u32>() as f32 / (BAND * tokens) as f32;
        let too_narrow = |pair: &&[Table]| pair[0].mean_size * pair[1].mean_size < mean * mean;
        if mean == 0.0 { ZEROS } else { TABLES.windows(2).take_while(too_narrow).count() as u8 }
    };
    let choices = Vec::from_iter(sizes.chunks(BAND).map(choose));
    let mut coders = vec![SmallAnsCoder::new(); choices.len()];
    for (tuple, bands) in in_pairs(&choices) {
        let mut pair = [(); 2].map(|()| SmallAnsCoder::new());
        let (tables, rows) =
            (bands.map(|band| &TABLES[usize::from(choices[band])]), symbols.chunks_exact(width));
        match tuple {
            4 => push_pair::<4>(tables, &mut pair, bands, rows),
            2 => push_pair::<2>(tables, &mut pair, bands, rows),
            _ => push_pair::<1>(tables, &mut pair, bands, rows),
        }
        [coders[bands[0]], coders[bands[1]]] = pair;
    }
    for (table, coder) in choices.into_iter().zip(coders) {
        let words = coder.into_compressed().unwrap_infallible();
        Stream { table, words: bytemuck::cast_slice(&words) }.write(out);
    }
}

/// Two bands with tuples of one size are coded together, since each step of one coder has to wait
/// for its step before. A band that is left over is coded twice.
fn in_pairs(choices: &[u8]) -> Vec<(usize, [usize; 2])> {
    let tuple_of =
        |(band, &choice): (usize, &u8)| Some((TABLES.get(usize::from(choice))?.tuple, band));
    let mut bands = Vec::from_iter(choices.iter().enumerate().filter_map(tuple_of));
    bands.sort_unstable();
    let pairs = bands.chunk_by(|a, b| a.0 == b.0).flat_map(|alike| alike.chunks(2));
    pairs.map(|pair| (pair[0].0, [pair[0].1, pair[pair.len() - 1].1])).collect()
}

fn push_pair<const N: usize>(
    tables: [&Table; 2],
    [first, second]: &mut [SmallAnsCoder; 2],
    bands: [usize; 2],
    rows: ChunksExact<'_, i16>,
) {
    for row in rows.rev() {
        let [ours, theirs] = bands.map(|band| row.as_chunks::<BAND>().0[band].as_chunks::<N>().0);
        for (ours, theirs) in ours.iter().zip(theirs).rev() {
            tables[0].push(first, ours);
            tables[1].push(second, theirs);
        }
    }
}

fn pop_pair<const N: usize>(
    tables: [&Table; 2],
    [first, second]: &mut [SmallAnsCoder; 2],
    bands: [usize; 2],
    rows: ChunksExactMut<'_, i16>,
) {
    for row in rows {
        let row = row.as_chunks_mut::<BAND>().0;
        for tuple in 0..BAND / N {
            tables[0].pop(first, &mut row[bands[0]].as_chunks_mut::<N>().0[tuple]);
            tables[1].pop(second, &mut row[bands[1]].as_chunks_mut::<N>().0[tuple]);
        }
    }
}

/// Fills `symbols`, which are all 0, from the front of `coded`, and uses that part up.
pub fn decode_symbols(coded: &mut &[u8], width: usize, symbols: &mut [i16]) -> Result<(), Damaged> {
    for segment in symbols.chunks_mut(MOST_TOKENS * width) {
        let streams: Vec<_> =
            (0..width / BAND).map(|_| Stream::read(coded)).collect::<Result<_, _>>()?;
        let choices = Vec::from_iter(streams.iter().map(|it| it.table));
        for (tuple, bands) in in_pairs(&choices) {
            let open = |band: usize| {
                SmallAnsCoder::from_compressed(bytemuck::pod_collect_to_vec(streams[band].words))
                    .map_err(|_| Damaged)
            };
            let mut pair = [open(bands[0])?, open(bands[1])?];
            let (tables, rows) = (
                bands.map(|band| &TABLES[usize::from(choices[band])]),
                segment.chunks_exact_mut(width),
            );
            match tuple {
                4 => pop_pair::<4>(tables, &mut pair, bands, rows),
                2 => pop_pair::<2>(tables, &mut pair, bands, rows),
                _ => pop_pair::<1>(tables, &mut pair, bands, rows),
            }
            pair.iter().all(|coder| coder.is_empty()).then_some(()).ok_or(Damaged)?;
        }
    }
    Ok(())
}

/// One band's code for up to [`MOST_TOKENS`].
pub(crate) struct Stream<'a> {
    pub table: u8,
    /// Of 16 bits each.
    pub words: &'a [u8],
}

impl<'a> Stream<'a> {
    pub fn write(&self, out: &mut Vec<u8>) {
        out.push(self.table);
        if self.table != ZEROS {
            out.extend(((self.words.len() / 2) as u16).to_le_bytes());
            out.extend(self.words);
        }
    }

    pub fn read(coded: &mut &'a [u8]) -> Result<Self, Damaged> {
        let [table] = take(coded)?;
        let count = match usize::from(table) {
            ..TABLE_COUNT => u16::from_le_bytes(take(coded)?),
            _ if table == ZEROS => 0,
            _ => return Err(Damaged),
        };
        Ok(Self { table, words: coded.split_off(..2 * usize::from(count)).ok_or(Damaged)? })
    }
}

/// `Table` in `gpu/entropy.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct FlatTable {
    tuple: u32,
    radius: u32,
    escape: u32,
    mean_size: f32,
    shares: [[u16; 2]; 256],
    tuples: [[i8; 4]; 256],
    entries: [u8; TOTAL],
}

pub(crate) fn flat_tables() -> Vec<FlatTable> {
    let flat = |it: &Table| FlatTable {
        tuple: it.tuple as u32,
        radius: it.radius as u32,
        escape: it.escape.into(),
        mean_size: it.mean_size,
        shares: it.shares.map(|(start, share)| [start, share.get()]),
        tuples: it.tuples.map(|tuple| tuple.map(|symbol| symbol as i8)),
        entries: *it.entries,
    };
    TABLES.iter().map(flat).collect()
}

/// Uses up the first bytes.
pub(super) fn take<const N: usize>(coded: &mut &[u8]) -> Result<[u8; N], Damaged> {
    let (first, rest) = coded.split_first_chunk().ok_or(Damaged)?;
    *coded = rest;
    Ok(*first)
}

impl EntropyModel<PRECISION> for Table {
    type Symbol = u8;
    type Probability = u16;
}

impl EncoderModel<PRECISION> for Table {
    #[inline(always)]
    fn left_cumulative_and_probability(&self, entry: impl Borrow<u8>) -> Option<(u16, NonZeroU16)> {
        Some(self.shares[usize::from(*entry.borrow())])
    }
}

impl DecoderModel<PRECISION> for Table {
    #[inline(always)]
    fn quantile_function(&self, quantile: u16) -> (u8, u16, NonZeroU16) {
        let entry = self.entries[usize::from(quantile) % TOTAL];
        let (start, share) = self.shares[usize::from(entry)];
        (entry, start, share)
    }
}

/// All 256 bytes, equally likely.
struct AnyByte;

impl EntropyModel<8> for AnyByte {
    type Symbol = u8;
    type Probability = u16;
}

impl EncoderModel<8> for AnyByte {
    fn left_cumulative_and_probability(&self, byte: impl Borrow<u8>) -> Option<(u16, NonZeroU16)> {
        Some(((*byte.borrow()).into(), NonZeroU16::MIN))
    }
}

impl DecoderModel<8> for AnyByte {
    fn quantile_function(&self, quantile: u16) -> (u8, u16, NonZeroU16) {
        (quantile as u8, quantile, NonZeroU16::MIN)
    }
}
