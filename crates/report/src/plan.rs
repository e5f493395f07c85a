//! A plan, for a terminal.

use kvferry_results::plan::PlanResult;

use crate::view::units::{MISSING, bytes, fixed, seconds, significant, speed};
use crate::view::{Finding, Section, Table};

pub(crate) fn section(plan: &PlanResult) -> Section {
    let state = match plan.state_bytes {
        0 => String::new(),
        state => format!(", and {} of recurrent state", bytes(state as f64)),
    };
    let size = format!(
        "The cache of {} tokens is {}: {} bytes a token{state}.",
        fixed(plan.tokens as f64, 0),
        bytes(plan.bytes as f64),
        fixed(plan.bytes_per_token as f64, 0),
    );
    let raw = &plan.codecs[0];
    let verdict = format!(
        "Sending it raw takes {}. Computing it again takes {} at {} TFLOP/s, so {} is quicker.",
        seconds(raw.transfer_s),
        seconds(plan.recompute_s),
        plan.prefill_tflops,
        if raw.recompute_is_quicker { "recomputing" } else { "sending" },
    );
    let gbit =
        |link: Option<f64>, otherwise: &str| link.map_or(otherwise.into(), |it| significant(it, 3));
    let rate = format!("link for\n{} requests/s", plan.requests_per_s);
    let header =
        ["codec", "size", "time", "recomputing is\nquicker below", "beats raw\nbelow", &rate];
    let rows = plan.codecs.iter().map(|codec| {
        vec![
            codec.codec.clone(),
            bytes(codec.bytes as f64),
            seconds(codec.transfer_s),
            gbit(codec.recompute_below_gbit, "any"),
            gbit(codec.pays_below_gbit, MISSING),
            significant(codec.link_for_rate_gbit, 3),
        ]
    });
    let caption = format!(
        "Link speeds are in Gbit/s. Codecs were timed on this CPU, and get {} cores on each side.",
        plan.codec_cores
    );
    Section {
        kind: "Transfer plan",
        subject: plan.model.clone(),
        facts: vec![plan.cache.clone(), format!("the link carries {}", speed(plan.link_gb_per_s))],
        findings: vec![Finding::new("size", size), Finding::new("recompute", verdict)],
        tables: vec![Table::new("By codec", &header).caption(caption).word_columns(1).rows(rows)],
        ..Section::default()
    }
}
