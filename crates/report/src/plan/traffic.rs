//! What a plan says about requests that share their links.

use kvferry_results::plan::{
    NO_TRANSFER, PlanResult, Recommendation, TrafficOption, TrafficPlan, Workers,
};

use crate::view::units::{
    MISSING, count, counted, fixed, percent, range, request_rate, seconds, share, short,
    significant,
};
use crate::view::{Axis, Chart, Finding, Mark, Plot, Section, Table, Trace, Unit};

pub(super) fn add_to(section: &mut Section, plan: &PlanResult, traffic: &TrafficPlan) {
    section.findings.extend([arrivals(plan, traffic), prefix_hits(traffic)]);
    if traffic.stalls > 0 {
        let (stalls, of) =
            (count(traffic.stalls), counted(traffic.measured_requests, "measured request"));
        let text = format!("{stalls} of {of} stalled, and the times below have such stalls too.");
        section.findings.push(Finding::new("stalls", text));
    }
    section.findings.extend([prefill(plan, traffic), recommendation(plan, traffic)]);
    section.tables.push(table(plan, traffic));
}

pub(super) fn name(codec: &str, is_estimate: bool) -> String {
    format!("{codec}{}", if is_estimate { " (estimate)" } else { "" })
}

fn arrivals(plan: &PlanResult, traffic: &TrafficPlan) -> Finding {
    let workers = |it: Workers, side| {
        format!("{} of {}", counted(it.count as usize, side), counted(it.ranks as usize, "rank"))
    };
    let times = match traffic.log_pace {
        None if traffic.rate_is_assumed => {
            "at random, and that rate is assumed; give --rate".into()
        }
        None => "at random".into(),
        Some(1.0) => "at the log's times".into(),
        Some(pace) => format!("in the log's bursts, at {} times its pace", significant(pace, 3)),
    };
    let mut text = format!(
        "At {}, prompts of {} tokens go from {} to {}. They arrive {times}.",
        request_rate(plan.requests_per_s),
        range(traffic.shortest_tokens as f64, traffic.longest_tokens as f64, |it| fixed(it, 0)),
        workers(traffic.prefill, "prefill worker"),
        workers(traffic.decode, "decode worker"),
    );
    if let Some(all) = traffic.log_requests {
        let (some, all) = (count(traffic.requests), count(all));
        text += &format!(" These are the busiest {some} in a row of its {all} requests.");
    }
    Finding::new("traffic", text)
}

fn prefix_hits(traffic: &TrafficPlan) -> Finding {
    let caches = traffic.prefix_caches.map_or(String::new(), |it| {
        format!(
            ", with caches of {} and {} tokens a worker and {} routing",
            fixed(it.prefill_tokens as f64, 0),
            fixed(it.decode_tokens as f64, 0),
            if it.sticky { "sticky" } else { "random" },
        )
    });
    let [prefill, decode] = [traffic.prefill_prefix_hits, traffic.prefix_hits].map(share);
    let text = format!("Prefix hits are {prefill} on prefill and {decode} on decode{caches}.");
    Finding::new("prefix hits", text)
}

fn prefill(plan: &PlanResult, traffic: &TrafficPlan) -> Finding {
    let speed = format!("At {} TFLOP/s a rank", plan.prefill_tflops);
    let Some((wait_s, whole_s)) = traffic.prefill_wait_p99_s.zip(traffic.prefill_p99_s) else {
        let text = format!(
            "{speed}, prefill itself is overloaded {} times. Add prefill workers; the transfers \
             below are timed as if it kept up.",
            significant(traffic.prefill_load, 2),
        );
        return Finding::concern("prefill", text);
    };
    let text = format!(
        "{speed}, prefill's load is {}. At p99 a request waits {} for its worker, and is computed \
         after {}.",
        share(traffic.prefill_load),
        seconds(wait_s),
        seconds(whole_s),
    );
    if traffic.budget_s.is_some_and(|budget| wait_s > budget.max(whole_s / 2.0)) {
        let more = " More prefill workers would shorten that wait, and pass bursts on to the link.";
        return Finding::concern("prefill", text + more);
    }
    Finding::new("prefill", text)
}

/// Rounded up, so that the figure as printed is enough.
fn gigabits(least: f64) -> String {
    let step = 10f64.powf(least.log10().floor() - 2.0);
    significant((least / step).ceil() * step, 3)
}

