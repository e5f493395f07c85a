//! The rows behind a profile, as CSV.

use std::io::{self, Write};

use kvferry_stats::METRICS;

use super::layer::{LayerResult, MeasuredRow};

/// The header. With several texts it ends in `text`, an index into the profile's `by_text`.
pub(super) fn columns(texts: usize) -> Vec<String> {
    let place = ["layer", "qhead", "kvgroup", "pos"];
    let text = (texts > 1).then_some("text");
    place.into_iter().chain(METRICS).chain(text).map(String::from).collect()
}

pub(super) fn write(out: &mut dyn Write, texts: &[Vec<LayerResult>]) -> io::Result<()> {
    writeln!(out, "{}", columns(texts.len()).join(","))?;
    for (text, layers) in texts.iter().enumerate() {
        for row in layers.iter().flat_map(|layer| &layer.rows) {
            let MeasuredRow { layer, qhead, kvgroup, pos, metrics } = row;
            write!(out, "{layer},{qhead},{kvgroup},{pos}")?;
            for value in metrics.values() {
                // Without an exponent a tiny mass takes hundreds of digits.
                if value > 0.0 && value < 1e-5 {
                    write!(out, ",{value:e}")?;
                } else {
                    write!(out, ",{value}")?;
                }
            }
            if texts.len() > 1 {
                write!(out, ",{text}")?;
            }
            writeln!(out)?;
        }
    }
    Ok(())
}
