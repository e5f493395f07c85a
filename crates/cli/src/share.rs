//! Shares on the command line.

/// Reads `0.3` or `30%`.
pub(crate) fn parse_share(text: &str) -> Option<f64> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    number.trim().parse().ok().map(|number: f64| number / whole)
}
