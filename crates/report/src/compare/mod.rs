//! Sets results of one kind side by side, each against the first, and holds them to a threshold.

mod handoff;
mod pairing;
mod profile;
mod sparse;
mod transfer;

use std::collections::BTreeMap;

use kvferry_results::{Content, Document};
use serde_json::json;

use crate::analysis::{Analysis, JsonObject, joined};
use crate::render::csv::Figures;
use crate::view::units::{self, MISSING, counted};
use crate::view::{Finding, Section, Table};
use pairing::{Change, Pairing, relative_change};

/// The table keeps this many changes, the worst.
const MAX_ROWS: usize = 60;
/// The summary names this many improvements, of at least this share.
const MAX_NAMED: usize = 3;
const NOTABLE: f64 = 0.01;

/// One file against its baseline.
pub(crate) struct Comparison<'a> {
    baseline: &'a str,
    file: &'a str,
    /// Of the baseline and of the file, for people.
    names: [&'a str; 2],
    threshold: Option<f64>,
    pairing: Pairing,
}

pub(crate) fn short_name<'a>(name: &'a str, folder: &str) -> &'a str {
    name.strip_prefix(folder).unwrap_or(name)
}

/// Compares each document with the first one of its kind.
pub(crate) fn with_baselines<'a>(
    documents: &'a [Document],
    folder: &str,
    threshold: Option<f64>,
) -> Vec<Comparison<'a>> {
    let pairs = documents.iter().enumerate().filter_map(|(index, file)| {
        documents[..index]
            .iter()
            .find_map(|baseline| Comparison::new([baseline, file], folder, threshold))
    });
    pairs.collect()
}

