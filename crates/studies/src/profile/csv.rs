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
    let mut out = csv::WriterBuilder::new().has_headers(false).from_writer(out);
    out.write_record(columns(texts.len()))?;
    for (text, layers) in texts.iter().enumerate() {
        let text = (texts.len() > 1).then_some(text);
        for row in layers.iter().flat_map(|layer| &layer.rows) {
            let MeasuredRow { layer, qhead, kvgroup, pos, metrics } = row;
            let figures = metrics.values().map(Figure::from);
            out.serialize((layer, qhead, kvgroup, pos, figures, text.as_slice()))?;
        }
    }
    out.flush()
}

/// A count has no decimal point, so that it reads back as an integer.
#[derive(serde::Serialize)]
#[serde(untagged)]
enum Figure {
    Whole(u32),
    Real(f64),
}

impl From<f64> for Figure {
    fn from(value: f64) -> Self {
        if f64::from(value as u32) == value { Self::Whole(value as u32) } else { Self::Real(value) }
    }
}
