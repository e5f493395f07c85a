//! Codes symbols in about their entropy, with ANS.
//!
//! A band of 8 neighbouring coefficients has much the same spread, and picks the table that suits
//! these very tokens. Where that spread is small, several symbols take one step of the coder.

use std::{borrow::Borrow, num::NonZeroU16, sync::LazyLock};

use constriction::{
    UnwrapInfallible,
    stream::{
        Decode, Encode,
        model::{DecoderModel, EncoderModel, EntropyModel},
        stack::DefaultAnsCoder,
    },
};

use crate::Damaged;

pub(super) const BAND: usize = 8;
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
    fn push<const N: usize>(&self, coder: &mut DefaultAnsCoder, symbols: &[i16; N]) {
        let entry = self.entry_of(symbols);
        if entry == self.escape {
            push_unlisted(coder, symbols);
        }
        coder.encode_symbol(entry, self).expect("every entry has a share");
    }

    #[inline(always)]
    fn pop<const N: usize>(&self, coder: &mut DefaultAnsCoder, symbols: &mut [i16; N]) {
        match coder.decode_symbol(self).unwrap_infallible() {
            entry if entry == self.escape => pop_unlisted(coder, symbols),
            entry => symbols.copy_from_slice(&self.tuples[usize::from(entry)][..N]),
        }
    }
}

/// The coder is a stack, so everything is pushed in the reverse of its order.
#[cold]
fn push_unlisted(coder: &mut DefaultAnsCoder, symbols: &[i16]) {
    match symbols {
        [symbol] => symbol.to_be_bytes().into_iter().for_each(|byte| {
            coder.encode_symbol(byte, AnyByte).expect("every byte has a share");
        }),
        _ => symbols.iter().rev().for_each(|&symbol| TABLES[SINGLES].push(coder, &[symbol])),
    }
}

#[cold]
fn pop_unlisted(coder: &mut DefaultAnsCoder, symbols: &mut [i16]) {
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
    let (mut sizes, tokens) = (vec![0u32; width], symbols.len() / width);
    for row in symbols.chunks(width) {
        sizes.iter_mut().zip(row).for_each(|(sum, it)| *sum += u32::from(it.unsigned_abs()));
    }
    let choose = |band: &[u32]| {
        let mean = band.iter().map(|&sum| sum as f32).sum::<f32>() / (BAND * tokens) as f32;
        let too_narrow = |pair: &&[Table]| pair[0].mean_size * pair[1].mean_size < mean * mean;
        if mean == 0.0 { ZEROS } else { TABLES.windows(2).take_while(too_narrow).count() as u8 }
    };
    let choices = Vec::from_iter(sizes.chunks(BAND).map(choose));
    // Two coders take turns, since each step of one has to wait for the step before.
    let mut coders = [(); 2].map(|()| DefaultAnsCoder::new());
    for (band, &choice) in choices.iter().enumerate().rev() {
        let Some(table) = TABLES.get(usize::from(choice)) else { continue };
        let rows = symbols.chunks_exact(width).map(|row| &row.as_chunks().0[band]);
        match table.tuple {
            4 => push_band::<4>(table, &mut coders, rows),
            2 => push_band::<2>(table, &mut coders, rows),
            _ => push_band::<1>(table, &mut coders, rows),
        }
    }
    out.extend(choices);
    for coder in coders {
        let words = coder.into_compressed().unwrap_infallible();
        out.extend((words.len() as u32).to_le_bytes());
        out.extend(words.into_iter().flat_map(u32::to_le_bytes));
    }
}

fn push_band<'a, const N: usize>(
    table: &Table,
    [even, odd]: &mut [DefaultAnsCoder; 2],
    rows: impl DoubleEndedIterator<Item = &'a [i16; BAND]>,
) {
    for row in rows.rev() {
        for [first, second] in row.as_chunks::<N>().0.as_chunks().0.iter().rev() {
            table.push(even, first);
            table.push(odd, second);
        }
    }
}

/// Fills `symbols`, which are all 0, from the front of `coded`, and uses that part up.
pub fn decode_symbols(coded: &mut &[u8], width: usize, symbols: &mut [i16]) -> Result<(), Damaged> {
    let choices = coded.split_off(..width / BAND).ok_or(Damaged)?;
    let mut read_coder = || {
        let count = u32::from_le_bytes(take(coded)?) as usize;
        let words = coded.split_off(..4 * count).ok_or(Damaged)?.as_chunks().0;
        let words = Vec::from_iter(words.iter().copied().map(u32::from_le_bytes));
        DefaultAnsCoder::from_compressed(words).map_err(|_| Damaged)
    };
    let mut coders = [read_coder()?, read_coder()?];
    for (band, &choice) in choices.iter().enumerate().filter(|it| *it.1 != ZEROS) {
        let table = TABLES.get(usize::from(choice)).ok_or(Damaged)?;
        let rows = symbols.chunks_exact_mut(width).map(|row| &mut row.as_chunks_mut().0[band]);
        match table.tuple {
            4 => pop_band::<4>(table, &mut coders, rows),
            2 => pop_band::<2>(table, &mut coders, rows),
            _ => pop_band::<1>(table, &mut coders, rows),
        }
    }
    coders.iter().all(|coder| coder.is_empty()).then_some(()).ok_or(Damaged)
}

fn pop_band<'a, const N: usize>(
    table: &Table,
    [even, odd]: &mut [DefaultAnsCoder; 2],
    rows: impl Iterator<Item = &'a mut [i16; BAND]>,
) {
    for row in rows {
        for [first, second] in row.as_chunks_mut::<N>().0.as_chunks_mut().0 {
            table.pop(even, first);
            table.pop(odd, second);
        }
    }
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
