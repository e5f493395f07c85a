//! JSON as Python writes it, with errors that give the line, the column and the key.

use jiter::JsonErrorType;
use jiter::serde::{Error, JiterDeserializer};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::AnyValue;

/// The text of one or more JSON values. `NaN` and `Infinity` read as those words in a string.
/// Read a value of unknown kind as [`AnyValue`], not as [`Value`].
#[derive(Clone, Copy)]
pub struct Json<'a>(pub &'a str);

/// Whether a string stands for no value: it is empty, or was one of Python's non-finite numbers.
pub fn is_missing_value(text: &str) -> bool {
    ["", "NaN", "Infinity", "-Infinity"].contains(&text)
}

impl<'a> Json<'a> {
    /// The only value.
    pub fn whole<T: Deserialize<'a>>(self) -> Result<T, String> {
        let mut parser = self.parser();
        let value = self.next(&mut parser, 0)?;
        parser.finish().map_err(|error| self.explain(&error, ""))?;
        Ok(value)
    }

    /// As [`Json::whole`], for small files, and a count may be written as `512.0`.
    pub fn whole_with_loose_counts<T: DeserializeOwned>(self) -> Result<T, String> {
        let AnyValue(mut value) = self.whole()?;
        drop_decimal_points(&mut value);
        serde_path_to_error::deserialize(value).map_err(|error| {
            // The text knows the line, unless a decimal point stops it sooner.
            let placed = self.whole::<T>().err();
            placed
                .filter(|it| it.ends_with(&error.inner().to_string()))
                .unwrap_or(error.to_string())
        })
    }

    /// The first value, whatever follows it.
    pub fn first<T: Deserialize<'a>>(self) -> Result<T, String> {
        self.next(&mut self.parser(), 0)
    }

    /// Every value, as in a file with one on each line.
    pub fn each<T: Deserialize<'a>>(self) -> Result<Vec<T>, String> {
        let (mut parser, mut values) = (self.parser(), Vec::new());
        while parser.finish().is_err() {
            values.push(self.next(&mut parser, values.len())?);
        }
        Ok(values)
    }

    fn parser(self) -> JiterDeserializer<'a> {
        JiterDeserializer::new(self.0.as_bytes()).with_allow_inf_nan()
    }

    /// The value that follows `before` others. Tracking keys is slow, so only a value that has
    /// failed is read again with it.
    fn next<T: Deserialize<'a>>(
        self,
        parser: &mut JiterDeserializer<'a>,
        before: usize,
    ) -> Result<T, String> {
        T::deserialize(&mut *parser).map_err(|error| {
            let mut again = self.parser();
            (0..before).for_each(|_| drop(serde::de::IgnoredAny::deserialize(&mut again)));
            let tracked = serde_path_to_error::deserialize::<_, T>(&mut again).err();
            let key = tracked.map(|it| it.path().to_string()).unwrap_or_default();
            // A row that is refused as a whole has no position but its end.
            let error = match (error, parser.finish()) {
                (Error::Message(message), rest) => {
                    let next = rest.err().and_then(|it| it.index()).unwrap_or(self.0.len());
                    let index = self.0.as_bytes()[..next].trim_ascii_end().len().saturating_sub(1);
                    Error::Data { message, index }
                }
                (placed, _) => placed,
            };
            self.explain(&error, key.trim_end_matches(['.', '?']))
        })
    }

    fn explain(self, error: &Error, key: &str) -> String {
        use JsonErrorType::*;
        let cause = match error {
            Error::Syntax(syntax) => match &syntax.error_type {
                EofWhileParsingList
                | EofWhileParsingObject
                | EofWhileParsingString
                | EofWhileParsingValue => "the file ends in the middle of its JSON, so it is \
                    truncated; copy or write it again"
                    .into(),
                other => format!("this is not valid JSON: {other}"),
            },
            Error::Data { message, .. } => message.clone(),
            other => other.to_string(),
        };
        let key = if key.is_empty() { String::new() } else { format!(", in `{key}`") };
        match error.get_position(self.0.as_bytes()) {
            Some(at) => format!("line {}, column {}{key}: {cause}", at.line, at.column),
            None => cause,
        }
    }
}

/// Turns each `512.0` into `512`.
fn drop_decimal_points(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_decimal_points),
        Value::Object(fields) => fields.values_mut().for_each(drop_decimal_points),
        Value::Number(number) => {
            if let Some(count) = number.as_f64().filter(|&x| f64::from(x as u32) == x) {
                *number = (count as u32).into();
            }
        }
        _ => {}
    }
}
