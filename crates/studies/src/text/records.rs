//! Data sets: JSON records, one to a line, spread over lines or in an array; or rows of CSV.

use kvferry_files::{Json, JsonError, csv_rows};
use kvferry_model::Conversation;
use serde_json::{Map, Value};

use super::error::Problem;

/// Where a record's text may be, in order of preference. `context` is LongBench's.
const TEXT_FIELDS: [&str; 7] =
    ["messages", "text", "prompt", "content", "conversations", "conversation", "context"];

/// `None` if the text does not start with an object.
fn first_record(text: &str) -> Option<Result<Value, JsonError>> {
    let text = text.trim_start();
    let text = text.strip_prefix('[').unwrap_or(text);
    text.trim_start().starts_with('{').then(|| Json(text).first())
}

/// Whether `text` begins with a record that [`records`] would take, or, unless it is `whole`, with
/// an object that goes on past its end.
pub(super) fn starts_with_record(text: &str, whole: bool) -> bool {
    first_record(text).is_some_and(|first| match first {
        Ok(record) => body(&record, None).is_ok(),
        Err(cause) => cause.is_truncated && !whole,
    })
}

/// The first record's fields, if the text starts with one.
pub(super) fn field_names(text: &str) -> Option<Vec<String>> {
    Some(first_record(text)?.ok()?.as_object()?.keys().cloned().collect())
}

pub(super) fn records(text: &str, name: Option<&str>) -> Result<Vec<Body>, Problem> {
    let mut bodies = Vec::new();
    for value in Json(text).values()? {
        let list = name.and_then(|name| wrapped(value, name)).unwrap_or(value);
        for record in list.elements().unwrap_or(vec![value]) {
            let record: Value = record.whole()?;
            bodies.push(body(&record, name).map_err(|fault| {
                let fields = record.as_object().into_iter().flat_map(Map::keys).cloned().collect();
                Problem::Record { record: bodies.len() + 1, fault, fields }
            })?);
        }
    }
    Ok(bodies)
}

/// Some data sets wrap their records, as in `{"data": [...]}`. One that has the field `name` is a
/// record itself.
fn wrapped<'a>(value: Json<'a>, name: &str) -> Option<Json<'a>> {
    let (fields, own) = (value.fields()?, [name, name.split('.').next().unwrap_or(name)]);
    if fields.iter().any(|(key, _)| own.iter().any(|it| key.trim().eq_ignore_ascii_case(it))) {
        return None;
    }
    let holds_records =
        |list: &Json| list.0.strip_prefix('[').is_some_and(|it| it.trim_start().starts_with('{'));
    fields.into_iter().map(|(_, list)| list).find(holds_records)
}

pub(super) fn column_names(text: &str) -> Vec<String> {
    csv_rows(text).next().iter().flatten().map(String::from).collect()
}

pub(super) fn column(text: &str, name: &str) -> Result<Vec<Body>, Problem> {
    let fields = column_names(text);
    let (width, at) =
        (fields.len(), fields.iter().position(|it| it.trim().eq_ignore_ascii_case(name)));
    let at = at.ok_or(Problem::Record { record: 1, fault: "has no text", fields })?;
    let cell = |(number, row): (usize, csv::StringRecord)| match row.len() == width {
        true => Ok(Body::Plain(row[at].into())),
        false => Err(Problem::RaggedRow(number)),
    };
    csv_rows(text).enumerate().skip(1).map(cell).collect()
}

fn body(record: &Value, name: Option<&str>) -> Result<Body, &'static str> {
    let usual = || TEXT_FIELDS.iter().filter_map(|name| field(record, name));
    let found = match name {
        Some(name) => path(record, name),
        None => usual().chain([record]).find(|it| {
            it.is_string() || it[0].is_object() || it.as_array().is_some_and(Vec::is_empty)
        }),
    };
    let turns = match found.ok_or("has no text")? {
        Value::String(text) => return Ok(Body::Plain(text.clone())),
        Value::Array(turns) => turns,
        _ => return Err("has no text"),
    };
    if let Some(paragraphs) = turns.iter().map(Value::as_str).collect::<Option<Vec<_>>>() {
        return Ok(Body::Plain(paragraphs.join("\n\n")));
    }
    let messages =
        turns.iter().map(message).collect::<Option<_>>().ok_or("has a malformed message")?;
    let mut variables = record["chat_template_kwargs"].as_object().cloned().unwrap_or_default();
    for name in ["tools", "documents"] {
        // Tables keep such lists as JSON in a string.
        let parsed = |it: &Value| it.as_str().map_or(Some(it.clone()), |it| Json(it).whole().ok());
        variables.extend(field(record, name).and_then(parsed).map(|it| (name.into(), it)));
    }
    let is_share_gpt = field(&turns[0], "from").is_some();
    Ok(Body::Conversation { conversation: Conversation { messages, variables }, is_share_gpt })
}

/// Keeps every field. ShareGPT's `from` and `value` become a `role` and a `content`.
fn message(turn: &Value) -> Option<Map<String, Value>> {
    let role = match field(turn, "role") {
        Some(role) => role.as_str()?,
        None => match field(turn, "from")?.as_str()? {
            "human" => "user",
            "gpt" | "chatgpt" | "bard" | "bing" => "assistant",
            "observation" => "tool",
            other => other,
        },
    };
    let content = field(turn, "content").or(field(turn, "value"));
    let mut message = turn.as_object()?.clone();
    message.insert("role".into(), role.into());
    message.extend(content.map(|it| ("content".into(), it.clone())));
    // A message that calls a tool or only reasons may have no content.
    message.values().filter(|it| !it.is_null()).nth(1).is_some().then_some(message)
}

/// A field, or one within others, as in `meta.body`.
fn path<'a>(record: &'a Value, name: &str) -> Option<&'a Value> {
    field(record, name).or_else(|| name.split('.').try_fold(record, field))
}

fn field<'a>(record: &'a Value, name: &str) -> Option<&'a Value> {
    let loosely =
        |(key, value): (&String, _)| key.trim().eq_ignore_ascii_case(name).then_some(value);
    let found = record.get(name).or_else(|| record.as_object()?.iter().find_map(loosely));
    found.filter(|value| !value.is_null())
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Body {
    Plain(String),
    Tokens(Vec<u32>),
    Conversation { conversation: Conversation, is_share_gpt: bool },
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
            "{\"text\":\"a\",\"score\":NaN}\n{\"text\":\"b\"}",
            "[{\"text\":\"a\"},\n{\"content\":\"b\",\"messages\":null}]",
        ] {
            assert!(starts_with_record(text, true), "{text}");
            assert_eq!(records(text, None).unwrap(), expected);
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
        let refusal = |text| records(text, None).unwrap_err().to_string();
        assert!(refusal("{\"text\":\"a\"}\n{\"text\":a}").contains("line 2"));
        assert!(refusal("{\"text\":\"a\"}\n{\"body\":\"b\"}").starts_with("record 2 has no text"));
        assert!(refusal("{\"messages\":[{\"role\":\"user\"}]}").contains("malformed message"));
    }
}
