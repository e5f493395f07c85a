//! A series' diagnosis in words.

use kvferry_results::percentiles::Percentiles;
use kvferry_results::transfer::{Load, Spread};

use super::phases::words;
use crate::view::Finding;
use crate::view::units::{
    bytes, count, counted, fixed, range, request_rate, seconds, share, significant, speed,
};
use kvferry_results::diagnosis::SlowKind;
use kvferry_results::diagnosis::{Diagnosis, Phase, Request, SizeFigures};

/// Past this relative error the sentence says that the line is only a rough guide.
const GOOD_FIT: f64 = 0.2;

/// Less lost time than this is lost in one step of decoding, so it is noted without a warning.
const COSTLY_S: f64 = 5e-3;

/// A phase is named if this share of the lost time was in it.
const NOTABLE: f64 = 0.1;

pub(super) fn of(series: &Diagnosis, load: Option<Load>) -> Vec<Finding> {
    let Some(load) = load else {
        let rules = [plateau, streaming, fit, phases, tail, clock_offset, cold_start, stalls];
        return rules.iter().filter_map(|rule| rule(series)).collect();
    };
    let (asked, senders) = (request_rate(load.rate), counted(load.senders as usize, "sender"));
    let text = format!("{asked} arrived from {senders}");
    if load.overloaded {
        let served = significant(load.served_rate, 3);
        let upshot = "The path is overloaded, so these times only grow with the length of the run.";
        return vec![Finding::concern(
            "load",
            format!("{text}, and {served} were served. {upshot}"),
        )];
    }
    let text = format!("{text}. A request's time includes waiting for others.");
    [Finding::new("load", text)].into_iter().chain(tail(series)).collect()
}

fn tail(series: &Diagnosis) -> Option<Finding> {
    let Percentiles { p50, p95, p99 } = series.percentiles_s;
    let last =
        if p99.is_nan() { String::new() } else { format!(", and 99% within {}", seconds(p99)) };
    let text = format!(
        "Over all sizes, half the requests end within {}, 95% within {}{last}.",
        seconds(p50),
        seconds(p95)
    );
    p95.is_finite().then(|| Finding::new("tail", text))
}

fn plateau(series: &Diagnosis) -> Option<Finding> {
    let at =
        |size: &SizeFigures| format!("{} at {}", speed(size.usual_gb_per_s), bytes(size.bytes));
    let sizes = Vec::from_iter(series.sizes.iter().filter(|size| size.usual_gb_per_s.is_finite()));
    let (smallest, largest) = (*sizes.first()?, *sizes.last()?);
    let Some(plateau) = series.plateau else {
        let text = match sizes.len() {
            1 => format!("The wire carries {}. A plateau and a fit need more sizes.", at(largest)),
            _ => {
                format!("Speed on the wire does not level off: {}, {}.", at(smallest), at(largest))
            }
        };
        return Some(Finding::new("speed", text));
    };
    let mut text = format!(
        "Speed on the wire levels off at {}, from {}.",
        speed(plateau.gb_per_s),
        range(plateau.from_bytes, plateau.to_bytes, bytes)
    );
    if largest.bytes > plateau.to_bytes {
        text += &format!(" Beyond that it is {}.", at(largest));
    }
    Some(Finding::new("plateau", text))
}

fn fit(series: &Diagnosis) -> Option<Finding> {
    let fit = series.fit?;
    let quality = match fit.worst_error {
        error @ ..GOOD_FIT => format!("which fits every size within {}", share(error.max(0.01))),
        error => format!("roughly: one size is {} off that line", share(error)),
    };
    let (fixed, bandwidth) = (seconds(fit.fixed_s), speed(fit.gb_per_s));
    let text = format!("A request usually takes {fixed} plus its bytes at {bandwidth}, {quality}.");
    Some(Finding::new("fit", text))
}

fn streaming(series: &Diagnosis) -> Option<Finding> {
    let sum = |time: fn(&Request) -> f64| series.requests.iter().map(time).sum::<f64>();
    let during_prefill = 1.0 - sum(|it| it.seconds_in(Phase::Wire)) / sum(|it| it.wire_s);
    let text = format!(
        "For {} of the time on the wire prefill was still running, so speeds and the fit give its \
         pace and not the link's.",
        share(during_prefill)
    );
    (during_prefill > 0.5).then(|| Finding::new("streaming", text))
}

