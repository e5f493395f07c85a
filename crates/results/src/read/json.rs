//! JSON as Python writes it, with errors that give the line, the column and the key.

use serde::de::DeserializeOwned;
use serde_json::{Deserializer, Value};

/// What stands for each number that JSON lacks. An empty string reads as "no value" wherever a
/// number is expected, and the padding keeps every column where the user's editor shows it.
const NON_FINITE: [(&[u8], &[u8]); 3] =
    [(b"NaN", b"\"\" "), (b"Infinity", b"\"\"      "), (b"-Infinity", b"\"\"       ")];

/// The text of one or more JSON values.
pub(super) struct Json(Vec<u8>);

impl Json {
    pub(super) fn new(text: String) -> Self {
        let needs_repair = text.contains("NaN") || text.contains("Infinity");
        let mut bytes = text.into_bytes();
        if needs_repair {
            blank_non_finite_numbers(&mut bytes);
        }
        Self(bytes)
    }

    pub(super) fn first_character(&self) -> Option<char> {
        self.0.trim_ascii_start().first().map(|&byte| byte.into())
    }

    /// The only value.
    pub(super) fn whole<T: DeserializeOwned>(&self) -> Result<T, String> {
        serde_json::from_slice(&self.0).map_err(|error| self.explain::<T>(&error, 0))
    }

    /// As [`Json::whole`], for small files, and a count may be written as `512.0`.
    pub(super) fn whole_with_loose_counts<T: DeserializeOwned>(&self) -> Result<T, String> {
        self.whole().or_else(|problem| {
            let mut value: Value = self.whole()?;
            if !drop_decimal_points(&mut value) {
                return Err(problem);
            }
            serde_path_to_error::deserialize(value).map_err(|error| {
                // The first attempt knew the line, unless a decimal point stopped it sooner.
                let is_same = problem.ends_with(&error.inner().to_string());
                if is_same { problem } else { error.to_string() }
            })
        })
    }

    /// The first value, whatever follows it.
    pub(super) fn first<T: DeserializeOwned>(&self) -> Result<T, String> {
        T::deserialize(&mut Deserializer::from_slice(&self.0))
            .map_err(|error| self.explain::<T>(&error, 0))
    }

    /// Every value, as in a file with one on each line.
    pub(super) fn each<T: DeserializeOwned>(&self) -> Result<Vec<T>, String> {
        let mut stream = Deserializer::from_slice(&self.0).into_iter();
        let mut values = Vec::new();
        loop {
            let start = stream.byte_offset();
            match stream.next() {
                Some(Ok(value)) => values.push(value),
                Some(Err(error)) => return Err(self.explain::<T>(&error, start)),
                None => return Ok(values),
            }
        }
    }

    /// Describes `error`, which the value at byte `start` gave. Tracking keys is slow, so only a
    /// value that has failed is read again with it.
    fn explain<T: DeserializeOwned>(&self, error: &serde_json::Error, start: usize) -> String {
        let mut again = Deserializer::from_slice(&self.0[start..]);
        let key = serde_path_to_error::deserialize::<_, T>(&mut again)
            .err()
            .map(|tracked| tracked.path().to_string())
            .filter(|key| key != "." && key != "?")
            .map_or(String::new(), |key| format!(", in `{}`", key.trim_end_matches(".?")));
        let (line, column) = (error.line(), error.column());
        let message = error.to_string();
        let cause = message.trim_end_matches(&format!(" at line {line} column {column}"));
        let cause = if error.is_eof() || (error.is_syntax() && self.ends_in_a_value_at(error)) {
            "the file ends in the middle of its JSON, so it is truncated; copy or write it again"
                .into()
        } else if error.is_syntax() {
            format!("this is not valid JSON: {cause}")
        } else {
            cause.to_owned()
        };
        format!("line {line}, column {column}{key}: {cause}")
    }

    /// Whether `error` is about a half-written last value, such as `0.` or `Na`.
    fn ends_in_a_value_at(&self, error: &serde_json::Error) -> bool {
        let lines = self.0.split_inclusive(|&byte| byte == b'\n');
        let before: usize = lines.take(error.line().saturating_sub(1)).map(<[u8]>::len).sum();
        let in_a_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
        let word_start = self.0.iter().rposition(|byte| !in_a_word(byte)).map_or(0, |at| at + 1);
        before + error.column() > word_start
            && self.0[..word_start].trim_ascii_end().ends_with(b":")
    }
}

/// Turns each `512.0` into `512`, and says whether there was one.
fn drop_decimal_points(value: &mut Value) -> bool {
    let visit = |found, item| drop_decimal_points(item) | found;
    match value {
        Value::Array(items) => items.iter_mut().fold(false, visit),
        Value::Object(fields) => fields.values_mut().fold(false, visit),
        Value::Number(number) if number.is_f64() => {
            let count = number.as_f64().filter(|&x| x as u32 as f64 == x);
            count.map(|count| *number = (count as u32).into()).is_some()
        }
        _ => false,
    }
}

fn blank_non_finite_numbers(bytes: &mut [u8]) {
    let (mut at, mut in_string) = (0, false);
    while at < bytes.len() {
        match bytes[at] {
            b'"' => in_string = !in_string,
            b'\\' if in_string => at += 1,
            b'N' | b'I' | b'-' if !in_string => {
                let found = NON_FINITE.iter().find(|(word, _)| bytes[at..].starts_with(word));
                if let Some((word, blank)) = found {
                    bytes[at..at + word.len()].copy_from_slice(blank);
                    at += word.len() - 1;
                }
            }
            _ => {}
        }
        at += 1;
    }
}
