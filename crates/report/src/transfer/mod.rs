//! Explains a transfer result. `docs/report.md` states each rule.

mod charts;
mod dots;
mod findings;
mod loads;
mod phases;
mod tables;

use kvferry_results::transfer::{SizeSummary, TransferResult, split_into_series};
use serde_json::json;

use crate::analysis::{Analysis, JsonObject, joined};
use crate::render::csv::Figures;
use crate::view::{Finding, Headline, Section, units};
use dots::Dots;
use kvferry_results::diagnosis::Diagnosis;

/// People are shown this many series of a file; scripts get them all.
const MAX_SERIES_SHOWN: usize = 12;

pub(crate) struct TransferAnalysis<'a> {
    result: &'a TransferResult,
    series: Vec<Diagnosis<'a>>,
}

impl<'a> TransferAnalysis<'a> {
    pub(crate) fn new(result: &'a TransferResult) -> Self {
        let diagnose = |series| Diagnosis::of(series, result.load.is_some());
        Self { result, series: split_into_series(&result.rows).iter().map(diagnose).collect() }
    }

    fn shown(&self) -> &[Diagnosis<'a>] {
        &self.series[..self.series.len().min(MAX_SERIES_SHOWN)]
    }

    fn requests(&self) -> usize {
        self.series.iter().map(|series| series.requests.len()).sum()
    }

    fn facts(&self) -> Vec<String> {
        let mut facts = vec![units::counted(self.requests(), "request")];
        match self.series.as_slice() {
            [only] => facts.extend(Some(only.key.label()).filter(|label| !label.is_empty())),
            all if all.len() > MAX_SERIES_SHOWN => facts.push(format!(
                "the first {MAX_SERIES_SHOWN} of {} series (--json has all)",
                units::count(all.len())
            )),
            _ => {}
        }
        facts.extend(self.result.cache_shape.map(|shape| {
            format!(
                "{} layers, {} KV heads of {}, {}-byte elements, {}-token pages",
                shape.layers,
                shape.kv_heads,
                shape.head_dim,
                shape.element_bytes,
                shape.page_tokens
            )
        }));
        facts.extend(self.result.machine.iter().chain(&self.result.notes).cloned());
        facts.retain(|fact| !fact.is_empty());
        facts
    }

    /// The figures of the series that is fastest at large sizes, and the stalls of all.
    fn headlines(&self) -> Vec<Headline> {
        let top_speed = |series: &Diagnosis| series.top_speed();
        let Some(best) = self.series.iter().max_by(|a, b| top_speed(a).total_cmp(&top_speed(b)))
        else {
            return Vec::new();
        };
        let detail = |text: String| match self.series.len() {
            1 => text,
            _ => format!("{text}; {}", best.name()),
        };
        if let Some(load) = self.result.load {
            let time = |label, value: f64| Headline {
                label,
                value: if load.overloaded { "overloaded".into() } else { units::seconds(value) },
                detail: detail("from a request's arrival".into()),
            };
            return vec![
                time("Median", best.percentiles_s.p50),
                time("p99", best.percentiles_s.p99),
            ];
        }
        let smallest = &best.sizes[0];
        let stalls = self.series.iter().map(|series| series.stalls().count()).sum();
        vec![
            Headline {
                label: if best.plateau.is_some() { "Plateau" } else { "Speed at the largest size" },
                value: units::speed(top_speed(best)),
                detail: detail("on the wire".into()),
            },
            Headline {
                label: "Fixed cost",
                value: units::seconds(best.fit.map_or(f64::NAN, |fit| fit.fixed_s)),
                detail: detail("a request".into()),
            },
            Headline {
                label: "Smallest request",
                value: units::seconds(smallest.usual_total_s),
                detail: detail(format!("usually, for {}", units::bytes(smallest.bytes))),
            },
            Headline {
                label: "Stalls",
                value: units::count(stalls),
                detail: format!("in {}", units::counted(self.requests(), "request")),
            },
        ]
    }
}

impl Analysis for TransferAnalysis<'_> {
    fn section(&self) -> Section {
        let shown = self.shown();
        let findings = shown.iter().flat_map(|series| {
            let group = if shown.len() > 1 { series.name() } else { String::new() };
            findings::of(series, self.result.load)
                .into_iter()
                .map(move |found| Finding { group: group.clone(), ..found })
        });
        let peers = loads::by_peer(&self.result.rows);
        Section {
            kind: "KV transfer",
            subject: self.result.model.clone().unwrap_or_default(),
            facts: self.facts(),
            headlines: self.headlines(),
            findings: loads::findings(&peers).into_iter().chain(findings).collect(),
            charts: charts::all(shown, &Dots::new(shown, &self.result.rows)),
            tables: tables::all(shown).into_iter().chain(loads::table(&peers)).collect(),
            ..Section::default()
        }
    }

    fn unsampled(&self) -> Option<String> {
        Dots::new(self.shown(), &self.result.rows).unsampled()
    }

    fn json(&self) -> JsonObject<'_> {
        #[derive(serde::Serialize)]
        struct Long<'a, S> {
            summary: &'a [SizeSummary],
            series: Vec<S>,
        }
        let TransferResult { model, machine, summary, load, rows, .. } = self.result;
        let series = self.series.iter();
        let series = series.map(|it| joined(it, json!({ "findings": findings::of(it, *load) })));
        let (head, mut tail) =
            (json!({ "kind": "transfer", "model": model, "machine": machine }), json!({}));
        if let Some(load) = load {
            tail["load"] = json!(load);
        }
        let peers = loads::by_peer(rows);
        if !peers.is_empty() {
            tail["peers"] = json!(peers);
        }
        Box::new(joined(head, joined(Long { summary, series: series.collect() }, tail)))
    }

    fn figures(&self, out: &mut Figures) {
        for entry in &self.result.summary {
            let labels = [&entry.transport, &entry.layout, &entry.codec].into_iter().flatten();
            let label = match self.series.as_slice() {
                [only] => only.key.label(),
                _ => labels.cloned().collect::<Vec<_>>().join(", "),
            };
            out.add(&label, "summary", entry.input_tokens, entry);
        }
        for series in &self.series {
            let label = series.key.label();
            out.add(&label, "fit", "", series.fit);
            out.add(&label, "percentiles_s", "", series.percentiles_s);
            out.add(&label, "plateau", "", series.plateau);
            out.add(&label, "clock_offset", "", series.clock_offset);
            series.sizes.iter().for_each(|size| out.add(&label, "sizes", size.input_tokens, size));
            series.slow_rows.iter().for_each(|slow| out.add(&label, "slow_rows", slow.row, slow));
        }
        loads::by_peer(&self.result.rows).iter().for_each(|it| out.add("", "peers", it.peer, it));
    }
}
