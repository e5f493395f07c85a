//! Warnings about a file that could still be read.

/// One warning for all cases of one kind: the first in full, and how many follow.
pub(super) fn warn_once(
    warnings: &mut Vec<String>,
    mut cases: impl Iterator<Item = String>,
    upshot: &str,
) {
    if let Some(first) = cases.next() {
        warnings.push(match cases.count() {
            0 => format!("{first}; {upshot}"),
            more => format!("{first} (and {more} more like it); {upshot}"),
        });
    }
}
