//! Keeps text from a result file as text, wherever it is shown.

use std::borrow::Cow;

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