fn phases(series: &Diagnosis) -> Option<Finding> {
    let size = series.sizes.first()?;
    let times = Phase::ALL.map(|phase| (phase, series.usual.seconds_in(phase, size.bytes)));
    let parts = times.iter().filter(|(_, time)| *time > 0.0);
    let parts = parts.map(|&(phase, time)| format!("{} {}", seconds(time), words(phase).place));
    let mut text = format!(
        "The smallest size, {}, usually takes {}: {}.",
        bytes(size.bytes),
        seconds(size.usual_total_s),
        Vec::from_iter(parts).join(", ")
    );
    if size.queue_s.is_nan() {
        text += " The rows have no start times to split the time off the wire by.";
    }
    Some(Finding::new("phases", text))
}

fn clock_offset(series: &Diagnosis) -> Option<Finding> {
    let offset = series.clock_offset?;
    let text = format!(
        "The sender's clock differs from the receiver's by {}. That is not counted as waiting; \
         it leaves the split between queue and completion uncertain by {}.",
        range(offset.min_s, offset.max_s, seconds),
        seconds(offset.uncertainty_s)
    );
    Some(Finding::new("clock_offset", text))
}

fn cold_start(series: &Diagnosis) -> Option<Finding> {
    let first = series.requests.first().filter(|first| first.slow == Some(SlowKind::ColdStart))?;
    let text = format!(
        "The first request was cold: {} for {}, against the usual {}. It lost the most {}.",
        seconds(first.total_s),
        bytes(first.bytes),
        seconds(first.usual_s),
        words(series.usual.losses([first])[0].0).place,
    );
    Some(match first.lost_s() {
        ..COSTLY_S => Finding::new("cold_start", text),
        _ => Finding::concern("cold_start", text + " Warm the path before it serves traffic."),
    })
}

fn stalls(series: &Diagnosis) -> Option<Finding> {
    let stalls = series.stalls();
    let smallest = stalls.clone().map(|request| request.size).min()?;
    let spread = |figure: fn(&Request) -> f64| Spread::of(stalls.clone().map(figure));
    let (sizes, times) = (spread(|r| r.bytes), spread(|r| r.total_s / r.usual_s));
    let place = if smallest > 0 && sizes.min < sizes.max {
        format!("all from {} up", bytes(sizes.min))
    } else {
        format!("at {}", range(sizes.min, sizes.max, bytes))
    };
    let mut text = format!(
        "{} of {} stalled, {place}, taking {} times the usual.",
        count(stalls.clone().count()),
        counted(series.requests.len(), "request"),
        range(times.min, times.max, |ratio| fixed(ratio, 1)),
    );

    let lost = spread(Request::lost_s);
    if lost.max < COSTLY_S {
        return Some(Finding::new(
            "stalls",
            format!("{text} None lost more than {}.", seconds(lost.max)),
        ));
    }
    let losses = series.usual.losses(stalls.clone());
    let all: f64 = losses.iter().map(|(_, lost)| lost).sum();
    let percent = |lost: f64| fixed(lost / all * 100.0, 0);
    let (worst, most) = (words(losses[0].0), percent(losses[0].1));
    text += &format!(" {most}% of the lost time was {}: {}.", worst.place, worst.remedy);
    for &(phase, lost) in losses[1..].iter().filter(|(_, lost)| lost / all >= NOTABLE) {
        text += &format!(" Another {}% was {}.", percent(lost), words(phase).place);
    }
    // However small a share, a wait that comes with every stall may point to their cause.
    let usual_wait = |it: &Request| series.usual.seconds_in(Phase::Queue, it.bytes);
    if stalls.clone().all(|it| it.seconds_in(Phase::Queue) > 2.0 * usual_wait(it)) {
        let waits = spread(|it| it.seconds_in(Phase::Queue));
        let usual = seconds(Spread::of(stalls.map(usual_wait)).median);
        let waits = range(waits.min, waits.max, seconds);
        text += &format!(" The wait before sending began was {waits}, against the usual {usual}.");
    }
    Some(Finding::concern("stalls", text))
}
