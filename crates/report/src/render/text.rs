//! A section for a terminal: plain text, with no colour to spoil a log or a paste.

use unicode_width::UnicodeWidthStr;

use crate::escape::printable;
use crate::view::{Section, Table};

/// Sentences wrap at this column.
const WIDTH: usize = 100;

pub(crate) fn section(section: &Section) -> String {
    let mut title = section.kind.to_owned();
    for (joint, part) in [(": ", &section.subject), (" | ", &section.file)] {
        if !part.is_empty() {
            title += &format!("{joint}{}", printable(part));
        }
    }
    let mut out = format!("{title}\n{}\n", "=".repeat(title.width().min(WIDTH)));
    out += &wrap(&section.facts.join("; "), "", "");
    for group in section.findings.chunk_by(|a, b| a.group == b.group) {
        out.push('\n');
        out += &wrap(&group[0].group, "", "");
        for finding in group {
            out += &wrap(&finding.text, if finding.concern { "  ! " } else { "  * " }, "    ");
        }
    }
    for shown in section.tables.iter().filter(|shown| !shown.rows.is_empty()) {
        out += &format!("\n{}", table(shown));
    }
    out
}

fn table(table: &Table) -> String {
    // A line break in a heading stacks it, which keeps columns of short figures narrow.
    let depth = table.header.iter().map(|name| name.lines().count()).max().unwrap_or(0);
    let header = (0..depth).rev().map(|from_bottom| {
        let line = |name: &String| name.lines().nth_back(from_bottom).map(String::from);
        table.header.iter().map(|name| line(name).unwrap_or_default()).collect()
    });
    let mut lines: Vec<Vec<String>> = header.chain(table.rows.iter().cloned()).collect();
    lines.iter_mut().flatten().for_each(|cell| *cell = printable(cell).into_owned());
    let widths: Vec<_> = (0..table.header.len())
        .map(|column| lines.iter().map(|line| line[column].width()).max().unwrap_or(0))
        .collect();
    lines.insert(depth, widths.iter().map(|&width| "-".repeat(width)).collect());

    let mut out = wrap(&table.title, "", "");
    for line in lines {
        let cells = line.iter().zip(&widths).enumerate().map(|(column, (cell, width))| {
            let padding = " ".repeat(width - cell.width());
            if column < table.word_columns {
                format!("  {cell}{padding}")
            } else {
                format!("  {padding}{cell}")
            }
        });
        out += cells.collect::<String>().trim_end();
        out.push('\n');
    }
    out + &wrap(&table.caption, "  ", "  ")
}

/// `text` in whole lines, or nothing if it is empty.
fn wrap(text: &str, first_indent: &str, indent: &str) -> String {
    if text.is_empty() {
        return String::new();
    }
    let text = printable(text);
    let words: Vec<_> = text.split(' ').collect();
    // A figure stays on one line with the unit or the noun after it.
    let phrases = words.chunk_by(|word, _| word.ends_with(|c: char| c.is_ascii_digit()));
    let (mut out, mut column) = (first_indent.to_owned(), first_indent.len());
    for (index, phrase) in phrases.map(|words| words.join(" ")).enumerate() {
        if index > 0 && column + 1 + phrase.width() > WIDTH {
            out += &format!("\n{indent}");
            column = indent.len();
        } else if index > 0 {
            out.push(' ');
            column += 1;
        }
        out += &phrase;
        column += phrase.width();
    }
    out + "\n"
}
