//! The plots of a transfer result.

use kvferry_results::diagnosis::{Diagnosis, Phase, SizeFigures};

use super::dots::{Dots, Figure};
use super::phases;
use crate::view::units::{bytes, seconds, speed};
use crate::view::{Axis, Chart, Mark, Plot, Trace, Unit};

pub(super) fn all(all: &[Diagnosis], dots: &Dots) -> Vec<Chart> {
    let caption = |text| format!("{text} {}", dots.caption());
    vec![
        Chart::new("Time by size", caption("A solid line is the usual time."), time(all, dots)),
        Chart::new(
            "Speed on the wire",
            caption("Bytes over the time for which payload moved."),
            wire_speed(all, dots),
        ),
        Chart::switched(
            "Where the time goes",
            "The usual time in each phase, as a share of their sum.",
            all.iter().map(|series| (series.name(), by_phase(series))).collect(),
        ),
        Chart::new(
            "Requests in order",
            caption("Total time, against the usual time for its bytes."),
            in_order(dots),
        ),
    ]
}

fn time(all: &[Diagnosis], dots: &Dots) -> Plot {
    let mut traces = lines(all, |size| size.usual_total_s);
    if let [only] = all
        && let Some(fit) = only.fit
    {
        let name = format!("{} + bytes at {}", seconds(fit.fixed_s), speed(fit.gb_per_s));
        let points = only.sizes.iter().map(|size| [size.bytes, fit.seconds(size.bytes)]);
        traces.push(Trace::new(name, Mark::Dashed, 2, points));
    }
    traces.extend(dots.traces([Figure::Bytes, Figure::Total]));
    Plot::Traces { x: size_axis(), y: Axis::log("total time", Unit::Seconds), traces }
}

fn wire_speed(all: &[Diagnosis], dots: &Dots) -> Plot {
    let mut traces = lines(all, |size| size.usual_gb_per_s);
    if let [only] = all
        && let Some(plateau) = only.plateau
    {
        let level = (plateau.from_bytes..=plateau.to_bytes, plateau.gb_per_s);
        let sizes = only.sizes.iter().filter(|size| level.0.contains(&size.bytes));
        let points = sizes.map(|size| [size.bytes, level.1]);
        traces.push(Trace::new(format!("plateau, {}", speed(level.1)), Mark::Dashed, 2, points));
    }
    traces.extend(dots.traces([Figure::Bytes, Figure::Speed]));
    Plot::Traces { x: size_axis(), y: Axis::linear("speed", Unit::GigabytesPerSecond), traces }
}

fn by_phase(series: &Diagnosis) -> Plot {
    let time = |phase, size: &SizeFigures| series.usual.seconds_in(phase, size.bytes).max(0.0);
    let shown =
        Phase::ALL.into_iter().filter(|&it| series.sizes.iter().any(|at| time(it, at) > 0.0));
    let traces = shown.map(|phase| {
        let share =
            |size| time(phase, size) / Phase::ALL.map(|it| time(it, size)).iter().sum::<f64>();
        let shares = series.sizes.iter().enumerate().map(|(x, size)| [x as f64, share(size)]);
        let words = phases::words(phase);
        Trace::new(words.name, Mark::Bars, words.colour, shares)
    });
    Plot::Traces {
        x: Axis::categories("size", series.sizes.iter().map(|size| bytes(size.bytes))),
        y: Axis::linear("share of time", Unit::Share),
        traces: traces.collect(),
    }
}

fn in_order(dots: &Dots) -> Plot {
    Plot::Traces {
        x: Axis::linear("row", Unit::Number),
        y: Axis::log("against the usual", Unit::Times),
        traces: dots.traces([Figure::Row, Figure::AgainstUsual]).collect(),
    }
}

fn size_axis() -> Axis {
    Axis::log("size", Unit::Bytes)
}

fn lines(all: &[Diagnosis], figure: fn(&SizeFigures) -> f64) -> Vec<Trace> {
    let trace = |(colour, series): (usize, &Diagnosis)| {
        let points = series.sizes.iter().map(|size| [size.bytes, figure(size)]);
        Trace::new(series.name(), Mark::Line, colour, points)
    };
    all.iter().enumerate().map(trace).collect()
}
