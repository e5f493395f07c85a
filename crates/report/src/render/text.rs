//! A section for a terminal: plain text, with no colour to spoil a log or a paste.

use comfy_table::{CellAlignment, presets};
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
    let at_bottom = |name: &String| {
        let lines: Vec<_> = name.lines().map(printable).collect();
        "\n".repeat(depth - lines.len().max(1).min(depth)) + &lines.join("\n")
    };
    let mut grid = comfy_table::Table::new();
    grid.load_style(presets::NOTHING).set_header(table.header.iter().map(at_bottom));
    grid.add_rows(table.rows.iter().map(|row| row.iter().map(|cell| printable(cell))));
    let underlined =
        |(name, width)| format!("{}\n{}", at_bottom(name), "-".repeat(usize::from(width)));
    grid.set_header(table.header.iter().zip(grid.column_max_content_widths()).map(underlined));
    for column in grid.column_iter_mut() {
        column.set_padding((2, 0));
        if column.index >= table.word_columns {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    wrap(&table.title, "", "") + &grid.trim_fmt() + "\n" + &wrap(&table.caption, "  ", "  ")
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
