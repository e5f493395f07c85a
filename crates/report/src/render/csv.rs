//! Figures as CSV, one on each line, so that every kind of result fits one header.

use serde::Serialize;
use serde_json::{Value, json};

use crate::escape::spreadsheet;

const IN_MEMORY: &str = "writing to memory cannot fail";

/// Collects the lines.
pub(crate) struct Figures {
    out: csv::Writer<Vec<u8>>,
    file: String,
    baseline: String,
}

impl Figures {
    pub(crate) fn new() -> Self {
        let mut out = csv::Writer::from_writer(Vec::new());
        out.write_record(["file", "baseline", "series", "scope", "key", "figure", "value"])
            .expect(IN_MEMORY);
        Self { out, file: String::new(), baseline: String::new() }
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
        self.out.write_record(line).expect(IN_MEMORY);
    }

    pub(crate) fn finish(self) -> Vec<u8> {
        self.out.into_inner().expect(IN_MEMORY)
    }
}
