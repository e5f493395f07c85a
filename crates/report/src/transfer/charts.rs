//! The plots of a transfer result.

use crate::view::units::{bytes, seconds, speed};
use crate::view::{Axis, Chart, Mark, Plot, Trace, Unit};
use kvferry_results::diagnosis::{Diagnosis, Request, SizeFigures};
use kvferry_results::transfer::TransferRow;

/// A plot draws at most this many sound requests and as many slow ones, so that any page opens.
const MAX_DOTS: usize = 600;

pub(super) fn all(all: &[Diagnosis], rows: &[TransferRow]) -> Vec<Chart> {
    let is_sampled = all.iter().any(|series| series.requests.len() > MAX_DOTS / all.len());
    let dots =
        if is_sampled { "Dots are a sample of the requests" } else { "Each dot is a request" };
    vec![
        Chart::new("Time by size", format!("{dots}; lines join the medians."), time(all, rows)),
        Chart::new(
            "Speed on the wire",
            "Bytes over the time for which payload moved.",
            wire_speed(all, rows),
        ),
        Chart::switched(
            "Where the time goes",
            "Median time in each phase, as a share of their sum.",
            all.iter().map(|series| (series.name(), phases(series))).collect(),
        ),
        Chart::new(
            "Requests in order",
            format!("{dots}, against the usual time for its size."),
            in_order(all, rows),
        ),
    ]
}

fn time(all: &[Diagnosis], rows: &[TransferRow]) -> Plot {
    let mut traces = medians(all, |size| size.total_s.median);
    if let [only] = all
        && let Some(fit) = only.fit
    {
        let name = format!("{} + bytes at {}", seconds(fit.fixed_s), speed(fit.gb_per_s));
        let points = only.sizes.iter().map(|size| [size.bytes, fit.seconds(size.bytes)]);
        traces.push(Trace::new(name, Mark::Dashed, 2, points));
    }
    traces.extend(dots(all, rows, |request| [request.bytes, request.total_s]));
    Plot::Traces { x: size_axis(), y: Axis::log("total time", Unit::Seconds), traces }
}

fn wire_speed(all: &[Diagnosis], rows: &[TransferRow]) -> Plot {
    let mut traces = medians(all, |size| size.gb_per_s);
    if let [only] = all
        && let Some(plateau) = only.plateau
    {
        let level = (plateau.from_bytes..=plateau.to_bytes, plateau.gb_per_s);
        let sizes = only.sizes.iter().filter(|size| level.0.contains(&size.bytes));
        let points = sizes.map(|size| [size.bytes, level.1]);
        traces.push(Trace::new(format!("plateau, {}", speed(level.1)), Mark::Dashed, 2, points));
    }
    traces.extend(dots(all, rows, |request| [request.bytes, request.speed()]));
    Plot::Traces { x: size_axis(), y: Axis::linear("speed", Unit::GigabytesPerSecond), traces }
}

fn phases(series: &Diagnosis) -> Plot {
    let is_split = series.sizes.iter().all(|size| size.queue_s.is_finite());
    let parts = |size: &SizeFigures| match is_split {
        true => [size.queue_s, size.wire_s, size.completion_s],
        false => [size.overhead_s, size.wire_s, 0.0],
    };
    let layers: &[_] = match is_split {
        true => &[("queue", 1), ("wire", 0), ("completion", 2)],
        false => &[("off the wire", 1), ("wire", 0)],
    };
    let traces = layers.iter().enumerate().map(|(part, &(name, colour))| {
        let points = series.sizes.iter().map(parts).enumerate();
        let shares = points.map(|(x, parts)| [x as f64, parts[part] / parts.iter().sum::<f64>()]);
        Trace::new(name, Mark::Bars, colour, shares)
    });
    Plot::Traces {
        x: Axis::categories("size", series.sizes.iter().map(|size| bytes(size.bytes))),
        y: Axis::linear("share of time", Unit::Share),
        traces: traces.collect(),
    }
}

fn in_order(all: &[Diagnosis], rows: &[TransferRow]) -> Plot {
    Plot::Traces {
        x: Axis::linear("row", Unit::Number),
        y: Axis::log("against the usual", Unit::Times),
        traces: dots(all, rows, |request| [request.row as f64, request.total_s / request.usual_s]),
    }
}

fn size_axis() -> Axis {
    Axis::log("size", Unit::Bytes)
}

fn medians(all: &[Diagnosis], figure: fn(&SizeFigures) -> f64) -> Vec<Trace> {
    let trace = |(colour, series): (usize, &Diagnosis)| {
        let points = series.sizes.iter().map(|size| [size.bytes, figure(size)]);
        Trace::new(series.name(), Mark::Line, colour, points)
    };
    all.iter().enumerate().map(trace).collect()
}

/// The sound requests of each series, and the slow ones of all.
fn dots(all: &[Diagnosis], rows: &[TransferRow], point: fn(&Request) -> [f64; 2]) -> Vec<Trace> {
    let label = |it: &Request| match rows[it.row].req_ids.first() {
        Some(id) => format!("{id:.80} (row {})", it.row),
        None => format!("row {}", it.row),
    };
    let trace = |name: &str, mark, colour, requests: &[&Request], most| {
        Trace::new(name, mark, colour, sample(requests, most).map(point))
            .labelled(sample(requests, most).map(label))
    };
    let mut traces = Vec::new();
    for (colour, series) in all.iter().enumerate() {
        let sound: Vec<_> = series.requests.iter().filter(|r| r.slow.is_none()).collect();
        traces.push(trace(&series.name(), Mark::Dots, colour, &sound, MAX_DOTS / all.len()));
    }
    let mut slow: Vec<_> =
        all.iter().flat_map(|s| &s.requests).filter(|r| r.slow.is_some()).collect();
    // Worst first, so that a sample holds the worst.
    slow.sort_by(|a, b| (a.usual_s / a.total_s).total_cmp(&(b.usual_s / b.total_s)));
    traces.push(trace("cold or stalled", Mark::Flags, 0, &slow, MAX_DOTS));
    traces.retain(|trace| !trace.is_empty());
    traces
}

/// At most `most` of `requests`, the first among them. Steps of the golden ratio cover the list
/// evenly and, unlike a fixed stride, never fall into step with a sweep that repeats.
fn sample<'a>(requests: &[&'a Request], most: usize) -> impl Iterator<Item = &'a Request> {
    const GOLDEN: f64 = 0.618_033_988_749_895;
    let count = requests.len();
    (0..count.min(most)).map(move |step| {
        requests[if count <= most {
            step
        } else {
            ((step as f64 * GOLDEN).fract() * count as f64) as usize
        }]
    })
}