fn recommendation(plan: &PlanResult, traffic: &TrafficPlan) -> Finding {
    let Some(Recommendation { codec, streamed, link_gbit }) = &traffic.recommendation else {
        let text = "Recommendation: raise the budget, or remove the link's stalls. They and its fixed \
                    cost exceed the budget at any speed.";
        return Finding::concern("recommendation", text.into());
    };
    let chosen = traffic.options.iter().find(|it| (&it.codec, it.streamed) == (codec, *streamed));
    let Some(chosen) = chosen else {
        let text = format!(
            "Recommendation: no transfer. Decode workers that are {} busy give the first token \
             sooner if they compute the prompts themselves, in {} at p99. Their other answers slow \
             down meanwhile.",
            share(plan.decode_busy),
            seconds(traffic.without_transfer.ttft_p99_s.unwrap_or(f64::NAN)),
        );
        return Finding::concern("recommendation", text);
    };
    let name = name(codec, chosen.estimated) + if *streamed { " with streaming" } else { "" };
    let goal = match traffic.budget_s {
        Some(budget) => format!("adds at most {} at p99", seconds(budget)),
        None => "carries the traffic with room to spare".into(),
    };
    if let Some(link) = link_gbit {
        let text = format!(
            "Recommendation: a link of {} Gbit/s, and {name}. On the given link of {} Gbit/s no codec {goal}.",
            gigabits(*link),
            short(plan.link_gbit),
        );
        return Finding::concern("recommendation", text);
    }
    let mut text = format!(
        "Recommendation: {name}, the most faithful choice that {goal}. Its load is {}, and at p99 it adds {}.",
        share(chosen.load),
        seconds(chosen.p99_s.unwrap_or(f64::NAN)),
    );
    text.extend(chosen.ttft_p99_s.map(|it| format!(" The first token's p99 is {}.", seconds(it))));
    if !["raw", "lossless"].contains(&codec.as_str()) {
        text += " It is lossy; `kvferry handoff` measures what that costs your model.";
    }
    Finding::new("recommendation", text)
}

fn table(plan: &PlanResult, traffic: &TrafficPlan) -> Table {
    let header = [
        "codec",
        "streamed",
        "prefill\nlink",
        "decode\nlink",
        "codec's\ncores",
        "adds\np50",
        "adds\np99",
        "TTFT\np50",
        "TTFT\np99",
        "within\nbudget",
        "least link\nGbit/s",
    ];
    let yes_or_no = |it| String::from(if it { "yes" } else { "no" });
    let time = |time: Option<f64>| time.map_or("overloaded".into(), seconds);
    let row = |it: &TrafficOption| {
        let no_link = if it.meets_budget.is_some() { "none" } else { MISSING };
        vec![
            name(&it.codec, it.estimated),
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
            it.ttft_p50_s.map_or(MISSING.into(), seconds),
            it.ttft_p99_s.map_or(MISSING.into(), seconds),
            it.meets_budget.map_or(MISSING.into(), yes_or_no),
            it.smallest_link_gbit.map_or(no_link.into(), gigabits),
        ]
    };
    let mut without = vec![String::from(MISSING); header.len()];
    let local = traffic.without_transfer;
    (without[0], without[7], without[8]) =
        (NO_TRANSFER.into(), time(local.ttft_p50_s), time(local.ttft_p99_s));
    let caption = format!(
        "Percentages are loads. A transfer adds its time after prefill. TTFT runs from the arrival \
         to the first token. Under {NO_TRANSFER}, decode workers that are {} busy compute the \
         prompts. Times are over {}.",
        share(plan.decode_busy),
        counted(traffic.requests, "simulated request")
    );
    Table::new("Under this traffic", &header)
        .caption(caption)
        .word_columns(2)
        .rows(traffic.options.iter().map(row).chain([without]))
}

pub(super) fn chart(plan: &PlanResult, traffic: &TrafficPlan) -> Chart {
    let plot = |streamed: bool| {
        let options = || traffic.options.iter().filter(move |it| it.streamed == streamed);
        let mut traces: Vec<_> = (options().enumerate())
            .flat_map(|(colour, it)| {
                let curve = it.curve.iter().map(|point| [point.requests_per_s, point.p99_s]);
                let planned = it.p99_s.map(|p99| [plan.requests_per_s, p99]);
                let name = name(&it.codec, it.estimated);
                [
                    Trace::new(&name, Mark::Line, colour, curve),
                    Trace::new(&name, Mark::Ring, colour, planned),
                ]
            })
            .collect();
        traces.extend(
            traffic.budget_s.map(|it| Trace::level(format!("budget, {}", seconds(it)), it)),
        );
        traces.retain(|trace| !trace.is_empty());
        let (x, y) = (
            Axis::log("requests a second", Unit::Number),
            Axis::log("added at p99", Unit::Seconds),
        );
        Plot::Traces { x, y, traces }
    };
    let mut plots = vec![("After prefill".into(), plot(false)), ("Streamed".into(), plot(true))];
    if traffic.recommendation.as_ref().is_some_and(|it| it.streamed) {
        plots.reverse();
    }
    let caption = format!(
        "Each line runs from 5% to 95% load. A ring marks {}, unless that is an overload.",
        request_rate(plan.requests_per_s)
    );
    Chart { wide: true, ..Chart::switched("p99 against load", caption, plots) }
}
