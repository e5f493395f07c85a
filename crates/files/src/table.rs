//! CSV as spreadsheets export it.

use std::io::Read;

use csv::{Reader, ReaderBuilder, StringRecord};

/// Reads rows of any length, the header among them.
pub fn csv_reader<R: Read>(text: R, separator: u8) -> Reader<R> {
    ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text)
}

/// The separator that gives the first row that is not blank the most columns.
pub fn csv_separator(text: &[u8]) -> u8 {
    let columns = |&separator: &u8| {
        let mut rows = csv_reader(text, separator).into_byte_records().flatten();
        rows.find(|row| !row.as_slice().trim_ascii().is_empty()).map_or(0, |header| header.len())
    };
    b"|\t;,".iter().copied().max_by_key(columns).unwrap_or(b',')
}

/// The rows that are not blank, the header first.
pub fn csv_rows(text: &str) -> impl Iterator<Item = StringRecord> {
    let text = text.trim_start();
    // Excel's hint of the separator stands above the header.
    let text = if text.starts_with("sep=") { text.get(5..).unwrap_or("") } else { text }.as_bytes();
    // Valid UTF-8 in memory gives a flexible reader no cause to fail.
    let records = csv_reader(text, csv_separator(text)).into_records().flatten();
    records.filter(|row| row.iter().any(|cell| !cell.trim().is_empty()))
}
