//! A plan: the cache's arithmetic, and one request alone or the whole traffic.

mod traffic;

use kvferry_results::plan::{CachePart, PlanResult};

use self::traffic::name;
use crate::view::units::{
    MISSING, bytes, count, fixed, request_rate, seconds, share, short, significant, speed,
};
use crate::view::{Finding, Section, Table};

pub(crate) fn section(plan: &PlanResult) -> Section {
    let state = match plan.state_bytes {
        0 => String::new(),
        state => format!(", and {} of recurrent state", bytes(state as f64)),
    };
    let steady = plan.bytes_per_token.saturating_mul(plan.tokens) == plan.bytes - plan.state_bytes;
    let is_mix = plan.traffic.as_ref().is_some_and(|it| it.shortest_tokens != it.longest_tokens);
    let size = format!(
        "The cache of {} tokens{} is {}: {} bytes a token{}{state}.",
        fixed(plan.tokens as f64, 0),
        if is_mix { ", the mean length," } else { "" },
        bytes(plan.bytes as f64),
        fixed((plan.bytes - plan.state_bytes) as f64 / plan.tokens as f64, 0),
        if steady { "" } else { " at this length" },
    );
    let mut section = Section {
        kind: "Transfer plan",
        subject: plan.model.clone(),
        facts: vec![
            format!("the cache is in {}", plan.cache_dtype),
            format!(
                "{} has {} Gbit/s, and carries {} of payload",
                if plan.link_is_shared { "the link that all workers share" } else { "the link" },
                short(plan.link_gbit),
                speed(plan.link_gb_per_s)
            ),
            format!("a codec gets {} cores on each rank", plan.codec_cores),
        ],
        findings: vec![Finding::new("size", size)],
        tables: vec![parts(&plan.parts)],
        ..Section::default()
    };
    section.findings.extend(plan.notes.iter().map(|note| Finding::concern("cache", note.clone())));
    section.findings.extend(estimate(plan).into_iter().chain(round_trip(plan)));
    match &plan.traffic {
        Some(traffic) => traffic::add_to(&mut section, plan, traffic),
        None => section.findings.push(recomputing(plan)),
    }
    section.tables.insert(1, codecs(plan));
    section
}

/// A terminal shows its last lines, and a page its first. So the advice and its reasons move up.
pub(crate) fn for_page(plan: &PlanResult, plotted: &PlanResult) -> Section {
    let mut section = section(plan);
    section.tables.reverse();
    section.findings.rotate_right(1);
    // The page puts the topic beside it.
    if let Some(advice) = section.findings[0].text.strip_prefix("Recommendation: ") {
        section.findings[0].text = advice.to_owned();
    }
    section.charts.extend(plotted.traffic.as_ref().map(|it| traffic::chart(plotted, it)));
    section
}

fn parts(parts: &[CachePart]) -> Table {
    let header =
        ["what is kept", "bytes a layer and token", "layers", "tokens", "size", "times sent"];
    let rows = parts.iter().map(|part| {
        vec![
            part.name.clone(),
            part.arithmetic.clone(),
            count(part.layers),
            part.tokens.map_or("once".into(), |tokens| fixed(tokens as f64, 0)),
            bytes(part.bytes as f64),
            if part.copies > 1.0 { significant(part.copies, 2) } else { MISSING.into() },
        ]
    });
    Table::new("The cache, by kind of layer", &header).word_columns(2).rows(rows)
}

fn estimate(plan: &PlanResult) -> Option<Finding> {
    let [least, most] = plan.codecs.iter().find_map(|it| it.estimated_ratios)?;
    let text = format!(
        "The figures for calibrated are an estimate. It has shrunk other models' caches {least} to \
         {most} times, and {least} is assumed. Give --codebook for this model's own."
    );
    Some(Finding::new("estimate", text))
}

fn round_trip(plan: &PlanResult) -> Option<Finding> {
    let text = format!(
        "A round trip of {} needs {} in flight to fill the link. The times assume that TCP's \
         buffers (tcp_wmem and tcp_rmem) allow that over a pair's connections.",
        seconds(plan.round_trip_s),
        bytes(plan.round_trip_s * plan.link_gb_per_s * 1e9),
    );
    (plan.round_trip_s > 0.0).then(|| Finding::new("round trip", text))
}

fn recomputing(plan: &PlanResult) -> Finding {
    let raw = &plan.codecs[0];
    let text = format!(
        "On an idle link, sending it raw takes {}, and with prefill at {} TFLOP/s the first token \
         takes {}. A decode worker that is {} busy computes the prompt itself in {}, so {} is \
         quicker. Give --rate and --budget to plan for traffic.",
        seconds(raw.transfer_s),
        plan.prefill_tflops,
        seconds(raw.ttft_s),
        share(plan.decode_busy),
        seconds(plan.ttft_without_transfer_s),
        if raw.recompute_is_quicker { "recomputing" } else { "sending" },
    );
    Finding::new("recompute", text)
}

fn codecs(plan: &PlanResult) -> Table {
    let gbit =
        |link: Option<f64>, otherwise: &str| link.map_or(otherwise.into(), |it| significant(it, 3));
    let rate = format!("link needed for\n{}", request_rate(plan.requests_per_s));
    let header =
        ["codec", "size", "time", "recomputing is\nquicker below", "beats raw\nbelow", &rate];
    let rows = plan.codecs.iter().map(|codec| {
        vec![
            name(&codec.codec, codec.estimated_ratios.is_some()),
            bytes(codec.bytes as f64),
            // Beside the traffic's times, that of an idle link would only mislead.
            if plan.traffic.is_some() { MISSING.into() } else { seconds(codec.transfer_s) },
            gbit(codec.recompute_below_gbit, "any"),
            gbit(codec.pays_below_gbit, MISSING),
            significant(codec.link_for_rate_gbit, 3),
        ]
    });
    let table = Table::new("One request on an idle link", &header);
    table.caption("Link speeds are in Gbit/s.").word_columns(1).rows(rows)
}
