//! Two transfer results: the median total time of each series and size that both have.

use std::collections::{BTreeMap, HashMap};

use kvferry_results::transfer::{Series, Size, TransferResult, TransferRow, split_into_series};

use super::{Change, Pairing, relative_change};
use crate::view::units::{bytes, counted, fixed};
use crate::view::{Axis, Chart, Mark, Plot, Trace, Unit};

/// The plots offer this many pairs of series, each thinned to about this many sizes.
const MAX_PLOTS: usize = 12;
const MAX_POINTS: usize = 200;

pub(super) fn pair(names: [&str; 2], results: [&TransferResult; 2]) -> Pairing {
    let [before, after] = results.map(|result| split_into_series(&result.rows));
    let pairs = match_series(&before, &after);
    let mut changes = Vec::new();
    let mut caveats = Vec::new();
    for [old, new] in &pairs {
        changes.extend(compare_sizes(old, new));
        if old.key != new.key {
            let [old, new] = [old, new].map(|series| name(series));
            caveats.push(format!("The series differ: {new} is compared with {old}."));
        }
    }
    caveats.truncate(MAX_PLOTS);
    for (name, all) in names.into_iter().zip([&before, &after]) {
        let sizes: usize = all.iter().map(|series| series.sizes.len()).sum();
        if sizes > changes.len() {
            let left = counted(sizes - changes.len(), "size");
            caveats.push(format!("Left out: {left} that only {name} has."));
        }
    }
    let chart = |title, caption, y: Axis, figure: fn(&TransferRow) -> f64| {
        let plots = pairs
            .iter()
            .take(MAX_PLOTS)
            .map(|pair| (name(pair[1]), plot(names, pair, y.clone(), figure)));
        Chart::switched(title, caption, plots.collect())
    };
    let mut charts = vec![
        chart(
            "Time by size",
            "Median total time.",
            Axis::log("total time", Unit::Seconds),
            |row| row.rx_total_s,
        ),
        chart(
            "Speed on the wire",
            "Median bytes over the time for which payload moved.",
            Axis::linear("speed", Unit::GigabytesPerSecond),
            TransferRow::gigabytes_per_second,
        ),
    ];
    charts.retain(|chart| !chart.plots.is_empty());
    Pairing {
        kind: "transfer",
        title: "Transfer comparison",
        noun: "size",
        caption: "Median total time. Sizes are matched by their bytes.",
        either_way: false,
        changes,
        caveats,
        charts,
    }
}

fn name(series: &Series) -> String {
    Some(series.key.label()).filter(|label| !label.is_empty()).unwrap_or("unlabelled".into())
}

/// Pairs series of the same labels. Failing any, a file's only series meets each of the other's.
fn match_series<'a>(before: &'a [Series<'a>], after: &'a [Series<'a>]) -> Vec<[&'a Series<'a>; 2]> {
    let by_key: HashMap<_, _> = before.iter().map(|series| (series.key, series)).collect();
    let alike: Vec<_> =
        after.iter().filter_map(|new| Some([*by_key.get(&new.key)?, new])).collect();
    match (before, after) {
        ([old], _) if alike.is_empty() => after.iter().map(|new| [old, new]).collect(),
        (_, [new]) if alike.is_empty() => before.iter().map(|old| [old, new]).collect(),
        _ => alike,
    }
}

fn size_in_bytes(size: &Size) -> f64 {
    size.spread(|row| row.total_bytes as f64).median
}

fn compare_sizes(old: &Series, new: &Series) -> Vec<Change> {
    let time = |size: &Size| size.spread(|row| row.rx_total_s).median;
    // Token counts within one page have the same bytes, so the same count is the better match.
    let old_times: BTreeMap<_, _> = old
        .sizes
        .iter()
        .map(|size| ((size_in_bytes(size) as u64, size.tokens), time(size)))
        .collect();
    let series = Some(new.key.label()).filter(|label| !label.is_empty()).unwrap_or(old.key.label());
    let change = |size: &Size| {
        let size_bytes = size_in_bytes(size) as u64;
        let same_bytes = || old_times.range((size_bytes, 0)..=(size_bytes, u64::MAX)).next();
        let baseline =
            *old_times.get(&(size_bytes, size.tokens)).or_else(|| Some(same_bytes()?.1))?;
        let value = time(size);
        let name = [&series, &bytes(size_bytes as f64)].map(String::as_str).join(", ");
        let ms = |seconds: f64| format!("{} ms", fixed(seconds * 1e3, 3));
        Some(Change {
            series: series.clone(),
            key: size.tokens.to_string(),
            figure: "total_s_median",
            baseline,
            value,
            change: relative_change(baseline, value),
            regression: false,
            cells: [name.trim_start_matches(", ").into(), ms(baseline), ms(value)],
        })
    };
    new.sizes.iter().filter_map(change).collect()
}

fn plot(names: [&str; 2], pair: &[&Series; 2], y: Axis, figure: fn(&TransferRow) -> f64) -> Plot {
    let traces = [0, 1].map(|side| {
        let sizes = &pair[side].sizes;
        let thinned = sizes.iter().step_by(sizes.len().div_ceil(MAX_POINTS));
        let points = thinned.map(|size| [size_in_bytes(size), size.spread(figure).median]);
        Trace::new(names[side], Mark::Line, side, points)
    });
    Plot::Traces { x: Axis::log("size", Unit::Bytes), y, traces: traces.into() }
}
