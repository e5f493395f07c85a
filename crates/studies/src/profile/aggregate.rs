//! From the measurements of single layers to the summaries of a profile.

use std::collections::BTreeMap;

use kvferry_results::percentiles::percentile;
use kvferry_results::profile::{
    AttentionProfile, HeadClass, HeadProfile, Interval, MassCurves, MetricSummary, MetricTable,
    PageProfile, Scope, TextProfile,
};
use kvferry_stats::{METRICS, NEEDED, PAGE_TOKENS, PAGES_KEPT, RowMetrics, mean};

use super::layer::{LayerResult, MeasuredRow};
use crate::prompt::Prompt;

const TERCILES: [&str; 3] = ["early", "mid", "late"];

/// Fills the summaries of `profile`. `texts` has the layers of each prompt.
pub(super) fn summarise(
    profile: &mut AttentionProfile,
    prompts: &[Prompt],
    texts: &[Vec<LayerResult>],
) {
    let rows = || texts.iter().flatten().flat_map(|layer| &layer.rows);
    let metrics = |rows: &[&MeasuredRow]| table(METRICS, rows, |row| row.metrics.values());
    let thirds = prompts.iter().zip(texts).flat_map(|(prompt, layers)| {
        layers.iter().flat_map(|it| &it.rows).map(|row| (3 * row.pos / prompt.ids.len(), row))
    });

    profile.overall = metrics(&rows().collect::<Vec<_>>());
    profile.by_layer = group(rows(), |row| row.layer)
        .into_iter()
        .map(|(layer, rows)| (layer, metrics(&rows)))
        .collect();
    profile.by_pos_tercile = group(thirds, |it| it.0)
        .into_iter()
        .map(|(third, rows)| {
            (TERCILES[third].into(), table(METRICS, &rows, |it| it.1.metrics.values()))
        })
        .collect();
    profile.entropy_bits = Some(summary(rows().map(|row| row.metrics.entropy_bits)));
    profile.head_class_rule = Some(HeadClass::RULE.into());
    profile.by_head =
        group(rows(), |row| (row.layer, row.qhead)).values().map(|rows| head(rows)).collect();
    profile.pages = Some(pages(&texts.iter().flatten().collect::<Vec<_>>()));
    if texts.len() > 1 {
        compare_texts(profile, prompts, texts);
    }
}

fn group<T, K: Ord>(items: impl Iterator<Item = T>, key: impl Fn(&T) -> K) -> BTreeMap<K, Vec<T>> {
    let mut groups = BTreeMap::<K, Vec<T>>::new();
    items.for_each(|item| groups.entry(key(&item)).or_default().push(item));
    groups
}

fn summary(values: impl Iterator<Item = f64>) -> MetricSummary {
    let mut values = Vec::from_iter(values);
    // Summed in rising order, so that the mean does not depend on the order of the rows.
    values.sort_unstable_by(f64::total_cmp);
    let mean = mean(values.iter().copied());
    let [median, p10, p90] = [0.5, 0.1, 0.9].map(|share| percentile(&mut values, share));
    MetricSummary { mean, median, p10, p90 }
}

pub(super) fn table<T, const N: usize>(
    names: [&str; N],
    items: &[T],
    values: impl Fn(&T) -> [f64; N],
) -> MetricTable {
    let column = |i: usize| summary(items.iter().map(|item| values(item)[i]));
    names.iter().enumerate().map(|(i, &name)| (name.into(), column(i))).collect()
}

fn head(rows: &[&MeasuredRow]) -> HeadProfile {
    let mean_of = |value: fn(&RowMetrics) -> f64| mean(rows.iter().map(|row| value(&row.metrics)));
    let (sink, local) = (mean_of(|row| row.sink_mass), mean_of(|row| row.local_mass));
    let distant = mean_of(|row| row.distant_mass);
    HeadProfile {
        layer: rows[0].layer,
        qhead: rows[0].qhead,
        kvgroup: rows[0].kvgroup,
        class: HeadClass::from_masses(sink, local, distant),
        f90: mean_of(|row| row.all.share[0]),
        f99: mean_of(|row| row.all.share[1]),
        top1: mean_of(|row| row.all.top[0]),
        entropy_bits: mean_of(|row| row.entropy_bits),
        first4_sink_mass: sink,
        last64_local_mass: local,
        distant_mass: distant,
    }
}

fn pages(layers: &[&LayerResult]) -> PageProfile {
    fn needed(layers: &[&LayerResult], scope: Scope) -> Vec<[f64; NEEDED.len()]> {
        layers.iter().flat_map(|layer| &layer.scopes[&scope].needed).copied().collect()
    }
    fn by_scope<T>(value: impl Fn(Scope) -> T) -> BTreeMap<Scope, T> {
        Scope::ALL.into_iter().map(|scope| (scope, value(scope))).collect()
    }
    let pages99 = |layers: &[&LayerResult], scope| {
        mean(needed(layers, scope).into_iter().map(|[.., pages99]| pages99))
    };
    // Every layer has as many groups in a scope, so the mean of the layers' means is the mean.
    let curve = |scope| {
        let point = |i: usize| mean(layers.iter().map(|layer| layer.scopes[&scope].mass_kept[i]));
        (0..PAGES_KEPT.len()).map(point).collect()
    };
    PageProfile {
        page_tokens: PAGE_TOKENS,
        last_queries: layers[0].last_queries,
        needed: by_scope(|scope| table(NEEDED, &needed(layers, scope), |shares| *shares)),
        pages99_by_layer: group(layers.iter().copied(), |layer| layer.layer)
            .into_iter()
            .map(|(layer, results)| (layer, by_scope(|scope| pages99(&results, scope))))
            .collect(),
        curves: MassCurves { pages_kept: PAGES_KEPT.into(), mass_kept: by_scope(curve) },
    }
}

/// The rows of one text depend on each other, so each text counts as one sample.
fn compare_texts(profile: &mut AttentionProfile, prompts: &[Prompt], texts: &[Vec<LayerResult>]) {
    let text = |(prompt, layers): (&Prompt, &Vec<LayerResult>)| {
        let rows = || layers.iter().flat_map(|layer| &layer.rows);
        let column = |i: usize| mean(rows().map(|row| row.metrics.values()[i]));
        TextProfile {
            name: prompt.name.clone(),
            token_ids_sha256_u32le: prompt.fingerprint(),
            tokens: Some(prompt.ids.len()),
            mean: METRICS.iter().enumerate().map(|(i, &name)| (name.into(), column(i))).collect(),
        }
    };
    profile.by_text = prompts.iter().zip(texts).map(text).collect();
    for name in METRICS {
        let means: Vec<f64> = profile.by_text.iter().map(|text| text.mean[name]).collect();
        if let Some((low, high)) = kvferry_stats::mean_ci95(&means) {
            profile.overall_mean_ci95.insert(name.into(), Interval { low, high });
        }
    }
}
