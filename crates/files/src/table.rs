//! CSV as spreadsheets export it.

use csv::{ReaderBuilder, StringRecord};

/// The rows that are not blank, the header first. The separator is the one that gives the header
/// the most columns.
pub fn csv_rows(text: &str) -> impl Iterator<Item = StringRecord> {
    let text = text.trim_start();
    // Excel's hint of the separator stands above the header.
    let text = if text.starts_with("sep=") { text.get(5..).unwrap_or("") } else { text };
    let rows = move |separator| {
        let mut reader = ReaderBuilder::new();
        reader.delimiter(separator).has_headers(false).flexible(true);
        // Valid UTF-8 in memory gives a flexible reader no cause to fail.
        let records = reader.from_reader(text.as_bytes()).into_records().flatten();
        records.filter(|row| row.iter().any(|cell| !cell.trim().is_empty()))
    };
    let columns = |&separator: &u8| rows(separator).next().map_or(0, |header| header.len());
    rows(b"|\t;,".iter().copied().max_by_key(columns).unwrap_or(b','))
}
