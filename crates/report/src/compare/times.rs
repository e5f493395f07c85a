//! The times of two series: by like sizes, and over all of them.

use kvferry_results::diagnosis::{Curve, Diagnosis, Request, SlowKind, deviations, like_sizes};

use super::Change;
use super::noise::{Background, Statistic};
use crate::view::units::{bytes, fixed, range};

/// From this many requests on, a size has a noise of its own.
const ENOUGH: usize = 4;
/// From this many requests in common on, all sizes are also compared together.
const ENOUGH_TOGETHER: usize = 30;

/// The requests of one size in each file, in the order in which they ran.
pub(super) type Pool<'a> = [Vec<&'a Request>; 2];

/// Smallest first. One side of a pool may be empty.
pub(super) fn pools<'a>(both: [&'a Diagnosis; 2]) -> Vec<Pool<'a>> {
    let requests = (0..2).flat_map(|side| both[side].requests.iter().map(move |it| (side, it)));
    let sizes = like_sizes(requests.clone().map(|(_, request)| request.bytes as u64));
    let mut pools = vec![Pool::default(); sizes.iter().max().map_or(0, |last| last + 1)];
    requests.zip(sizes).for_each(|((side, request), size)| pools[size][side].push(request));
    pools
}

/// Both sides of each of `pools` have requests.
pub(super) fn changes(series: &str, pools: &[Pool]) -> Vec<Change> {
    let groups = [0, 1].map(|side| Vec::from_iter(pools.iter().map(|pool| pool[side].clone())));
    // One yardstick for both files takes out the differences of size within a pool.
    let curves = groups.each_ref().map(|groups| Curve::median(groups, |it| it.total_s));
    let usual =
        |bytes: f64| curves.iter().map(|curve| curve.seconds(bytes).sqrt()).product::<f64>();
    let ratio = |request: &Request| request.total_s / usual(request.bytes).max(f64::MIN_POSITIVE);
    let ratios = groups.each_ref().map(|groups| {
        Vec::from_iter(groups.iter().map(|group| Vec::from_iter(group.iter().map(|it| ratio(it)))))
    });
    let deviations = ratios.each_ref().map(|ratios| deviations(ratios, ENOUGH));
    let mut all_stalls = stalls(pools);
    // A sweep has as many requests of each size. Traffic has stalls, even if a short log shows none.
    if pools.iter().any(|[old, new]| old.len() != new.len()) {
        all_stalls[0] += 1.0;
    }

    let mut changes = Vec::new();
    for (index, pool) in pools.iter().enumerate() {
        let own = stalls(std::slice::from_ref(pool));
        let background = Background {
            deviation: [0, 1].map(|side| deviations[side][index]),
            stall_share: (all_stalls[0] - own[0]) / (all_stalls[1] - own[1]).max(1.0),
        };
        let sizes = Vec::from_iter(pool.iter().flatten().map(|request| request.bytes));
        let (least, most) =
            sizes.iter().fold((f64::MAX, 0.0), |(a, b), &it| (it.min(a), it.max(b)));
        let tokens = pool[1].iter().map(|request| request.tokens).min().unwrap_or(0);
        let scope = Scope {
            key: tokens.to_string(),
            name: range(least, most, bytes),
            seconds: Some(usual(Statistic::Median.of(&sizes))),
        };
        changes.extend(scope.changes(series, [0, 1].map(|side| &*ratios[side][index]), background));
    }

    let together = [0, 1].map(|side| Vec::from_iter(same_mix(pools, side).into_iter().map(ratio)));
    if pools.len() > 1 && together[0].len() >= ENOUGH_TOGETHER {
        let scope = Scope { key: "all".into(), name: "all sizes".into(), seconds: None };
        changes.extend(scope.changes(series, [&together[0], &together[1]], Background::default()));
    }
    changes
}

/// How many requests stalled, and how many there are.
fn stalls(pools: &[Pool]) -> [f64; 2] {
    let requests = pools.iter().flatten().flatten();
    [requests.clone().filter(|it| it.slow == Some(SlowKind::Stall)).count(), requests.count()]
        .map(|count| count as f64)
}

/// As many requests of each size as both files have, since the noise differs by size.
fn same_mix<'a>(pools: &[Pool<'a>], side: usize) -> Vec<&'a Request> {
    let mut requests = Vec::new();
    for pool in pools {
        let (own, common) = (&pool[side], pool[0].len().min(pool[1].len()));
        requests.extend((0..common).map(|step| own[step * own.len() / common]));
    }
    requests.sort_by_key(|request| request.row);
    requests
}

/// Some requests that are compared.
struct Scope {
    key: String,
    name: String,
    /// The time that a ratio of 1 stands for, if they are of one size.
    seconds: Option<f64>,
}

impl Scope {
    fn changes(&self, series: &str, ratios: [&[f64]; 2], background: Background) -> Vec<Change> {
        let change = |statistic: Statistic| {
            let (figures, name) = match statistic {
                Statistic::Median => (["total_s_median", "against_usual_median"], ""),
                Statistic::Mean => (["total_s_mean", "against_usual_mean"], "mean"),
                Statistic::P95 => (["total_s_p95", "against_usual_p95"], "tail at p95"),
                Statistic::P99 => (["total_s_p99", "against_usual_p99"], "tail at p99"),
            };
            let figure = figures[usize::from(self.seconds.is_none())];
            let values = ratios.map(|ratios| statistic.of(ratios) * self.seconds.unwrap_or(1.0));
            let show = |value: f64| match self.seconds {
                Some(_) => format!("{} ms", fixed(value * 1e3, 3)),
                None => format!("{}×", fixed(value, 2)),
            };
            let parts = [series, &self.name, name].into_iter().filter(|part| !part.is_empty());
            let name = Vec::from_iter(parts).join(", ");
            Change {
                beyond_noise: statistic.differs(ratios, background),
                ..Change::new([series, &self.key], figure, name, values, show)
            }
        };
        Statistic::supported_by(ratios[0].len().min(ratios[1].len())).map(change).collect()
    }
}
