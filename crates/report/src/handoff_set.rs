//! Explains the handoffs of several codecs on several texts, and names the codec to choose.

use kvferry_results::handoff_set::{CodecSummary, HandoffSet};
use serde_json::json;

use crate::analysis::{Analysis, JsonObject, joined};
use crate::handoff::overview;
use crate::render::csv::Figures;
use crate::view::units::{beside, fixed, significant};
use crate::view::{Finding, Section, Table};

pub(crate) struct HandoffSetAnalysis<'a>(pub &'a HandoffSet);

impl HandoffSetAnalysis<'_> {
    fn finding(&self) -> Finding {
        let HandoffSet { max_kl, smallest_within_max_kl: name, by_codec, .. } = self.0;
        let Some(best) = by_codec.iter().find(|it| Some(&it.codec) == name.as_ref()) else {
            return Finding::concern(
                "choice",
                format!("None of these codecs has a mean KL within {max_kl} nats."),
            );
        };
        let text = format!(
            "Within a mean KL of {max_kl} nats the smallest codec is {}: {:.1}× smaller, at {} on average and {} on its worst text.",
            best.codec,
            best.ratio,
            beside(*max_kl, best.mean_kl, 2),
            beside(*max_kl, best.worst_kl, 2),
        );
        Finding::new("choice", text)
    }
}

impl Analysis for HandoffSetAnalysis<'_> {
    fn section(&self) -> Section {
        let (first, budget) = (&self.0.runs[0], self.0.max_kl);
        let runs = overview(&Vec::from_iter(&self.0.runs), Some(budget).filter(|it| !it.is_nan()));
        let header = [
            "codec",
            "smaller",
            "mean KL",
            "its standard\ndeviation",
            "worst\ntext",
            "codes found\n(raw)",
        ];
        let row = |it: &CodecSummary| {
            let [mean, worst] = [it.mean_kl, it.worst_kl].map(|kl| beside(budget, kl, 2));
            let deviation = significant(it.kl_deviation, 2);
            let found = format!("{} ({})", it.found, it.found_raw);
            vec![it.codec.clone(), format!("{:.2}×", it.ratio), mean, deviation, worst, found]
        };
        let summary =
            Table::new("By codec", &header).word_columns(1).rows(self.0.by_codec.iter().map(row));
        Section {
            subject: first.model.clone(),
            facts: vec![format!("{} tokens", fixed(first.ctx as f64, 0)), first.machine.clone()],
            findings: vec![self.finding()],
            tables: [summary].into_iter().chain(runs.tables).collect(),
            ..runs
        }
    }

    fn json(&self) -> JsonObject<'_> {
        Box::new(joined(self.0, json!({ "kind": "handoff_set", "findings": [self.finding()] })))
    }

    fn figures(&self, out: &mut Figures) {
        self.0.by_codec.iter().for_each(|it| out.add(&it.codec, "by_codec", "", it));
        self.0.runs.iter().for_each(|run| out.add(&run.codec, "runs", &run.text, run));
    }
}
