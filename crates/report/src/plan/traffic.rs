//! What a plan says about requests that share their links.

use kvferry_results::plan::{PlanResult, Recommendation, TrafficOption, TrafficPlan, Workers};
use kvferry_results::transfer::Spread;

use crate::view::units::{
    MISSING, count, counted, fixed, percent, range, seconds, share, significant,
};
use crate::view::{Axis, Chart, Finding, Mark, Plot, Section, Table, Trace, Unit};

pub(super) fn add_to(section: &mut Section, plan: &PlanResult, traffic: &TrafficPlan) {
    let workers = |it: Workers, side| {
        format!("{} of {}", counted(it.count as usize, side), counted(it.ranks as usize, "rank"))
    };
    let lengths =
        range(traffic.shortest_tokens as f64, traffic.longest_tokens as f64, |it| fixed(it, 0));
    let text = format!(
        "{} requests a second of {lengths} tokens, with {} prefix hits, go from {} to {}.",
        plan.requests_per_s,
        share(traffic.prefix_hits),
        workers(traffic.prefill, "prefill worker"),
        workers(traffic.decode, "decode worker"),
    );
    section.findings.push(Finding::new("traffic", text));
    if traffic.stalls > 0 {
        let (stalls, of) =
            (count(traffic.stalls), counted(traffic.measured_requests, "measured request"));
        let text = format!("{stalls} of {of} stalled, and the times below have such stalls too.");
        section.findings.push(Finding::new("stalls", text));
    }
    if traffic.prefill_load >= 1.0 {
        let text = format!(
            "At {} TFLOP/s a rank, prefill itself is overloaded {} times. Add prefill workers; the \
             times below are those of the transfer alone.",
            plan.prefill_tflops,
            significant(traffic.prefill_load, 2),
        );
        section.findings.push(Finding::concern("prefill", text));
    }
    section.findings.push(recommendation(traffic));
    section.tables.push(table(traffic));
    section.charts.push(chart(plan, traffic));
}

/// Rounded up, so that the figure as printed is enough.
fn gigabits(least: f64) -> String {
    let step = 10f64.powf(least.log10().floor() - 2.0);
    significant((least / step).ceil() * step, 3)
}

fn recommendation(traffic: &TrafficPlan) -> Finding {
    let Some(Recommendation { codec, streamed, link_gbit }) = &traffic.recommendation else {
        let text = "Recommendation: raise the budget, or remove the link's stalls. They and its fixed \
                    cost exceed the budget at any speed.";
        return Finding::concern("recommendation", text.into());
    };
    let name = format!("{codec}{}", if *streamed { " with streaming" } else { "" });
    let goal = match traffic.budget_s {
        Some(budget) => format!("keeps p99 within {}", seconds(budget)),
        None => "carries the traffic with room to spare".into(),
    };
    if let Some(link) = link_gbit {
        let text = format!(
            "Recommendation: a link of {} Gbit/s, and {name}. On this link no codec {goal}.",
            gigabits(*link)
        );
        return Finding::concern("recommendation", text);
    }
    let chosen = traffic.options.iter().find(|it| (&it.codec, it.streamed) == (codec, *streamed));
    let (load, p99) = chosen.map_or((f64::NAN, None), |it| (it.load, it.p99_s));
    let mut text = format!(
        "Recommendation: {name}, the most faithful choice that {goal}. Its load is {} and its p99 is {}.",
        share(load),
        seconds(p99.unwrap_or(f64::NAN)),
    );
    if !["raw", "lossless"].contains(&codec.as_str()) {
        text += " It is lossy; `kvferry handoff` measures what that costs your model.";
    }
    Finding::new("recommendation", text)
}

fn table(traffic: &TrafficPlan) -> Table {
    let header = [
        "codec",
        "streamed",
        "prefill\nlink",
        "decode\nlink",
        "codec's\ncores",
        "p50",
        "p99",
        "within\nbudget",
        "smallest link\nGbit/s",
    ];
    let yes_or_no = |it| String::from(if it { "yes" } else { "no" });
    let row = |it: &TrafficOption| {
        let time = |time: Option<f64>| time.map_or("overloaded".into(), seconds);
        let no_link = if it.meets_budget.is_some() { "none" } else { MISSING };
        vec![
            it.codec.clone(),
            yes_or_no(it.streamed),
            percent(it.link_load.prefill),
            percent(it.link_load.decode),
            if it.codec_load.highest() > 0.0 {
                percent(it.codec_load.highest())
            } else {
                MISSING.into()
            },
            time(it.p50_s),
            time(it.p99_s),
            it.meets_budget.map_or(MISSING.into(), yes_or_no),
            it.smallest_link_gbit.map_or(no_link.into(), gigabits),
        ]
    };
    let caption = format!(
        "Percentages are loads. Times are what the transfer adds after prefill, over {}.",
        counted(traffic.requests, "simulated request")
    );
    Table::new("Under this traffic", &header)
        .caption(caption)
        .word_columns(2)
        .rows(traffic.options.iter().map(row))
}

fn chart(plan: &PlanResult, traffic: &TrafficPlan) -> Chart {
    let plot = |streamed: bool| {
        let options = || traffic.options.iter().filter(move |it| it.streamed == streamed);
        let mut traces: Vec<_> = (options().enumerate())
            .flat_map(|(colour, it)| {
                let curve = it.curve.iter().map(|point| [point.requests_per_s, point.p99_s]);
                let planned = it.p99_s.map(|p99| [plan.requests_per_s, p99]);
                [
                    Trace::new(&it.codec, Mark::Line, colour, curve),
                    Trace::new(&it.codec, Mark::Dots, colour, planned),
                ]
            })
            .collect();
        let rates = Spread::of(options().flat_map(|it| &it.curve).map(|it| it.requests_per_s));
        let line = traffic.budget_s.into_iter().flat_map(|it| [[rates.min, it], [rates.max, it]]);
        traces.push(Trace::new("budget", Mark::Dashed, options().count(), line));
        traces.retain(|trace| !trace.is_empty());
        let (x, y) =
            (Axis::log("Requests a second", Unit::Number), Axis::log("p99", Unit::Seconds));
        Plot::Traces { x, y, traces }
    };
    let plots = vec![("After prefill".into(), plot(false)), ("Streamed".into(), plot(true))];
    let caption = "Each line runs from 5% to 95% load. A dot marks the planned rate.";
    Chart { wide: true, ..Chart::switched("p99 against load", caption, plots) }
}
