//! A log in memory: a column for each thing that it tells.

use std::ops::Range;

/// The requests of a log.
#[derive(Debug, Default)]
pub struct Log {
    /// Never empty, and never 0.
    pub(super) tokens: Vec<u32>,
    /// In seconds; empty if the log has none.
    pub(super) times: Vec<f64>,
    /// The rows in order of time; empty if they are so already.
    pub(super) order: Vec<u32>,
    pub(super) cached: Column<u32>,
    pub(super) output_tokens: Column<u32>,
    /// A hash of the id, or 0 for none.
    pub(super) conversations: Column<u64>,
    /// For each block of each row, a hash of its id and of those before it.
    pub(super) blocks: Vec<u64>,
    /// Where each row's blocks end; empty if there are none.
    pub(super) block_ends: Vec<usize>,
    pub(super) block_tokens: u32,
    /// How it was read.
    pub notes: Vec<String>,
}

/// Takes no memory until a row has a value.
#[derive(Debug, Default)]
pub(super) struct Column<T>(Vec<T>);

impl<T: Copy + Default> Column<T> {
    /// Rows come in rising order.
    pub fn set(&mut self, row: usize, value: Option<T>) {
        if let Some(value) = value {
            self.0.resize(row, T::default());
            self.0.push(value);
        }
    }

    /// `None` if no row has a value.
    pub fn get(&self, row: usize) -> Option<T> {
        (!self.0.is_empty()).then(|| self.0.get(row).copied().unwrap_or_default())
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Request<'a> {
    pub at_s: f64,
    pub tokens: u64,
    /// Those that the log's server held already.
    pub cached: Option<u64>,
    pub output_tokens: u64,
    pub conversation: Option<u64>,
    pub blocks: &'a [u64],
}

impl Log {
    /// Whether it tells when its requests arrived.
    pub fn has_times(&self) -> bool {
        !self.times.is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.tokens.len()
    }

    pub(crate) fn mean_tokens(&self) -> f64 {
        self.tokens.iter().map(|&it| f64::from(it)).sum::<f64>() / self.len() as f64
    }

    pub(crate) fn block_tokens(&self) -> u64 {
        self.block_tokens.max(1).into()
    }

    pub(crate) fn tells_of_prefixes(&self) -> bool {
        !(self.cached.0.is_empty() && self.conversations.0.is_empty() && self.blocks.is_empty())
    }

    /// The row of the request at this place in the order of time.
    fn row(&self, place: usize) -> usize {
        self.order.get(place).map_or(place, |&row| row as usize)
    }

    pub(crate) fn time_s(&self, place: usize) -> f64 {
        self.times.get(self.row(place)).copied().unwrap_or(0.0)
    }

    pub(super) fn blocks_of(&self, row: usize) -> &[u64] {
        let Some(&end) = self.block_ends.get(row) else { return &[] };
        &self.blocks[row.checked_sub(1).map_or(0, |before| self.block_ends[before])..end]
    }

    /// In order of time.
    pub(crate) fn requests(&self) -> impl Iterator<Item = Request<'_>> {
        (0..self.len()).map(|place| {
            let row = self.row(place);
            Request {
                at_s: self.time_s(place),
                tokens: self.tokens[row].into(),
                cached: self.cached.get(row).map(u64::from),
                output_tokens: self.output_tokens.get(row).unwrap_or(0).into(),
                conversation: self.conversations.get(row).filter(|&id| id != 0),
                blocks: self.blocks_of(row),
            }
        })
    }

    /// From the first of these requests to one mean gap after the last. Requests that all have
    /// the same time are taken to fill one second.
    pub(crate) fn period_s(&self, places: &Range<usize>) -> f64 {
        let span_s = self.time_s(places.end - 1) - self.time_s(places.start);
        if span_s > 0.0 { span_s * places.len() as f64 / (places.len() - 1) as f64 } else { 1.0 }
    }

    /// The `count` requests in a row that have the most tokens a second.
    pub(crate) fn busiest(&self, count: usize) -> Range<usize> {
        let tokens = |place| u64::from(self.tokens[self.row(place)]);
        let (mut sum, mut best) = ((0..count - 1).map(tokens).sum::<u64>(), (0.0, 0..count));
        for places in (0..=self.len() - count).map(|start| start..start + count) {
            sum += tokens(places.end - 1);
            let rate = sum as f64 / self.period_s(&places);
            sum -= tokens(places.start);
            best = if rate > best.0 { (rate, places) } else { best };
        }
        best.1
    }

    /// The places of `count` requests, at evenly spaced quantiles of their length.
    pub(crate) fn evenly(&self, count: usize) -> Vec<usize> {
        let mut places = Vec::from_iter(0..self.len() as u32);
        places.sort_unstable_by_key(|&place| (self.tokens[self.row(place as usize)], place));
        (0..count).map(|at| places[(2 * at + 1) * self.len() / (2 * count)] as usize).collect()
    }
}
