//! Keeps text from a result file as text, wherever it is shown.

use std::borrow::Cow;
use std::io::{self, Write};

/// `text` with every character that a terminal would obey written as an escape such as `\u{1b}`.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(steers_the_display) {
        return text.into();
    }
    let mut shown = String::new();
    for c in text.chars() {
        if steers_the_display(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown.into()
}

/// Control characters, line separators, and the marks that reverse the direction of writing.
fn steers_the_display(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` for an HTML element or a quoted attribute.
pub(crate) fn html(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.iter().fold(printable(text).into_owned(), |text, &(c, entity)| text.replace(c, entity))
}

/// The same JSON, safe to print and to put in a `<script>` element. Such characters occur only
/// inside strings, where an escape means the same.
pub(crate) fn json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if c == '<' || (c != '\n' && steers_the_display(c)) {
            safe += &format!("\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Applies [`json`] to what `serde_json` writes, which is always whole characters.
pub(crate) struct JsonWriter<'a>(pub &'a mut dyn Write);

impl Write for JsonWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let text = str::from_utf8(bytes).map_err(io::Error::other)?;
        self.0.write_all(json(text).as_bytes()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// `text` for a CSV cell, with an apostrophe wherever a spreadsheet could start a formula: at the
/// start, and after a semicolon, at which some locales split cells.
pub(crate) fn spreadsheet(text: &str) -> String {
    let guard = |part: &str| {
        let is_formula = part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']);
        format!("{}{part}", if is_formula { "'" } else { "" })
    };
    printable(text).split(';').map(guard).collect::<Vec<_>>().join(";")
}
