//! What a report shows, apart from where: the terms in which every analysis describes itself.

mod chart;
pub(crate) mod units;

use serde::Serialize;

pub(crate) use chart::{Axis, Chart, Mark, Plot, Trace, Unit};

/// One result or one comparison. Its text is raw; each renderer escapes it.
#[derive(Default)]
pub(crate) struct Section {
    /// Such as "Attention profile".
    pub kind: &'static str,
    /// What was measured, if the file says.
    pub subject: String,
    pub file: String,
    /// The conditions of the run.
    pub facts: Vec<String>,
    pub warnings: Vec<String>,
    pub headlines: Vec<Headline>,
    pub findings: Vec<Finding>,
    pub charts: Vec<Chart>,
    pub tables: Vec<Table>,
    /// For a page: the JSON of which some traces are a sample.
    pub unsampled: Option<String>,
}

/// A figure that the page sets large.
pub(crate) struct Headline {
    pub label: &'static str,
    pub value: String,
    pub detail: String,
}

/// A conclusion in plain words.
#[derive(Clone, Serialize)]
pub(crate) struct Finding {
    /// The rule that gave it, in snake case.
    pub topic: &'static str,
    /// Whether the reader should look into it.
    pub concern: bool,
    pub text: String,
    /// The series that it is about, where there are several.
    #[serde(skip)]
    pub group: String,
}

impl Finding {
    pub(crate) fn new(topic: &'static str, text: String) -> Self {
        Self { topic, concern: false, text, group: String::new() }
    }

    pub(crate) fn concern(topic: &'static str, text: String) -> Self {
        Self { concern: true, ..Self::new(topic, text) }
    }
}

/// A table of formatted cells.
pub(crate) struct Table {
    pub title: String,
    /// Units and meanings.
    pub caption: String,
    pub header: Vec<String>,
    /// How many leading columns hold words. The rest hold figures.
    pub word_columns: usize,
    pub rows: Vec<Vec<String>>,
    /// If there are any, the class of each row on a page.
    pub tones: Vec<&'static str>,
}

impl Table {
    pub(crate) fn new(title: impl Into<String>, header: &[&str]) -> Self {
        Self {
            title: title.into(),
            caption: String::new(),
            header: header.iter().map(|&name| name.to_owned()).collect(),
            word_columns: 0,
            rows: Vec::new(),
            tones: Vec::new(),
        }
    }

    pub(crate) fn caption(self, caption: impl Into<String>) -> Self {
        Self { caption: caption.into(), ..self }
    }

    pub(crate) fn word_columns(self, word_columns: usize) -> Self {
        Self { word_columns, ..self }
    }

    /// Fills the table, and drops each column that no row has a figure for.
    pub(crate) fn rows(mut self, rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        self.rows = rows.into_iter().collect();
        for column in (self.word_columns..self.header.len()).rev() {
            if self.rows.iter().all(|row| row[column] == units::MISSING) {
                self.header.remove(column);
                self.rows.iter_mut().for_each(|row| drop(row.remove(column)));
            }
        }
        self
    }
}
