//! A log as CSV, read row by row.

use std::io::Read;

use csv::ByteRecord;
use kvferry_files::{csv_reader, csv_separator};

use super::builder::Builder;
use super::names::{self, Field, Role};
use super::record::{EXPECTED, Record, unreadable};

/// Lines of a title may stand above the header.
const MOST_TITLE_LINES: usize = 20;
/// Room for a prompt's text in a cell. A row's cells take eight bytes each, even if they are empty.
const LONGEST_ROW_MIB: u64 = 8;

/// `head` is the start of the text, and `rest` what follows it.
pub(super) fn read(head: &[u8], rest: impl Read, builder: &mut Builder) -> Result<(), String> {
    let (start, separator) = find_header(head).ok_or(format!("the header: {EXPECTED}"))?;
    let line = head[start..].split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
    if line.windows(2).any(|pair| pair == b"\":") {
        return Err("other text stands before its JSON; remove that".into());
    }
    let mut reader = csv_reader(head[start..].chain(rest).take(0), separator);
    let mut next = |row: &mut ByteRecord| {
        reader.get_mut().set_limit(LONGEST_ROW_MIB << 20);
        let found = reader.read_byte_record(row).map_err(|cause| unreadable(cause.into()))?;
        match reader.get_ref().limit() {
            0 => Err(format!("a row is longer than {LONGEST_ROW_MIB} MiB; check its quotes")),
            _ => Ok(found),
        }
    };
    let (mut header, mut row, mut record) =
        (ByteRecord::new(), ByteRecord::new(), Record::default());
    next(&mut header)?;
    let columns = Vec::from_iter(known_columns(&header));
    let is_blank = |cell: &[u8]| cell.trim_ascii().is_empty();
    let mut number = 0;
    while next(&mut row)? {
        // Files that were joined have their header again.
        if row.iter().all(is_blank) || row == header {
            continue;
        }
        number += 1;
        let label = row[0].trim_ascii();
        let label = label.strip_suffix(b":").unwrap_or(label);
        if ["total", "totals", "sum", "grand total"]
            .iter()
            .any(|it| label.eq_ignore_ascii_case(it.as_bytes()))
        {
            return Err(format!("row {number} is a total and no request; remove it"));
        }
        if !row.iter().skip(header.len()).all(is_blank) {
            let (cells, width) = (row.len(), header.len());
            return Err(format!("request {number}: it has {cells} cells for {width} columns"));
        }
        record.clear();
        for (at, field, name) in &columns {
            record.set(*field, name, &String::from_utf8_lossy(row.get(*at).unwrap_or_default()));
        }
        builder.add(&record)?;
    }
    Ok(())
}

fn known_columns(header: &ByteRecord) -> impl Iterator<Item = (usize, Field, String)> {
    header.iter().enumerate().filter_map(|(at, name)| {
        let name = String::from_utf8_lossy(name.trim_ascii());
        Some((at, names::column(&name)?, name.into()))
    })
}

/// Where the first line that names a length starts, and its separator.
fn find_header(head: &[u8]) -> Option<(usize, u8)> {
    let lines = head.split_inclusive(|byte| b"\r\n".contains(byte));
    let lines = lines.scan(0, |end, line| Some((std::mem::replace(end, *end + line.len()), line)));
    lines.filter(|it| !it.1.trim_ascii().is_empty()).take(MOST_TITLE_LINES).find_map(
        |(start, line)| {
            let separator = csv_separator(line);
            let header = csv_reader(line, separator).byte_records().next()?.ok()?;
            let is_length = |role| [Role::Prompt, Role::Input, Role::ClientCount].contains(&role);
            known_columns(&header).any(|it| is_length(it.1.role)).then_some((start, separator))
        },
    )
}
