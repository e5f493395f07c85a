//! How the keys that attention needs grow with the context.
//!
//! A query sees only earlier keys, so the rows of a shorter prompt are among those of the longest.

use kvferry_results::profile::{Exponent, Interval, LengthProfile, Scaling};
use kvferry_stats::{METRICS, RowMetrics, mean, mean_ci95};

use super::aggregate::table;
use super::layer::LayerResult;

/// `lengths` rise. Each but the last has one of the layers' further lists, in that order.
pub(super) fn summarise(lengths: &[usize], texts: &[Vec<LayerResult>]) -> Scaling {
    let rows = |layers: &[LayerResult], at: usize| -> Vec<RowMetrics> {
        match at + 1 == lengths.len() {
            true => layers.iter().flat_map(|it| &it.rows).map(|row| row.metrics).collect(),
            false => layers.iter().flat_map(|it| &it.further[at]).copied().collect(),
        }
    };
    let length = |(at, &ctx)| {
        let all: Vec<_> = texts.iter().flat_map(|layers| rows(layers, at)).collect();
        LengthProfile { ctx, overall: table(METRICS, &all, |it| it.values()) }
    };
    let exponent = |name: &str| {
        let column = METRICS.iter().position(|&it| it == name).expect("it is a metric");
        let of_text = |layers: &Vec<LayerResult>| {
            let keys = |at| mean(rows(layers, at).iter().map(|row| row.values()[column]));
            slope(&Vec::from_iter(
                lengths.iter().enumerate().map(|(at, &ctx)| [ctx as f64, keys(at)].map(f64::ln)),
            ))
        };
        let by_text: Vec<_> = texts.iter().map(of_text).collect();
        let ci95 = mean_ci95(&by_text).map(|(low, high)| Interval { low, high });
        (name.into(), Exponent { mean: mean(by_text.iter().copied()), ci95, by_text })
    };
    Scaling {
        by_length: lengths.iter().enumerate().map(length).collect(),
        exponent: ["n90", "n99"].map(exponent).into(),
    }
}

/// By least squares.
fn slope(points: &[[f64; 2]]) -> f64 {
    let centre = mean(points.iter().map(|[x, _]| *x));
    mean(points.iter().map(|[x, y]| (x - centre) * y))
        / mean(points.iter().map(|[x, _]| (x - centre).powi(2)))
}
