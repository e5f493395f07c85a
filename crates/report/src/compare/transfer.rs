//! Two transfer results: the times of each series that both have.

use std::collections::HashMap;

use kvferry_results::diagnosis::{Diagnosis, SizeFigures};
use kvferry_results::transfer::{TransferResult, split_into_series};

use super::{Pairing, times};
use crate::view::units::{counted, significant};
use crate::view::{Axis, Chart, Mark, Plot, Trace, Unit};

/// The plots offer this many pairs of series.
const MAX_PLOTS: usize = 12;

type Pair<'a> = [&'a Diagnosis<'a>; 2];

pub(super) fn pair(names: [&str; 2], results: [&TransferResult; 2]) -> Pairing {
    let [before, after] = results.map(|result| {
        let series = split_into_series(&result.rows);
        Vec::from_iter(series.iter().map(|series| Diagnosis::of(series, result.load.is_some())))
    });
    let pairs = match_series(&before, &after);
    let (mut changes, mut caveats) = (Vec::new(), Vec::new());
    let (mut compared, mut all_alone) = ([0; 2], true);
    for &[old, new] in &pairs {
        let mut pools = times::pools([old, new]);
        pools.retain(|pool| pool.iter().all(|side| !side.is_empty()));
        for (side, requests) in pools.iter().flat_map(|pool| pool.iter().enumerate()) {
            compared[side] += requests.len();
            all_alone &= requests.len() == 1;
        }
        let label = Some(new.key.label()).filter(|it| !it.is_empty()).unwrap_or(old.key.label());
        changes.extend(times::changes(&label, &pools));
        if old.key != new.key && caveats.len() < MAX_PLOTS {
            let [old, new] = [old, new].map(name);
            caveats.push(format!("The series differ: {new} is compared with {old}."));
        }
    }
    if all_alone && !changes.is_empty() {
        caveats.push("With one request at each size, the noise is unknown. Repeat them.".into());
    }
    for ((name, result), compared) in names.into_iter().zip(results).zip(compared) {
        let timed = result.rows.iter().filter(|row| row.is_timed()).count();
        if timed > compared {
            let left = counted(timed - compared, "request");
            caveats.push(format!("Left out: {left} of a size or series that only {name} has."));
        }
        let failed = result.rows.iter().filter(|row| row.error.is_some()).count();
        if failed > 0 {
            caveats.push(format!("Left out: {} of {name}.", counted(failed, "failed load")));
        }
    }
    let [old, new] = results.map(|result| {
        let rate = |rate| format!("{} a second", significant(rate, 3));
        result.load.map_or("one at a time".into(), |load| rate(load.rate))
    });
    if old != new {
        caveats.push(format!("Their requests arrived differently: {new}, against {old}."));
    }
    let is_by_size = changes.iter().all(|it| it.figure == "total_s_median");
    Pairing {
        kind: "transfer",
        title: "Transfer comparison",
        noun: if is_by_size { "size" } else { "figure" },
        caption: "Total time: the median, unless another figure is named. Sizes are matched by \
            their bytes. Over all sizes, each time counts as a multiple of the usual for its bytes.",
        either_way: false,
        changes,
        caveats,
        charts: charts(names, &pairs),
    }
}

fn name(series: &Diagnosis) -> String {
    Some(series.key.label()).filter(|label| !label.is_empty()).unwrap_or("unlabelled".into())
}

/// Pairs series of the same labels. Failing any, a file's only series meets each of the other's.
fn match_series<'a>(before: &'a [Diagnosis<'a>], after: &'a [Diagnosis<'a>]) -> Vec<Pair<'a>> {
    let by_key: HashMap<_, _> = before.iter().map(|series| (series.key, series)).collect();
    let alike: Vec<_> =
        after.iter().filter_map(|new| Some([*by_key.get(&new.key)?, new])).collect();
    match (before, after) {
        ([old], _) if alike.is_empty() => after.iter().map(|new| [old, new]).collect(),
        (_, [new]) if alike.is_empty() => before.iter().map(|old| [old, new]).collect(),
        _ => alike,
    }
}

fn charts(names: [&str; 2], pairs: &[Pair]) -> Vec<Chart> {
    let line = |pair: &Pair, side: usize, name, mark, figure: fn(&SizeFigures) -> f64| {
        Trace::new(name, mark, side, pair[side].sizes.iter().map(|it| [it.bytes, figure(it)]))
    };
    let chart = |title, caption, y: Axis, traces: &dyn Fn(&Pair, usize) -> Vec<Trace>| {
        let plots = pairs.iter().take(MAX_PLOTS).map(|pair| {
            let traces = (0..2).flat_map(|side| traces(pair, side)).filter(|it| !it.is_empty());
            let (x, y) = (Axis::log("size", Unit::Bytes), y.clone());
            (name(pair[1]), Plot::Traces { x, y, traces: traces.collect() })
        });
        Chart::switched(title, caption, plots.collect())
    };
    let times = |pair: &Pair, side: usize| {
        let (name, tail) = (names[side], format!("{}, p95", names[side]));
        vec![
            line(pair, side, name.to_owned(), Mark::Line, |size| size.total_s.median),
            line(pair, side, tail, Mark::Dashed, |size| size.percentiles_s.p95),
        ]
    };
    let speeds = |pair: &Pair, side: usize| {
        vec![line(pair, side, names[side].to_owned(), Mark::Line, |size| size.gb_per_s)]
    };
    let mut charts = vec![
        chart(
            "Time by size",
            "Median total time, and the p95 of sizes with 20 requests or more.",
            Axis::log("total time", Unit::Seconds),
            &times,
        ),
        chart(
            "Speed on the wire",
            "Median bytes over the time for which payload moved.",
            Axis::linear("speed", Unit::GigabytesPerSecond),
            &speeds,
        ),
    ];
    charts.retain(|chart| !chart.plots.is_empty());
    charts
}
