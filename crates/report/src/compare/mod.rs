//! Sets results of one kind side by side, each against the first, and holds them to a threshold.

mod handoff;
mod noise;
mod pairing;
mod profile;
mod sparse;
mod times;
mod transfer;

use std::collections::BTreeMap;
use std::slice;

use kvferry_results::{Content, Document};
use serde_json::json;

use crate::analysis::{Analysis, JsonObject, joined};
use crate::render::csv::Figures;
use crate::view::units::{self, beside, count, counted};
use crate::view::{Finding, Section, Table};
use pairing::{Change, Pairing};

/// The table keeps this many changes, the worst.
const MAX_ROWS: usize = 60;
/// The summary names this many changes each way.
const MAX_NAMED: usize = 3;
/// A file's name heads its column if it has at most this many characters.
const MAX_HEADING: usize = 24;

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
                handoff::pair([a, b].map(|run| slice::from_ref(&**run)))
            }
            (Content::HandoffSet(a), Content::HandoffSet(b)) => handoff::pair([&a.runs, &b.runs]),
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

    /// With as many digits as show its side of the threshold.
    fn percent(&self, change: &Change) -> String {
        let (plain, size) = (units::change(change.change), change.change.abs() * 100.0);
        match self.threshold.map(|share| share * 100.0) {
            Some(limit) if size > limit && size < limit + 0.05 => {
                let sign = if change.change < 0.0 { '-' } else { '+' };
                format!("{sign}{}%", beside(limit, size, 3))
            }
            _ => plain,
        }
    }

    fn verdict(&self) -> Finding {
        let (noun, changes) = (self.pairing.noun, self.worst_first());
        let Some(&worst) = changes.first() else {
            let text = format!("The files have no {noun} in common, so nothing was compared.");
            return Finding::concern("no_overlap", text);
        };
        let all = counted(changes.len(), noun);
        let changed = match changes.iter().filter(|change| change.beyond_noise).count() {
            0 => "No change is beyond noise.".into(),
            some => format!("{} changed.", counted(some, noun)),
        };
        let regressions = changes.iter().filter(|change| change.regression).count();
        match self.threshold.map(|share| format!("{}%", (share * 1e8).round() / 1e6)) {
            None => Finding::new("change", format!("Compared {all}. {changed}")),
            Some(limit) if regressions == 0 => Finding::new(
                "passed",
                format!("Nothing regressed by more than {limit} over {all}. {changed}"),
            ),
            Some(limit) => {
                let [name, before, after] = &worst.cells;
                let superlative = if self.pairing.either_way { "largest" } else { "worst" };
                let text = format!(
                    "{} of {all} regressed by more than {limit}. The {superlative} change is {} \
                     ({name}: from {before} to {after}).",
                    count(regressions),
                    self.percent(worst),
                );
                Finding::concern("regression", text)
            }
        }
    }

    fn findings(&self) -> Vec<Finding> {
        let caveats = self.pairing.caveats.iter().map(|text| Finding::new("caveat", text.clone()));
        let moves = [true, false].into_iter().filter_map(|up| self.moves(up));
        std::iter::once(self.verdict()).chain(moves).chain(caveats).collect()
    }

    /// The word for a rise or a fall. A profile is neither better nor worse for a change.
    fn word(&self, up: bool) -> &'static str {
        match (self.pairing.either_way, up) {
            (true, true) => "rose",
            (true, false) => "fell",
            (false, true) => "worse",
            (false, false) => "better",
        }
    }

    /// What rose beyond noise, or what fell.
    fn moves(&self, up: bool) -> Option<Finding> {
        let changes = self.pairing.changes.iter().filter(|it| it.beyond_noise);
        let mut moves =
            Vec::from_iter(changes.filter(|it| if up { it.change > 0.0 } else { it.change < 0.0 }));
        moves.sort_by(|a, b| b.change.abs().total_cmp(&a.change.abs()));
        let named = moves
            .iter()
            .take(MAX_NAMED)
            .map(|it| format!("{} ({})", it.cells[0], self.percent(it)));
        let text = format!(
            "{} {}{}{}: {}.",
            counted(moves.len(), self.pairing.noun),
            if self.pairing.either_way { "" } else { "got " },
            self.word(up),
            if moves.len() > MAX_NAMED { ", most of all" } else { "" },
            Vec::from_iter(named).join("; ")
        );
        (!moves.is_empty()).then(|| Finding::new(self.word(up), text))
    }

    fn table(&self) -> Table {
        let mut caption = self.pairing.caption.to_owned();
        let mut changes: Vec<_> = self.pairing.changes.iter().collect();
        if changes.len() > MAX_ROWS {
            caption += &format!(" These are the worst {MAX_ROWS}; --json has all.");
            changes = self.worst_first().into_iter().take(MAX_ROWS).collect();
        }
        let verdict = |change: &&Change| match change.change {
            _ if change.regression => "REGRESSION",
            0.0 => "same",
            _ if !change.beyond_noise => "noise",
            unknown if unknown.is_nan() => "missing",
            share => self.word(share > 0.0),
        };
        let rows = changes.iter().map(|change| {
            let ends = [self.percent(change), verdict(change).into()];
            change.cells.iter().cloned().chain(ends).collect()
        });
        let fit = self.names.iter().all(|name| name.chars().count() <= MAX_HEADING);
        let [old, new] = if fit { self.names } else { ["baseline", "file"] };
        if !fit {
            caption +=
                &format!(" The baseline is {}, and the file {}.", self.names[0], self.names[1]);
        }
        let table = Table::new("Side by side", &[self.pairing.noun, old, new, "change", "verdict"]);
        let tones = changes.iter().map(verdict).collect();
        Table { tones, ..table.caption(caption).word_columns(1).rows(rows) }
    }
}

/// How far a figure moved the wrong way. One that only a single file has counts as the worst.
fn badness(either_way: bool, change: &Change) -> f64 {
    match change.change {
        _ if !change.beyond_noise => 0.0,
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
        for Change {
            series, key, figure, baseline, value, change, beyond_noise, regression, ..
        } in &self.pairing.changes
        {
            let figures = json!({ *figure: {
                "baseline": baseline, "value": value, "change": change,
                "beyond_noise": beyond_noise, "regression": regression,
            }});
            out.add(series, "changes", key, figures);
        }
    }
}
