//! Grouping rows that may be compared: by how they were moved, then by size.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::{Spread, TransferRow};

/// What the rows of one series have in common.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct SeriesKey<'a> {
    /// The rows' `transport`.
    pub transport: Option<&'a str>,
    /// The rows' `layout`.
    pub layout: Option<&'a str>,
    /// The rows' `codec`.
    pub codec: Option<&'a str>,
}

impl SeriesKey<'_> {
    /// A name such as `tcp, fragmented`. It is empty if the rows carry no labels.
    pub fn label(&self) -> String {
        let parts: Vec<_> =
            [self.transport, self.layout, self.codec].into_iter().flatten().collect();
        parts.join(", ")
    }
}

/// The rows that were moved in one way.
#[derive(Debug)]
pub struct Series<'a> {
    /// How they were moved.
    pub key: SeriesKey<'a>,
    /// The rows by size, smallest first.
    pub sizes: Vec<Size<'a>>,
}

/// The rows of one series that have one size. There is at least one.
#[derive(Debug)]
pub struct Size<'a> {
    /// Their `input_tokens_est`.
    pub tokens: u64,
    /// Each row with its index in the file, in the file's order.
    pub rows: Vec<(usize, &'a TransferRow)>,
}

impl Size<'_> {
    /// The spread of one figure over these rows.
    pub fn spread(&self, figure: impl Fn(&TransferRow) -> f64) -> Spread {
        Spread::of(self.rows.iter().map(|(_, row)| figure(row)))
    }
}

/// Groups the timed rows by transport, layout and codec, in order of first appearance.
pub fn split_into_series(rows: &[TransferRow]) -> Vec<Series<'_>> {
    let mut places = HashMap::new();
    let mut groups: Vec<(SeriesKey, BTreeMap<u64, Vec<_>>)> = Vec::new();
    for (index, row) in rows.iter().enumerate().filter(|(_, row)| row.is_timed()) {
        let key = SeriesKey {
            transport: row.transport.as_deref(),
            layout: row.layout.as_deref(),
            codec: row.codec.as_deref(),
        };
        let place = *places.entry(key).or_insert_with(|| {
            groups.push((key, BTreeMap::new()));
            groups.len() - 1
        });
        groups[place].1.entry(row.input_tokens_est).or_default().push((index, row));
    }
    groups
        .into_iter()
        .map(|(key, sizes)| Series {
            key,
            sizes: sizes.into_iter().map(|(tokens, rows)| Size { tokens, rows }).collect(),
        })
        .collect()
}