impl<'a> Comparison<'a> {
    fn new(
        [baseline, file]: [&'a Document; 2],
        folder: &str,
        threshold: Option<f64>,
    ) -> Option<Self> {
        let names = [baseline, file].map(|document| short_name(&document.name, folder));
        let mut pairing = match (&baseline.content, &file.content) {
            (Content::Profile(a), Content::Profile(b)) => profile::pair(names, [a, b]),
            (Content::Transfer(a), Content::Transfer(b)) => transfer::pair(names, [a, b]),
            (Content::Sparse(a), Content::Sparse(b)) => sparse::pair(names, [a, b]),
            (Content::Handoff(a), Content::Handoff(b)) if a.codec == b.codec => {
                handoff::pair([a, b])
            }
            _ => return None,
        };
        for change in &mut pairing.changes {
            let badness = badness(pairing.either_way, change);
            change.regression = threshold.is_some_and(|threshold| badness > threshold);
        }
        Some(Self { baseline: &baseline.name, file: &file.name, names, threshold, pairing })
    }

    /// Why this file fails the threshold, if it does. Having nothing to compare is a failure too,
    /// or a changed sweep would turn the check off unnoticed.
    pub(crate) fn failure(&self) -> Option<String> {
        self.threshold?;
        let verdict = self.verdict();
        verdict
            .concern
            .then(|| format!("{} against {}: {}", self.file, self.baseline, verdict.text))
    }

    fn worst_first(&self) -> Vec<&Change> {
        let mut changes: Vec<_> = self.pairing.changes.iter().collect();
        let badness = |change: &Change| badness(self.pairing.either_way, change);
        changes.sort_by(|a, b| badness(b).total_cmp(&badness(a)));
        changes
    }

    fn verdict(&self) -> Finding {
        let (noun, changes) = (self.pairing.noun, self.worst_first());
        let Some(worst) = changes.first() else {
            let text = format!("The files have no {noun} in common, so nothing was compared.");
            return Finding::concern("no_overlap", text);
        };
        let [name, before, after] = &worst.cells;
        let superlative = if self.pairing.either_way { "largest" } else { "worst" };
        let worst = format!(
            "{superlative} change is {} ({name}: from {before} to {after}).",
            units::change(worst.change)
        );
        let all = counted(changes.len(), noun);
        let regressions = changes.iter().filter(|change| change.regression).count();
        match self.threshold.map(|share| format!("{}%", (share * 1e8).round() / 1e6)) {
            None => Finding::new("change", format!("Over {all}, the {worst}")),
            Some(limit) if regressions == 0 => Finding::new(
                "passed",
                format!("Nothing regressed by more than {limit} over {all}. The {worst}"),
            ),
            Some(limit) => Finding::concern(
                "regression",
                format!("{regressions} of {all} regressed by more than {limit}. The {worst}"),
            ),
        }
    }

    fn findings(&self) -> Vec<Finding> {
        let caveats = self.pairing.caveats.iter().map(|text| Finding::new("caveat", text.clone()));
        std::iter::once(self.verdict()).chain(self.improvements()).chain(caveats).collect()
    }

    /// A profile is neither better nor worse for a change, so it lists what fell.
    fn improvements(&self) -> Option<Finding> {
        let mut falls: Vec<_> =
            self.pairing.changes.iter().filter(|it| it.change <= -NOTABLE).collect();
        falls.sort_by(|a, b| a.change.total_cmp(&b.change));
        let named = falls
            .iter()
            .take(MAX_NAMED)
            .map(|it| format!("{} ({})", it.cells[0], units::change(it.change)));
        let (topic, verb) =
            if self.pairing.either_way { ("fell", "fell") } else { ("better", "got better") };
        let most = if falls.len() > MAX_NAMED { ", most of all" } else { "" };
        let text = format!(
            "{} {verb}{most}: {}.",
            counted(falls.len(), self.pairing.noun),
            Vec::from_iter(named).join("; ")
        );
        (!falls.is_empty()).then(|| Finding::new(topic, text))
    }

    fn table(&self) -> Table {
        let mut caption = self.pairing.caption.to_owned();
        let mut changes: Vec<_> = self.pairing.changes.iter().collect();
        if changes.len() > MAX_ROWS {
            caption += &format!(" These are the worst {MAX_ROWS}; --json has all.");
            changes = self.worst_first().into_iter().take(MAX_ROWS).collect();
        }
        let rows = changes.iter().map(|change| {
            let verdict = match (self.threshold, change.regression) {
                (None, _) => MISSING,
                (Some(_), true) => "REGRESSION",
                (Some(_), false) => "ok",
            };
            change
                .cells
                .iter()
                .cloned()
                .chain([units::change(change.change), verdict.into()])
                .collect()
        });
        let header = [self.pairing.noun, self.names[0], self.names[1], "change", "verdict"];
        Table::new("Side by side", &header).caption(caption).word_columns(1).rows(rows)
    }
}

/// How far a figure moved the wrong way. One that only a single file has counts as the worst.
fn badness(either_way: bool, change: &Change) -> f64 {
    match change.change {
        unknown if unknown.is_nan() => f64::INFINITY,
        share if either_way => share.abs(),
        share => share,
    }
}

impl Analysis for Comparison<'_> {
    fn section(&self) -> Section {
        Section {
            kind: self.pairing.title,
            file: format!("{} against {}", self.names[1], self.names[0]),
            findings: self.findings(),
            charts: self.pairing.charts.clone(),
            tables: vec![self.table()],
            ..Section::default()
        }
    }

    fn json(&self) -> JsonObject<'_> {
        let head = json!({
            "kind": self.pairing.kind,
            "baseline": self.baseline,
            "file": self.file,
            "threshold": self.threshold,
            "passed": self.threshold.map(|_| self.failure().is_none()),
        });
        let changes = BTreeMap::from([("changes", &self.pairing.changes)]);
        Box::new(joined(head, joined(changes, json!({ "findings": self.findings() }))))
    }

    fn figures(&self, out: &mut Figures) {
        out.start_file(self.file, self.baseline);
        for Change { series, key, figure, baseline, value, change, regression, .. } in
            &self.pairing.changes
        {
            let figures = json!({ *figure: {
                "baseline": baseline, "value": value, "change": change, "regression": regression,
            }});
            out.add(series, "changes", key, figures);
        }
    }
}
