//! The `summary` of a transfer file.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{SeriesKey, Size, TransferRow, split_into_series};

/// The requests of one series and size. Figures are rounded to two decimals.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SizeSummary {
    /// The series' transport, in a file that holds several series.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transport: Option<String>,
    /// The series' layout, in a file that holds several series.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<String>,
    /// The series' codec, in a file that holds several series.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub codec: Option<String>,
    /// The rows' `input_tokens_est`.
    pub input_tokens: u64,
    /// Mean of `total_bytes`, in MiB.
    pub kv_mib: f64,
    /// Number of rows.
    pub n: u64,
    /// Mean of `pure_transfer_s`, in milliseconds.
    pub pure_transfer_ms_mean: f64,
    /// Median of `pure_transfer_s`, in milliseconds.
    pub pure_transfer_ms_p50: f64,
    /// Largest `pure_transfer_s`, in milliseconds.
    pub pure_transfer_ms_max: f64,
    /// Smallest `pure_transfer_s`, in milliseconds.
    pub pure_transfer_ms_min: f64,
    /// Mean of `rx_total_s`, in milliseconds.
    pub rx_total_ms_mean: f64,
    /// Mean of `rx_overhead_s`, in milliseconds.
    pub rx_overhead_ms_mean: f64,
    /// Mean of each row's bytes over `pure_transfer_s`, in gigabytes (1e9) a second.
    pub throughput_gbps_mean: f64,
    /// Median of each row's bytes over `pure_transfer_s`, in gigabytes (1e9) a second.
    pub throughput_gbps_p50: f64,
    /// Largest of each row's bytes over `pure_transfer_s`, in gigabytes (1e9) a second.
    pub throughput_gbps_max: f64,
}

/// Summarises each series and size. Entries name their series only if there are several.
pub fn summarise(rows: &[TransferRow]) -> Vec<SizeSummary> {
    let all = split_into_series(rows);
    let several = all.len() > 1;
    all.iter()
        .flat_map(|series| {
            let key = several.then_some(series.key);
            series.sizes.iter().map(move |size| summarise_size(key, size))
        })
        .collect()
}

fn summarise_size(key: Option<SeriesKey>, size: &Size) -> SizeSummary {
    let wire_ms = size.spread(|row| row.pure_transfer_s * 1e3);
    let speed = size.spread(TransferRow::gigabytes_per_second);
    SizeSummary {
        transport: key.and_then(|key| key.transport).map(String::from),
        layout: key.and_then(|key| key.layout).map(String::from),
        codec: key.and_then(|key| key.codec).map(String::from),
        input_tokens: size.tokens,
        kv_mib: round(size.spread(|row| row.total_bytes as f64).mean / f64::from(1 << 20)),
        n: size.rows.len() as u64,
        pure_transfer_ms_mean: round(wire_ms.mean),
        pure_transfer_ms_p50: round(wire_ms.median),
        pure_transfer_ms_max: round(wire_ms.max),
        pure_transfer_ms_min: round(wire_ms.min),
        rx_total_ms_mean: round(size.spread(|row| row.rx_total_s * 1e3).mean),
        rx_overhead_ms_mean: round(size.spread(|row| row.rx_overhead_s * 1e3).mean),
        throughput_gbps_mean: round(speed.mean),
        throughput_gbps_p50: round(speed.median),
        throughput_gbps_max: round(speed.max),
    }
}

/// Python's `round(value, 2)`, which rounds the exact binary value, ties to even. Formatting does
/// the same; multiplying by 100 first does not.
fn round(value: f64) -> f64 {
    format!("{value:.2}").parse().unwrap_or(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(transport: &str, tokens: u64, wire_s: f64) -> TransferRow {
        TransferRow {
            input_tokens_est: tokens,
            total_bytes: tokens << 20,
            pure_transfer_s: wire_s,
            rx_total_s: wire_s + 0.001,
            rx_overhead_s: 0.001,
            transport: Some(transport.into()),
            ..TransferRow::default()
        }
    }

    #[test]
    fn rounding_is_pythons() {
        for (value, rounded) in [(2.675, 2.67), (0.125, 0.12), (0.375, 0.38), (1.005, 1.0)] {
            assert_eq!(round(value), rounded);
        }
    }

    #[test]
    fn one_series_is_summarised_by_size_without_labels() {
        let summary = summarise(&[row("tcp", 8, 0.1), row("tcp", 2, 0.001), row("tcp", 2, 0.004)]);
        assert_eq!(
            serde_json::to_value(&summary[0]).unwrap(),
            serde_json::json!({
                "input_tokens": 2, "kv_mib": 2.0, "n": 2,
                "pure_transfer_ms_mean": 2.5, "pure_transfer_ms_p50": 2.5,
                "pure_transfer_ms_max": 4.0, "pure_transfer_ms_min": 1.0,
                "rx_total_ms_mean": 3.5, "rx_overhead_ms_mean": 1.0,
                "throughput_gbps_mean": 1.31, "throughput_gbps_p50": 1.31,
                "throughput_gbps_max": 2.1,
            })
        );
        assert_eq!(summary.len(), 2);
    }

    #[test]
    fn several_series_are_summarised_apart() {
        let summary =
            summarise(&[row("tcp", 2, 0.004), row("shm", 2, 0.001), row("tcp", 2, 0.002)]);
        let seen: Vec<_> =
            summary.iter().map(|s| (s.transport.as_deref(), s.pure_transfer_ms_mean)).collect();
        assert_eq!(seen, [(Some("tcp"), 3.0), (Some("shm"), 1.0)]);
    }
}
