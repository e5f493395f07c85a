//! The prompt lengths in a request log: JSON, JSON Lines or CSV.

use std::path::Path;

use kvferry_files::{csv_rows, read_text};
use serde_json::Deserializer;
use serde_json::value::RawValue;

use super::Lengths;
use kvferry_files::json_list::{Fields, elements};
use kvferry_host as host;

const LARGEST_LOG_MIB: u64 = 256;
/// What logs call a prompt's length, in lower case and with only the letters.
const NAMES: [&str; 8] = [
    "inputlength",
    "inputtokensest",
    "inputtokens",
    "prompttokens",
    "contexttokens",
    "requesttokens",
    "promptlen",
    "inputlen",
];
const EXPECTED: &str =
    "a request needs `input_length`, `input_tokens`, `prompt_tokens` or the like";

/// A file could not be read as a request log.
#[derive(Debug, thiserror::Error)]
#[error("{name}: {problem}")]
pub struct LogError {
    name: String,
    problem: String,
}

impl Lengths {
    /// The lengths in a request log, or in kvferry's own timings.
    pub fn read(path: &Path) -> Result<Self, LogError> {
        let failed = |problem| LogError { name: path.display().to_string(), problem };
        let length = path.metadata().map_or(0, |it| it.len()).min(LARGEST_LOG_MIB << 20);
        host::check_memory(2 * length, "give a part of it").map_err(|it| failed(it.to_string()))?;
        let text = read_text(path, LARGEST_LOG_MIB, "give a part of it");
        parse(&text.map_err(|cause| failed(format!("cannot read it: {cause}")))?).map_err(failed)
    }
}

fn parse(text: &str) -> Result<Lengths, String> {
    let lengths = if text.trim_start().starts_with(['{', '[']) { json(text) } else { table(text) }?;
    Lengths::weighted(lengths.into_iter().map(|tokens| (tokens, 1.0)))
        .ok_or("it has no request with a prompt".into())
}

fn json(text: &str) -> Result<Vec<u32>, String> {
    let mut lengths = Vec::new();
    for value in Deserializer::from_str(text).into_iter::<&RawValue>() {
        let value = value.map_err(|cause| format!("it is not valid JSON: {cause}"))?;
        for row in elements(value, |_, key| key == "rows") {
            let fields: Fields = serde_json::from_str(row.get()).unwrap_or_default();
            let length = column(fields.keys().map(String::as_str))
                .and_then(|at| count(fields[at].get().trim_matches('"')));
            lengths.push(length.map_err(|it| format!("request {}: {it}", lengths.len() + 1))?);
        }
    }
    Ok(lengths)
}

fn table(text: &str) -> Result<Vec<u32>, String> {
    let mut rows = csv_rows(text);
    let header = rows.next().ok_or("it is empty")?;
    let at = column(header.iter()).map_err(|it| format!("the header: {it}"))?;
    let length = |(number, mut row): (usize, csv::StringRecord)| {
        row.trim();
        if ["total", "totals", "sum", "grand total"]
            .contains(&&*row[0].trim_end_matches(':').to_lowercase())
        {
            return Err(format!("row {number} is a total and no request; remove it"));
        }
        let cell = row.get(at).filter(|_| row.iter().skip(header.len()).all(str::is_empty));
        let cell = cell.ok_or(format!("it has {} cells for {} columns", row.len(), header.len()));
        cell.and_then(count).map_err(|it| format!("request {number}: {it}"))
    };
    (1..).zip(rows).map(length).collect()
}

fn column<'a>(names: impl Iterator<Item = &'a str>) -> Result<usize, String> {
    let is_length = |name: &str| {
        NAMES.contains(&name.replace(|c: char| !c.is_alphabetic(), "").to_lowercase().as_str())
    };
    match names.enumerate().filter(|it| is_length(it.1)).collect::<Vec<_>>()[..] {
        [] => Err(EXPECTED.into()),
        [(at, _)] => Ok(at),
        [(_, a), (_, b), ..] => Err(format!("{a:?} and {b:?} both give a length; remove one")),
    }
}

/// `512.0` is a count. `1.000` may be a thousand.
fn count(text: &str) -> Result<u32, String> {
    let text = text.trim();
    text.strip_suffix(".0").unwrap_or(text).parse().map_err(|_| {
        format!("the length {text:.40?} is not a whole number of tokens, written in digits alone")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_a_log_gives_the_same_mix() {
        for text in [
            "{\"timestamp\":0,\"input_length\":8,\"hash_ids\":[1]}\r\n\r\n{\"input_length\":20}",
            r#"[{"prompt_tokens": "8"}, {"prompt_tokens": 20.0}, {"prompt_tokens": 0}]"#,
            r#"{"rows": [{"input_tokens_est": 20}, {"input_tokens_est": 8}]}"#,
            "TIMESTAMP,ContextTokens\r\n\"1, 2\",8\r\n\r\n,\r\n3, 20 \r\n",
            "sep=;\nTime;Request tokens\n0,5;8\n1,5;20",
            "\ninput_length\n8\n20\n",
        ] {
            assert_eq!(parse(text), "8,20".parse(), "{text}");
        }
    }

    #[test]
    fn a_log_that_is_unclear_is_refused_with_the_place() {
        for (text, reason) in [
            ("", "empty"),
            ("input_length\n", "no request"),
            ("a,b\n1,2", "header"),
            ("input_length\n8\n1,024", "request 2"),
            ("time,input_length\n1,8\nTotal,8", "a total"),
            ("input_length;a\n1.000;2", "1.000"),
            ("input_length,prompt_tokens\n1,2", "both"),
            ("{\"input_length\":8}\n{\"input_length\":-1}", "request 2"),
            ("{\"input_length\":8}\n{\"input_le", "line 2"),
        ] {
            assert!(parse(text).unwrap_err().contains(reason), "{text}");
        }
    }
}
