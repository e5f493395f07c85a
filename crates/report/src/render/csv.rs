//! Figures as CSV, one on each line, so that every kind of result fits one header.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Value, json};

use crate::escape::spreadsheet;

/// Writes the lines as they come.
pub(crate) struct Figures<'a> {
    out: csv::Writer<&'a mut dyn Write>,
    /// After a failure, nothing more is written.
    outcome: csv::Result<()>,
    file: String,
    baseline: String,
}

impl<'a> Figures<'a> {
    pub(crate) fn new(out: &'a mut dyn Write) -> Self {
        let mut out = csv::Writer::from_writer(out);
        let outcome =
            out.write_record(["file", "baseline", "series", "scope", "key", "figure", "value"]);
        Self { out, outcome, file: String::new(), baseline: String::new() }
    }

    /// Names the file of the lines that follow, and the one that it is compared with, if any.
    pub(crate) fn start_file(&mut self, file: &str, baseline: &str) {
        (self.file, self.baseline) = (spreadsheet(file), spreadsheet(baseline));
    }

    /// Adds a line for each field of `figures`. Nested names are joined with dots.
    pub(crate) fn add(
        &mut self,
        series: &str,
        scope: &str,
        key: impl ToString,
        figures: impl Serialize,
    ) {
        let place = [spreadsheet(series), scope.to_owned(), spreadsheet(&key.to_string())];
        self.add_value(&place, "", &json!(figures));
    }

    fn add_value(&mut self, place: &[String; 3], name: &str, value: &Value) {
        let cell = match value {
            Value::Object(fields) => {
                for (field, value) in fields {
                    let dot = if name.is_empty() { "" } else { "." };
                    self.add_value(place, &format!("{name}{dot}{field}"), value);
                }
                return;
            }
            Value::Null | Value::Array(_) => return,
            Value::String(text) => spreadsheet(text),
            Value::Number(_) | Value::Bool(_) => value.to_string(),
        };
        let [series, scope, key] = place;
        let line = [&self.file, &self.baseline, series, scope, key, &spreadsheet(name), &cell];
        if self.outcome.is_ok() {
            self.outcome = self.out.write_record(line);
        }
    }

    pub(crate) fn finish(mut self) -> io::Result<()> {
        self.outcome?;
        self.out.flush()
    }
}
