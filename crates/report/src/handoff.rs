//! Explains one handoff, and sets several side by side.

use kvferry_results::handoff::{HandoffResult, LayerTimes};
use serde_json::json;

use crate::analysis::{Analysis, JsonObject, joined};
use crate::render::csv::Figures;
use crate::view::units::{MISSING, beside, bytes, fixed, percent, seconds, share, significant};
use crate::view::{Axis, Chart, Finding, Headline, Mark, Plot, Section, Table, Trace, Unit};

/// What a handoff is shown beside if its file has no budget for the mean KL, in nats.
const DEFAULT_KL_BUDGET: f64 = 0.01;

pub(crate) fn kl_budget(nats: f64) -> Trace {
    Trace::level(format!("budget, {nats} nats"), nats)
}

pub(crate) struct HandoffAnalysis<'a>(pub &'a HandoffResult);

impl HandoffAnalysis<'_> {
    fn findings(&self) -> Vec<Finding> {
        let result = self.0;
        let size = format!(
            "With the {} codec {} of cache crossed as {}.",
            result.codec,
            bytes(result.raw_bytes as f64),
            bytes(result.bytes as f64),
        );
        let time = format!(
            "The first token came after {}. Alone the transfer takes {}; streaming left {} of it \
             exposed, and hid {}.",
            seconds(result.ttft_s),
            seconds(result.transfer_alone_s),
            seconds(result.exposed_transfer_s),
            share(result.hidden_share),
        );
        let fidelity = match result.logits_identical {
            true => "The logits equal those of a run in one process, bit for bit.".into(),
            false => format!(
                "The codec is lossy. Over {} tokens the mean KL from the raw cache is {} nats, the \
                 largest {}, and the likeliest token agrees in {}.",
                result.forced_tokens,
                beside(DEFAULT_KL_BUDGET, result.mean_kl, 2),
                significant(result.max_kl, 2),
                share(result.top1_agreement),
            ),
        };
        let retrieval = result.retrieval.as_ref().map(|task| Finding {
            concern: task.found < task.found_raw,
            ..Finding::new("retrieval", format!(
                "Asked after the transfer, the model found {} of {} hidden codes; from the raw cache, {}.",
                task.found, task.needles, task.found_raw
            ))
        });
        let always = [("size", size), ("time", time), ("fidelity", fidelity)];
        always.into_iter().map(|(topic, text)| Finding::new(topic, text)).chain(retrieval).collect()
    }

    fn timeline(&self) -> Chart {
        let trace = |name, mark, colour, time: fn(&LayerTimes) -> f64| {
            Trace::new(
                name,
                mark,
                colour,
                self.0.layers.iter().map(|at| [at.layer as f64, time(at)]),
            )
        };
        let plot = |title, traces| Plot::Traces {
            x: Axis::linear("layer", Unit::Number),
            y: Axis::linear(title, Unit::Seconds),
            traces,
        };
        let ready = trace("final in prefill", Mark::Line, 0, |at| at.ready_s);
        let landed = trace("landed in decode", Mark::Dashed, 1, |at| at.landed_s);
        let lag = trace("from final to landed", Mark::Line, 1, |at| at.landed_s - at.ready_s);
        Chart::switched(
            "Timeline by layer",
            "Each layer travels while the next is computed. Only the last one's lag delays the first token.",
            vec![
                ("Timeline".into(), plot("since the prompt", vec![ready, landed])),
                ("Lag".into(), plot("lag", vec![lag])),
            ],
        )
    }
}

