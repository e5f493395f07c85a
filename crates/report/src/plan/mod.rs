//! A plan: the cache's arithmetic, and one request alone or the whole traffic.

mod traffic;

use kvferry_results::plan::{CachePart, PlanResult};

use crate::view::units::{MISSING, bytes, count, fixed, seconds, significant, speed};
use crate::view::{Finding, Section, Table};

pub(crate) fn section(plan: &PlanResult) -> Section {
    let state = match plan.state_bytes {
        0 => String::new(),
        state => format!(", and {} of recurrent state", bytes(state as f64)),
    };
    let steady = plan.bytes_per_token.saturating_mul(plan.tokens) == plan.bytes - plan.state_bytes;
    let size = format!(
        "The cache of {} tokens is {}: {} bytes a token{}{state}.",
        fixed(plan.tokens as f64, 0),
        bytes(plan.bytes as f64),
        fixed((plan.bytes - plan.state_bytes) as f64 / plan.tokens as f64, 0),
        if steady { "" } else { " at this length" },
    );
    let mut section = Section {
        kind: "Transfer plan",
        subject: plan.model.clone(),
        facts: vec![
            format!("the cache is in {}", plan.cache_dtype),
            format!("the link carries {}", speed(plan.link_gb_per_s)),
            format!("a codec gets {} cores on each rank", plan.codec_cores),
        ],
        findings: vec![Finding::new("size", size)],
        tables: vec![parts(&plan.parts)],
        ..Section::default()
    };
    match &plan.traffic {
        Some(traffic) => traffic::add_to(&mut section, plan, traffic),
        None => section.findings.push(recomputing(plan)),
    }
    section.tables.insert(1, codecs(plan));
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

fn recomputing(plan: &PlanResult) -> Finding {
    let raw = &plan.codecs[0];
    let text = format!(
        "On an idle link, sending it raw takes {}. Computing it again takes {} at {} TFLOP/s, so {} \
         is quicker. Give --rate and --budget to plan for traffic.",
        seconds(raw.transfer_s),
        seconds(plan.recompute_s),
        plan.prefill_tflops,
        if raw.recompute_is_quicker { "recomputing" } else { "sending" },
    );
    Finding::new("recompute", text)
}

fn codecs(plan: &PlanResult) -> Table {
    let gbit =
        |link: Option<f64>, otherwise: &str| link.map_or(otherwise.into(), |it| significant(it, 3));
    let rate = format!("link needed for\n{} requests/s", plan.requests_per_s);
    let header =
        ["codec", "size", "time", "recomputing is\nquicker below", "beats raw\nbelow", &rate];
    let rows = plan.codecs.iter().map(|codec| {
        vec![
            codec.codec.clone(),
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
