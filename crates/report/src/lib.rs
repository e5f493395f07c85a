//! Tables, diagnoses and an offline page from result files.
//!
//! Each kind of result and each comparison is an `Analysis`, which
//! describes itself in the terms of `view`. `render` turns views into text, HTML and CSV, and knows
//! no kind. A new kind is a new `Analysis` and a new arm in `analyse`.
//!
//! This crate is internal: the `kvferry report` command is what users are promised.

mod analysis;
mod compare;
mod escape;
mod handoff;
mod handoff_set;
mod plan;
mod profile;
mod render;
mod sparse;
mod transfer;
mod view;

use std::io::{self, Write};

use kvferry_results::handoff::HandoffResult;
use kvferry_results::handoff_set::HandoffSet;
use kvferry_results::plan::PlanResult;
use kvferry_results::profile::AttentionProfile;
use kvferry_results::sparse::SparseResult;
use kvferry_results::transfer::TransferResult;
use kvferry_results::{Content, Document};
use serde::Serialize;
use serde_json::json;

pub use escape::printable;

use analysis::{Analysis, joined};
use compare::{Comparison, short_name};
use handoff::HandoffAnalysis;
use handoff_set::HandoffSetAnalysis;
use profile::ProfileAnalysis;
use render::csv::Figures;
use sparse::SparseAnalysis;
use transfer::TransferAnalysis;
use view::Section;

/// The `format_version` of [`Report::write_json`].
const JSON_FORMAT_VERSION: u32 = 1;

fn analyse(content: &Content) -> Box<dyn Analysis + '_> {
    match content {
        Content::Profile(profile) => Box::new(ProfileAnalysis(profile)),
        Content::Handoff(result) => Box::new(HandoffAnalysis(result)),
        Content::HandoffSet(set) => Box::new(HandoffSetAnalysis(set)),
        Content::Sparse(result) => Box::new(SparseAnalysis(result)),
        Content::Transfer(result) => Box::new(TransferAnalysis::new(result)),
    }
}

/// Some results, explained. Each is also compared with the first one of its kind.
pub struct Report<'a> {
    files: Vec<(&'a Document, Box<dyn Analysis + 'a>)>,
    comparisons: Vec<Comparison<'a>>,
    /// The folder that all the files are in, which people need not be shown.
    folder: &'a str,
}

impl<'a> Report<'a> {
    /// Analyses `documents`. A change beyond `threshold`, a share such as 0.1, is a regression.
    pub fn new(documents: &'a [Document], threshold: Option<f64>) -> Self {
        let folder = common_folder(documents);
        Self {
            folder,
            files: documents.iter().map(|file| (file, analyse(&file.content))).collect(),
            comparisons: compare::with_baselines(documents, folder, threshold),
        }
    }

    /// Sentences and tables for a terminal.
    pub fn text(&self) -> String {
        self.sections().iter().map(render::text::section).collect::<Vec<_>>().join("\n")
    }

    /// One page with plots, which needs no other file and no network.
    pub fn html(&self) -> String {
        let mut sections = self.sections();
        for (section, (_, analysis)) in sections.iter_mut().zip(&self.files) {
            section.unsampled = analysis.unsampled();
        }
        render::html::page(&sections)
    }

    /// The figures and the sentences, as indented JSON.
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        #[derive(Serialize)]
        struct Whole<F, C> {
            format_version: u32,
            files: Vec<F>,
            comparisons: Vec<C>,
        }
        let files = self.files.iter().map(|(file, analysis)| {
            joined(analysis.json(), json!({ "file": file.name, "warnings": file.warnings }))
        });
        let report = Whole {
            format_version: JSON_FORMAT_VERSION,
            files: files.collect(),
            comparisons: self.comparisons.iter().map(Analysis::json).collect(),
        };
        serde_json::to_writer_pretty(escape::JsonWriter(out), &report)?;
        out.write_all(b"\n")
    }

    /// The figures as CSV, one on each line.
    pub fn write_csv(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut figures = Figures::new(out);
        for (file, analysis) in &self.files {
            figures.start_file(&file.name, "");
            analysis.figures(&mut figures);
        }
        self.comparisons.iter().for_each(|comparison| comparison.figures(&mut figures));
        figures.finish()
    }

    /// One line for each file that fails the threshold, or that could not be held to it.
    pub fn failures(&self) -> Vec<String> {
        self.comparisons.iter().filter_map(Comparison::failure).collect()
    }

    /// Whether any two files are of one kind.
    pub fn compares_files(&self) -> bool {
        !self.comparisons.is_empty()
    }

    fn sections(&self) -> Vec<Section> {
        let files = self.files.iter().map(|(file, analysis)| Section {
            file: short_name(&file.name, self.folder).into(),
            warnings: file.warnings.clone(),
            ..analysis.section()
        });
        let handoffs: Vec<_> = (self.files.iter())
            .filter_map(|(file, _)| match &file.content {
                Content::Handoff(result) => Some(&**result),
                _ => None,
            })
            .collect();
        let overview = (handoffs.len() > 1).then(|| handoff::overview(&handoffs, None));
        files.chain(overview).chain(self.comparisons.iter().map(Analysis::section)).collect()
    }
}

fn common_folder(documents: &[Document]) -> &str {
    let first = documents.first().map_or("", |file| &file.name);
    let mut folders = first.rmatch_indices('/').map(|(at, _)| &first[..=at]);
    folders.find(|folder| documents.iter().all(|file| file.name.starts_with(folder))).unwrap_or("")
}

/// A profile's sentences and tables, for a terminal.
pub fn profile_text(profile: &AttentionProfile) -> String {
    render::text::section(&ProfileAnalysis(profile).section())
}

/// A transfer result's sentences and tables, for a terminal.
pub fn transfer_text(result: &TransferResult) -> String {
    render::text::section(&TransferAnalysis::new(result).section())
}

/// A handoff's sentences, for a terminal.
pub fn handoff_text(result: &HandoffResult) -> String {
    render::text::section(&HandoffAnalysis(result).section())
}

/// The choice among several codecs, and their tables, for a terminal.
pub fn handoff_set_text(set: &HandoffSet) -> String {
    render::text::section(&HandoffSetAnalysis(set).section())
}

/// A sparse study's sentences and table, for a terminal.
pub fn sparse_text(result: &SparseResult) -> String {
    render::text::section(&SparseAnalysis(result).section())
}

/// A plan's sentences and tables, for a terminal.
pub fn plan_text(plan: &PlanResult) -> String {
    let mut section = plan::section(plan);
    // On a terminal, the last line is the one that is seen.
    let advice = section.findings.pop_if(|it| it.topic == "recommendation");
    let advice = advice.map(|it| format!("\n{}\n", it.text)).unwrap_or_default();
    render::text::section(&section) + &advice
}

/// A plan as a page. The plot is of `plotted`, which is the same plan with traffic.
pub fn plan_page(plan: &PlanResult, plotted: &PlanResult) -> String {
    render::html::page(&[plan::for_page(plan, plotted)])
}

/// Indented JSON that is safe to print on a terminal.
pub fn json_text(value: &impl serde::Serialize) -> String {
    escape::json(&format!("{:#}\n", json!(value)))
}

/// The page of [`Report::html`], with no threshold.
pub fn html_page(documents: &[Document]) -> String {
    Report::new(documents, None).html()
}
