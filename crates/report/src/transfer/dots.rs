//! Requests as dots: a sample to draw, and all of them to save.

use kvferry_results::diagnosis::{Diagnosis, Request};
use kvferry_results::transfer::TransferRow;
use serde_json::json;

use crate::view::units::count;
use crate::view::{Mark, Trace};

/// A plot draws about this many requests at most, so that any page opens.
const MAX_DOTS: usize = 1200;
/// A sample keeps this many slow requests however rare they are.
const MIN_FLAGS: usize = 12;
const SLOW: &str = "cold or stalled";

/// A figure of a request that is plotted.
#[derive(Clone, Copy)]
pub(super) enum Figure {
    Row,
    Bytes,
    Total,
    Speed,
    AgainstUsual,
}

impl Figure {
    const ALL: [Self; 5] = [Self::Row, Self::Bytes, Self::Total, Self::Speed, Self::AgainstUsual];

    fn of(self, request: &Request) -> f64 {
        match self {
            Self::Row => request.row as f64,
            Self::Bytes => request.bytes,
            Self::Total => request.total_s,
            Self::Speed => request.speed(),
            Self::AgainstUsual => request.total_s / request.usual_s,
        }
    }
}

/// The sound requests of each series, and then the slow ones of all.
pub(super) struct Dots<'a> {
    groups: Vec<(String, Mark, Vec<&'a Request>)>,
    rows: &'a [TransferRow],
    /// The share of each group that is drawn.
    share: f64,
}

impl<'a> Dots<'a> {
    pub(super) fn new(all: &'a [Diagnosis], rows: &'a [TransferRow]) -> Self {
        let sound = |it: &'a Diagnosis| it.requests.iter().filter(|it| it.slow.is_none()).collect();
        let mut groups = Vec::from_iter(all.iter().map(|it| (it.name(), Mark::Dots, sound(it))));
        let requests = all.iter().flat_map(|series| &series.requests);
        let mut slow = Vec::from_iter(requests.clone().filter(|it| it.slow.is_some()));
        // Worst first, so that a sample holds the worst.
        slow.sort_by(|a, b| Figure::AgainstUsual.of(b).total_cmp(&Figure::AgainstUsual.of(a)));
        groups.push((SLOW.into(), Mark::Flags, slow));
        Self { groups, rows, share: (MAX_DOTS as f64 / requests.count() as f64).min(1.0) }
    }

    fn drawn(&self, (_, mark, requests): &(String, Mark, Vec<&Request>)) -> usize {
        let least = if *mark == Mark::Flags { MIN_FLAGS } else { 1 };
        ((requests.len() as f64 * self.share).round() as usize).max(least).min(requests.len())
    }

    pub(super) fn caption(&self) -> String {
        if self.share == 1.0 {
            return "Each dot is a request.".into();
        }
        let sums = |groups: &[_]| {
            let drawn = groups.iter().map(|group| self.drawn(group)).sum();
            [drawn, groups.iter().map(|group| group.2.len()).sum()].map(count)
        };
        let ([drawn, all], [flags, slow]) =
            (sums(&self.groups), sums(&self.groups[self.groups.len() - 1..]));
        format!(
            "Dots are a sample: {drawn} of {all} requests, and {flags} of the {slow} slow ones."
        )
    }

    pub(super) fn traces(&self, axes: [Figure; 2]) -> impl Iterator<Item = Trace> {
        let label = |it: &Request| match self.rows[it.row].req_ids.first() {
            Some(id) => format!("{id:.160} (row {})", it.row),
            None => format!("row {}", it.row),
        };
        let traces = self.groups.iter().enumerate().map(move |(index, group)| {
            let (name, mark, requests) = group;
            let shown = || sample(requests, self.drawn(group));
            let trace = Trace::new(name, *mark, index, shown().map(|it| axes.map(|by| by.of(it))))
                .labelled(shown().map(label));
            if self.share < 1.0 {
                trace.sample_of(index, axes.map(|by| by as usize))
            } else {
                trace
            }
        });
        traces.filter(|trace| !trace.is_empty())
    }

    /// If the dots are a sample: for each group, a list of `[figures..., id]`, as JSON.
    pub(super) fn unsampled(&self) -> Option<String> {
        let request = |it: &&Request| {
            // Seven digits are more than any clock gives, and halve the page.
            let figures = Figure::ALL.map(|figure| match (figure, figure.of(it)) {
                (_, value) if !value.is_finite() => "null".into(),
                (Figure::Row | Figure::Bytes, whole) => whole.to_string(),
                (_, value) => format!("{value:.6e}"),
            });
            format!("[{},{}]", figures.join(","), json!(self.rows[it.row].req_ids.first()))
        };
        let group = |(.., requests): &(_, _, Vec<_>)| {
            format!("[{}]", Vec::from_iter(requests.iter().map(request)).join(","))
        };
        let all = || format!("[{}]", Vec::from_iter(self.groups.iter().map(group)).join(","));
        (self.share < 1.0).then(all)
    }
}

/// `drawn` of `requests`, the first among them. Steps of the golden ratio cover the list evenly
/// and, unlike a fixed stride, never fall into step with a sweep that repeats.
fn sample<'a>(requests: &[&'a Request], drawn: usize) -> impl Iterator<Item = &'a Request> {
    const GOLDEN: f64 = 0.618_033_988_749_895;
    let place = |index: usize| (index as f64 * GOLDEN).fract();
    let mut order = Vec::from_iter(0..requests.len());
    if drawn < order.len() {
        order.select_nth_unstable_by(drawn, |&a, &b| place(a).total_cmp(&place(b)));
    }
    order.into_iter().take(drawn).map(|index| requests[index])
}
