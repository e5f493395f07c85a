//! Explains a study of sparse attention.

use std::collections::BTreeSet;

use kvferry_results::sparse::{PolicyAdvice, SparseEntry, SparseResult};
use serde_json::json;

use crate::analysis::{Analysis, JsonObject, joined};
use crate::handoff::kl_budget;
use crate::render::csv::Figures;
use crate::view::units::{MISSING, beside, bytes, counted, percent, share};
use crate::view::{Axis, Chart, Finding, Mark, Plot, Section, Table, Trace, Unit};

/// People are shown this many policies, shares and entries; scripts get them all.
const MAX_POLICIES: usize = 24;
const MAX_SHARES: usize = 12;
const MAX_ROWS: usize = 1000;

pub(crate) struct SparseAnalysis<'a>(pub &'a SparseResult);

pub(crate) fn kl_plot(x: Axis, mut traces: Vec<Trace>, result: &SparseResult) -> Plot {
    traces.extend(result.kl_budget.map(kl_budget));
    Plot::Traces { x, y: Axis::log("mean KL in nats", Unit::Number), traces }
}

impl SparseAnalysis<'_> {
    fn findings(&self) -> Vec<Finding> {
        let Some(budget) = self.0.kl_budget else { return Vec::new() };
        let groups = self.0.by_policy();
        let finding = |it: &PolicyAdvice| {
            let mut text = match it.smallest_keep {
                Some(keep) => format!(
                    "{}: keeping {} stays within a mean KL of {budget} nats.",
                    it.policy,
                    share(keep)
                ),
                None => format!(
                    "{}: no share tried drops keys and stays within a mean KL of {budget} nats.",
                    it.policy
                ),
            };
            if let Some(keep) = it.drops_nothing_from {
                text += &format!(
                    " From {} on it drops no key: a sliding window, the page size or \
                     --dense-layers leaves none to drop.",
                    share(keep)
                );
            } else if it.smallest_keep.is_none() {
                let tried = groups[&it.policy].iter().map(|entry| entry.keep);
                if let Some(most) = tried.filter(|&keep| keep < 1.0).reduce(f64::max) {
                    let next = (2.0 * most).min(most.midpoint(1.0));
                    text += &format!(
                        " Try a share above {}, such as --keep {}.",
                        share(most),
                        beside(most, next, 2)
                    );
                }
            }
            if !it.layers_to_keep_dense.is_empty() {
                let all =
                    BTreeSet::from_iter(self.0.dense_layers.iter().chain(&it.layers_to_keep_dense));
                let layers = Vec::from_iter(all.iter().map(ToString::to_string)).join(",");
                text += &format!(
                    " Some layers err most and should stay dense; try --dense-layers {layers}."
                );
            }
            Finding::new("smallest_share", text)
        };
        self.0.advice.iter().take(MAX_POLICIES).map(finding).collect()
    }

    fn table(&self) -> Table {
        let header = [
            "policy",
            "keep",
            "mass\nkept",
            "mean KL",
            "top-1",
            "codes found\n(dense)",
            "bytes\nattended",
            "bytes\nto choose",
            "both,\nof dense",
        ];
        let known = |figure: Option<f64>| figure.unwrap_or(f64::NAN);
        let row = |it: &SparseEntry| {
            vec![
                it.name(),
                share(it.keep),
                percent(known(it.mass_kept)),
                beside(known(self.0.kl_budget), it.mean_kl, 2),
                percent(it.top1_agreement),
                it.retrieval
                    .as_ref()
                    .map_or(MISSING.into(), |it| format!("{} ({})", it.found, it.found_raw)),
                bytes(known(it.bytes_per_step)),
                bytes(known(it.choosing_bytes_per_step)),
                percent(it.bytes_read() / known(self.0.dense_bytes_per_step)),
            ]
        };
        Table::new("By policy and share", &header)
            .caption("KL and top-1 agreement are against dense attention. Bytes are what one decoding step reads of a bf16 cache.")
            .word_columns(1)
            .rows(self.0.results.iter().take(MAX_ROWS).map(row))
    }

    fn charts(&self) -> Vec<Chart> {
        let groups = self.0.by_policy();
        let groups = || groups.iter().take(MAX_POLICIES);
        let lines = |point: fn(&SparseEntry) -> [f64; 2]| -> Vec<_> {
            let line = |(colour, (name, entries)): (usize, (&String, &Vec<&SparseEntry>))| {
                Trace::new(name, Mark::Line, colour, entries.iter().map(|it| point(it)))
            };
            groups().enumerate().map(line).collect()
        };
        let by_layer = groups().map(|(name, entries)| {
            let traces = entries.iter().take(MAX_SHARES).enumerate().map(|(colour, it)| {
                let points = it.by_layer.iter().map(|(&layer, it)| [layer as f64, it.output_error]);
                Trace::new(format!("keep {}", share(it.keep)), Mark::Line, colour, points)
            });
            let (x, y) = (
                Axis::linear("layer", Unit::Number),
                Axis::linear("relative output error", Unit::Number),
            );
            (name.clone(), Plot::Traces { x, y, traces: traces.collect() })
        });
        let mut charts = vec![Chart::new(
            "KL against the share kept",
            "A KL of zero is not drawn.",
            kl_plot(
                Axis::log("share kept", Unit::Share),
                lines(|it| [it.keep, it.mean_kl]),
                self.0,
            ),
        )];
        if self.0.results.iter().all(|it| !it.by_layer.is_empty()) {
            let (x, traces) = (
                Axis::log("read in a step", Unit::Bytes),
                lines(|it| [it.bytes_read(), it.mean_kl]),
            );
            let caption = "What a step attends to, and what it reads to choose that.";
            charts.push(Chart::new("KL against bytes", caption, kl_plot(x, traces, self.0)));
            let traces = lines(|it| [it.keep, it.mass_kept.unwrap_or(f64::NAN)]);
            let (x, y) =
                (Axis::log("share kept", Unit::Share), Axis::linear("mass kept", Unit::Share));
            charts.push(Chart::new(
                "Mass kept",
                "The mean over layers, heads and queries.",
                Plot::Traces { x, y, traces },
            ));
            charts.push(Chart::switched(
                "Error by layer",
                "Against dense attention on the same inputs.",
                by_layer.collect(),
            ));
        }
        charts
    }
}

impl Analysis for SparseAnalysis<'_> {
    fn section(&self) -> Section {
        let SparseResult { model, text, machine, ctx, dense_layers, .. } = self.0;
        let mut facts = Vec::from_iter((*ctx > 0).then(|| counted(*ctx, "token")));
        facts.extend([text, machine].into_iter().filter(|it| !it.is_empty()).cloned());
        facts.extend((!dense_layers.is_empty()).then(|| format!("dense layers: {dense_layers:?}")));
        Section {
            kind: "Sparse attention",
            subject: model.clone(),
            facts,
            findings: self.findings(),
            charts: self.charts(),
            tables: vec![self.table()],
            ..Section::default()
        }
    }

    fn json(&self) -> JsonObject<'_> {
        Box::new(joined(self.0, json!({ "kind": "sparse", "findings": self.findings() })))
    }

    fn figures(&self, out: &mut Figures) {
        self.0.results.iter().for_each(|it| out.add(&it.name(), "results", it.keep, it));
    }
}
