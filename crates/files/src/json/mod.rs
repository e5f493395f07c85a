//! JSON as scripts write it, with errors that give the line, the column and the key.

mod reader;

use std::marker::PhantomData;

use jiter::{Jiter, JiterResult, JsonErrorType, LinePosition};
use serde::Deserialize;

use reader::{Fault, Reader};

/// The text of one or more JSON values.
///
/// Where a number is wanted, it may be in quotes, and a count may be written as `512.0`. `null`,
/// `""`, `NaN` and `Infinity` are `None` for an option and NaN for a float. A value of unknown kind
/// keeps those two words as strings, and an integer beyond 64 bits as the nearest float.
#[derive(Clone, Copy, Debug)]
pub struct Json<'a>(pub &'a str);

/// The text is not JSON, or not the JSON that was wanted.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct JsonError {
    message: String,
    /// Whether it ended in the middle of a value.
    pub is_truncated: bool,
}

impl From<JsonError> for String {
    fn from(error: JsonError) -> Self {
        error.message
    }
}

impl<'a> Json<'a> {
    /// The only value.
    pub fn whole<T: Deserialize<'a>>(self) -> Result<T, JsonError> {
        let mut reader = Reader::new(self.parser());
        let value = reader.value(PhantomData).and_then(|value| reader.finish().map(|()| value));
        value.map_err(|fault| self.explain(fault))
    }

    /// The first value, whatever follows it.
    pub fn first<T: Deserialize<'a>>(self) -> Result<T, JsonError> {
        Reader::new(self.parser()).value(PhantomData).map_err(|fault| self.explain(fault))
    }

    /// Every value, as in a file with one on each line.
    pub fn each<T: Deserialize<'a>>(self) -> Result<Vec<T>, JsonError> {
        let (mut reader, mut values) = (Reader::new(self.parser()), Vec::new());
        while reader.finish().is_err() {
            values.push(reader.value(PhantomData).map_err(|fault| self.explain(fault))?);
        }
        Ok(values)
    }

    /// The text of every value. A tree of a large file would take ten times the memory.
    pub fn values(self) -> Result<Vec<Self>, JsonError> {
        let (mut parser, mut values) = (self.parser(), Vec::new());
        while parser.finish().is_err() {
            values.push(self.skip(&mut parser).map_err(|error| self.explain(error.into()))?);
        }
        Ok(values)
    }

    /// The text of each element, if this is a list.
    pub fn elements(self) -> Option<Vec<Self>> {
        let (mut parser, mut elements) = (self.parser(), Vec::new());
        let mut next = parser.next_array().ok()?;
        while next.is_some() {
            elements.push(self.skip(&mut parser).ok()?);
            next = parser.array_step().ok()?;
        }
        Some(elements)
    }

    /// Each key with the text of its value, if this is an object.
    pub fn fields(self) -> Option<Vec<(String, Self)>> {
        let (mut parser, mut fields) = (self.parser(), Vec::new());
        let mut next = parser.next_object().ok()?.map(String::from);
        while let Some(key) = next {
            fields.push((key, self.skip(&mut parser).ok()?));
            next = parser.next_key().ok()?.map(String::from);
        }
        Some(fields)
    }

    fn parser(self) -> Jiter<'a> {
        Jiter::new(self.0.as_bytes()).with_allow_inf_nan()
    }

    fn skip(self, parser: &mut Jiter) -> JiterResult<Self> {
        let (first, start) = (parser.peek()?, parser.current_index());
        parser.known_skip(first).map(|()| Self(&self.0[start..parser.current_index()]))
    }

    fn explain(self, fault: Fault) -> JsonError {
        use JsonErrorType::*;
        let is_truncated = matches!(
            fault.syntax,
            Some(
                EofWhileParsingList
                    | EofWhileParsingObject
                    | EofWhileParsingString
                    | EofWhileParsingValue
            )
        );
        let cause = match is_truncated {
            true => {
                "the file ends in the middle of its JSON, so it is truncated; copy or write it again"
            }
            false => &fault.cause,
        };
        let key = match fault.path.trim_start_matches('.') {
            "" => String::new(),
            path => format!(", in `{path}`"),
        };
        let at = LinePosition::find(self.0.as_bytes(), fault.index.unwrap_or(0));
        JsonError {
            message: format!("line {}, column {}{key}: {cause}", at.line, at.column),
            is_truncated,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::Value;

    use super::*;

    #[test]
    fn numbers_are_read_as_scripts_spell_them() {
        let counts: Vec<u32> = Json(r#"[512, 512.0, " 512 ", 5.12e2, "512.0"]"#).whole().unwrap();
        assert_eq!(counts, [512; 5]);
        let missing = r#"[null, NaN, Infinity, -Infinity, "", "nan"]"#;
        assert_eq!(Json(missing).whole::<Vec<Option<u8>>>().unwrap(), [None; 6]);
        assert!(Json(missing).whole::<[f64; 6]>().unwrap().iter().all(|it| it.is_nan()));
        assert_eq!(Json("[-Infinity]").whole::<Value>().unwrap()[0], "-Infinity");
        assert_eq!(Json("18446744073709551615").whole::<u64>().unwrap(), u64::MAX);
    }

    #[test]
    fn a_fault_names_its_line_column_and_key() {
        type File = BTreeMap<u8, [u8; 2]>;
        for (text, place, cause) in [
            ("{\"7\":\n [1, 1.5]}", "line 2, column 6, in `7[1]`", "whole number"),
            (r#"{"7": [1, 256]}"#, "line 1, column 11, in `7[1]`", "u8"),
            (r#"{"7": [1, "x"]}"#, "line 1, column 11, in `7[1]`", "a number"),
            (r#"{"7": [1, 2, 3]}"#, "line 1, column 7, in `7`", "too many"),
            (r#"{"x": [1, 2]}"#, "line 1, column 1", "u8"),
            (r#"{"7": [1, 2]} 3"#, "line 1, column 15", "not valid JSON"),
            (r#"{"7": [1,"#, "line 1", "truncated"),
        ] {
            let error = Json(text).whole::<File>().unwrap_err().to_string();
            assert!(error.starts_with(place) && error.contains(cause), "{error}");
        }
        assert!(Json(&"[".repeat(100_000)).whole::<Value>().is_err());
    }

    fn any_value() -> impl Strategy<Value = String> {
        let number = "-?[1-9][0-9]{0,44}(\\.[0-9]{1,20})?(e-?[0-9]{1,2})?";
        let text = ".{0,4}".prop_map(|it| Value::from(it).to_string());
        prop_oneof![number, text, "null|true|false|0"].prop_recursive(3, 20, 4, |inner| {
            (prop::collection::vec(inner, 0..4), any::<bool>()).prop_map(|(items, is_list)| {
                let fields = items.iter().enumerate().map(|(at, it)| format!("\"k{at}\" : {it}"));
                match is_list {
                    true => format!("[ {}]", items.join(" ,\n")),
                    false => format!("{{{}}}", Vec::from_iter(fields).join(",")),
                }
            })
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]
        #[test]
        fn plain_json_reads_as_serde_json_reads_it(text in any_value()) {
            let expected: Value = serde_json::from_str(&text).unwrap();
            let read = |json: Json| json.whole::<Value>().unwrap();
            prop_assert_eq!(&read(Json(&text)), &expected);
            let elements = Json(&text).elements().map(|all| all.into_iter().map(read).collect());
            prop_assert_eq!(elements.as_ref(), expected.as_array());
            let fields = Json(&text).fields().map(|all| all.into_iter().map(|it| (it.0, read(it.1))).collect());
            prop_assert_eq!(fields.as_ref(), expected.as_object());
            prop_assert_eq!(Json(&format!("{text}\n{text}\n")).values().unwrap().len(), 2);
        }
    }
}