impl Analysis for HandoffAnalysis<'_> {
    fn section(&self) -> Section {
        let result = self.0;
        let headline = |label, value, detail| Headline { label, value, detail };
        Section {
            kind: "Handoff",
            subject: result.model.clone(),
            facts: vec![
                format!("{} tokens of {}", fixed(result.ctx as f64, 0), result.text),
                format!("compute {}", result.precision),
                result.machine.clone(),
            ],
            headlines: vec![
                headline(
                    "Sent",
                    bytes(result.bytes as f64),
                    format!("{}, {:.2}× smaller", result.codec, result.ratio()),
                ),
                headline(
                    "First token",
                    seconds(result.ttft_s),
                    format!("{} of it prefill", seconds(result.prefill_s)),
                ),
                headline(
                    "Transfer hidden",
                    share(result.hidden_share),
                    "behind the prefill".into(),
                ),
                headline(
                    "Mean KL",
                    beside(DEFAULT_KL_BUDGET, result.mean_kl, 2),
                    "nats, from the raw cache".into(),
                ),
            ],
            findings: self.findings(),
            charts: vec![self.timeline(), fidelity_chart(&[result], None)],
            ..Section::default()
        }
    }

    fn json(&self) -> JsonObject<'_> {
        Box::new(joined(self.0, json!({ "kind": "handoff", "findings": self.findings() })))
    }

    fn figures(&self, out: &mut Figures) {
        out.add(&self.0.codec, "handoff", "", self.0);
        self.0.layers.iter().for_each(|times| out.add(&self.0.codec, "layers", times.layer, times));
    }
}

fn fidelity_chart(results: &[&HandoffResult], budget: Option<f64>) -> Chart {
    let mut codecs: Vec<_> = results.iter().map(|result| &result.codec).collect();
    codecs.sort();
    codecs.dedup();
    let plot = |y, level: Option<Trace>, figure: fn(&HandoffResult) -> f64| {
        let trace = |(colour, &codec): (usize, &&String)| {
            let own = results.iter().filter(|result| result.codec == *codec);
            Trace::new(codec, Mark::Dots, colour, own.map(|it| [it.ratio().recip(), figure(it)]))
        };
        let traces = codecs.iter().enumerate().map(trace).chain(level).collect();
        Plot::Traces { x: Axis::linear("bytes, as a share of raw", Unit::Share), y, traces }
    };
    let mut plots = vec![(
        "Top-1".into(),
        plot(Axis::linear("agreement", Unit::Share), None, |it| it.top1_agreement),
    )];
    if results.iter().any(|result| result.mean_kl > 0.0) {
        let default = format!("default budget, {DEFAULT_KL_BUDGET} nats");
        let level = budget.map_or(Trace::level(default, DEFAULT_KL_BUDGET), kl_budget);
        let y = Axis::log("mean KL in nats", Unit::Number);
        plots.insert(0, ("Mean KL".into(), plot(y, Some(level), |it| it.mean_kl)));
    }
    Chart::switched(
        "Fidelity against bytes",
        "An exact codec has a KL of 0, which a log axis leaves out.",
        plots,
    )
}

/// Several handoffs in one plot and one table.
pub(crate) fn overview(results: &[&HandoffResult], budget: Option<f64>) -> Section {
    let header = [
        "codec",
        "text",
        "tokens",
        "size",
        "smaller",
        "first\ntoken",
        "hidden",
        "mean KL",
        "top-1",
        "codes found\n(raw)",
    ];
    let rows = results.iter().map(|result| {
        vec![
            result.codec.clone(),
            result.text.clone(),
            fixed(result.ctx as f64, 0),
            bytes(result.bytes as f64),
            format!("{:.2}×", result.ratio()),
            seconds(result.ttft_s),
            percent(result.hidden_share),
            beside(budget.unwrap_or(DEFAULT_KL_BUDGET), result.mean_kl, 2),
            percent(result.top1_agreement),
            result
                .retrieval
                .as_ref()
                .map_or(MISSING.into(), |it| format!("{} ({})", it.found, it.found_raw)),
        ]
    });
    let setting = |result: &HandoffResult| (result.model.clone(), result.text.clone(), result.ctx);
    let mixed = results.iter().any(|result| setting(result) != setting(results[0]));
    let caveat = "These differ in model, text or length, and fidelity depends on all three.";
    Section {
        kind: "Codecs side by side",
        findings: mixed.then(|| Finding::concern("mixed", caveat.into())).into_iter().collect(),
        charts: vec![Chart { wide: true, ..fidelity_chart(results, budget) }],
        tables: vec![Table::new("By handoff", &header).word_columns(2).rows(rows)],
        ..Section::default()
    }
}
