//! JSON records: one to a line, spread over lines, or in an array.

use serde_json::{Deserializer, Value};

use super::{Body, Problem, Turn};

/// Where a record's text may be, in order of preference.
const TEXT_FIELDS: [&str; 3] = ["text", "prompt", "content"];

pub(super) const EXPECTED: &str = "a record needs a \"text\", \"prompt\" or \"content\" string, or \
    \"messages\" that each have a \"role\" and a \"content\" string";

/// Whether `text` begins with a record that [`records`] would take, or, unless it is `whole`, with
/// an object that goes on past its end.
pub(super) fn starts_with_record(text: &str, whole: bool) -> bool {
    let text = text.trim_start();
    let text = text.strip_prefix('[').unwrap_or(text);
    let first = || Deserializer::from_str(text).into_iter::<Value>().next();
    text.trim_start().starts_with('{')
        && first().is_some_and(|first| match first {
            Ok(record) => body(&record).is_ok(),
            Err(cause) => cause.is_eof() && !whole,
        })
}

pub(super) fn records(text: &str) -> Result<Vec<Body>, Problem> {
    let mut bodies = Vec::new();
    for value in Deserializer::from_str(text).into_iter::<Value>() {
        let value = value?;
        for record in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice) {
            let number = bodies.len() + 1;
            bodies.push(body(record).map_err(|fault| Problem::Record { record: number, fault })?);
        }
    }
    Ok(bodies)
}

fn body(record: &Value) -> Result<Body, &'static str> {
    if let Some(messages) = field(record, "messages").and_then(Value::as_array) {
        let turns: Option<_> = messages.iter().map(turn).collect();
        return turns.map(Body::Conversation).ok_or("has a malformed message");
    }
    let text = TEXT_FIELDS.iter().find_map(|name| field(record, name)?.as_str());
    text.or(record.as_str()).map(|text| Body::Plain(text.into())).ok_or("has no text")
}

fn turn(message: &Value) -> Option<Turn> {
    let string = |name| field(message, name)?.as_str().map(String::from);
    Some(Turn { role: string("role")?, content: string("content")? })
}

fn field<'a>(record: &'a Value, name: &str) -> Option<&'a Value> {
    let loosely =
        |(key, value): (&String, _)| key.trim().eq_ignore_ascii_case(name).then_some(value);
    let found = record.get(name).or_else(|| record.as_object()?.iter().find_map(loosely));
    found.filter(|value| !value.is_null())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_arrays_blank_rows_and_letter_case_read_alike() {
        let expected = [Body::Plain("a".into()), Body::Plain("b".into())];
        for text in [
            "{\"text\":\"a\"}\n{\"prompt\":\"b\",\"id\":2}\n",
            "\n{\"Text\":\"a\"}\n\n \n{\n \"TEXT\": \"b\"\n}",
            "[{\"text\":\"a\"},\n{\"content\":\"b\",\"messages\":null}]",
        ] {
            assert!(starts_with_record(text, true), "{text}");
            assert_eq!(records(text).unwrap(), expected);
        }
    }

    #[test]
    fn prose_and_other_json_are_not_taken_for_records() {
        for text in ["\"Hello,\" she said.", "[1] A reference", "{\"name\": \"a config\"}", ""] {
            assert!(!starts_with_record(text, true), "{text}");
        }
    }

    #[test]
    fn a_fault_names_its_place() {
        let refusal = |text| records(text).unwrap_err().to_string();
        assert!(refusal("{\"text\":\"a\"}\n{\"text\":a}").contains("line 2"));
        assert!(refusal("{\"text\":\"a\"}\n{\"body\":\"b\"}").starts_with("record 2 has no text"));
        assert!(refusal("{\"messages\":[{\"role\":\"user\"}]}").contains("malformed message"));
    }
}
