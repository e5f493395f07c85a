//! Checks that a profile's parts agree with each other.

use super::warn_once;
use crate::profile::{AttentionProfile, MetricSummary};

/// Sums of single-precision probabilities stray this far from their exact value.
const ROUNDING: f64 = 1e-3;

pub(super) fn checked(
    profile: Box<AttentionProfile>,
    warnings: &mut Vec<String>,
) -> Result<Box<AttentionProfile>, String> {
    if let Some(metric) = ["f90", "f99"].iter().find(|&&name| !profile.overall.contains_key(name)) {
        return Err(format!("`overall` has no `{metric}`, which every profile needs"));
    }
    let summaries = summaries(&profile);
    for (key, metric, summary) in &summaries {
        if let Some(fault) = impossible(metric, summary) {
            return Err(format!("`{key}.{metric}`: {fault}; profile again, or correct the file"));
        }
    }
    if let Some(curves) = profile.pages.as_ref().map(|pages| &pages.curves)
        && curves.mass_kept.values().any(|curve| curve.len() != curves.pages_kept.len())
    {
        return Err("`pages.curves`: `mass_kept` and `pages_kept` differ in length".into());
    }
    let gaps = summaries
        .iter()
        .filter(|(_, _, summary)| figures(summary).iter().any(|figure| figure.is_nan()))
        .map(|(key, metric, _)| format!("`{key}.{metric}` lacks a value (NaN or null)"));
    warn_once(warnings, gaps, "such values are left blank");
    warn_once(warnings, contradictions(&profile).into_iter(), "it is shown as it is");
    Ok(profile)
}

/// Every summary, with the key of its table and its metric.
fn summaries(profile: &AttentionProfile) -> Vec<(String, &str, &MetricSummary)> {
    let layers = profile.by_layer.iter().map(|(layer, t)| (format!("by_layer.{layer}"), t));
    let thirds = profile.by_pos_tercile.iter().map(|(at, t)| (format!("by_pos_tercile.{at}"), t));
    std::iter::once(("overall".to_owned(), &profile.overall))
        .chain(layers)
        .chain(thirds)
        .flat_map(|(key, table)| {
            table.iter().map(move |(metric, summary)| (key.clone(), metric.as_str(), summary))
        })
        .collect()
}

fn figures(summary: &MetricSummary) -> [f64; 4] {
    [summary.mean, summary.median, summary.p10, summary.p90]
}

fn impossible(metric: &str, summary: &MetricSummary) -> Option<String> {
    let is_share = ["f90", "f99", "top1", "top8", "top64"]
        .contains(&metric.trim_end_matches("_noself"))
        || metric.ends_with("_mass");
    let stray =
        figures(summary).into_iter().find(|&x| !x.is_nan() && (x - 0.5).abs() > 0.5 + ROUNDING);
    if let Some(share) = stray.filter(|_| is_share) {
        return Some(format!("{share:?} is not a share from 0 to 1"));
    }
    let MetricSummary { p10, median, p90, .. } = summary;
    (*p10 > median + ROUNDING || *median > p90 + ROUNDING)
        .then(|| format!("p10 ({p10}), median ({median}) and p90 ({p90}) are not in rising order"))
}

fn contradictions(profile: &AttentionProfile) -> Vec<String> {
    let AttentionProfile { ctx, n_qheads, n_kvheads, gqa_ratio, .. } = *profile;
    let listed: std::collections::BTreeSet<_> = profile.kv_layers_hf_index.iter().collect();
    let mut found: Vec<_> = listed
        .symmetric_difference(&profile.by_layer.keys().collect())
        .map(|layer| format!("layer {layer} is in only one of `kv_layers_hf_index` and `by_layer`"))
        .collect();
    if n_kvheads.checked_mul(gqa_ratio) != Some(n_qheads) {
        found.push(format!(
            "`n_qheads` ({n_qheads}) is not `n_kvheads` ({n_kvheads}) times `gqa_ratio` ({gqa_ratio})"
        ));
    }
    if let Some(position) = profile.query_positions.iter().find(|&&position| position >= ctx) {
        found.push(format!("`query_positions` holds {position}, which is past `ctx` ({ctx})"));
    }
    found
}
