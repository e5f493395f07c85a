//! Jinja as `transformers` sets it up, where MiniJinja would differ.

use std::fmt::Write;

use chrono::{NaiveDate, NaiveTime};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind};
use serde_json::Value;

/// Template instructions allowed: ends a template that loops for ever.
const FUEL: u64 = 50_000_000;
/// The date that Llama 3's templates use when they have no clock.
pub(super) const TODAY: NaiveDate = NaiveDate::from_ymd_opt(2024, 7, 26).expect("it is a date");

pub(super) fn environment<'a>() -> Result<Environment<'a>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(FUEL));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_filter("tojson", to_json);
    jinja.add_test("iterable", |it: &minijinja::Value| !it.is_none() && it.try_iter().is_ok());
    jinja.add_test("sequence", |it: &minijinja::Value| {
        matches!(
            it.kind(),
            ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map
        )
    });
    let failure = |message: String| Error::new(ErrorKind::InvalidOperation, message);
    jinja
        .add_function("raise_exception", move |message: String| Err::<String, _>(failure(message)));
    jinja.add_function("strftime_now", move |format: String| {
        let mut text = String::new();
        let written = write!(text, "{}", TODAY.and_time(NaiveTime::MIN).format(&format));
        written.map(|()| text).map_err(|_| failure(format!("{format:?} is no format of a date")))
    });
    Ok(jinja)
}

/// Python's `json.dumps`.
fn to_json(value: Serde<Value>, options: Kwargs) -> Result<String, Error> {
    let mut value = value.0;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let indent = options.get::<Option<u8>>("indent")?.map(usize::from);
    let given = options.get::<Option<Vec<String>>>("separators")?;
    let separators = match given.as_deref() {
        Some([item, key]) => [item.as_str(), key],
        _ => [if indent.is_some() { "," } else { ", " }, ": "],
    };
    let text = dump(&value, separators, indent, 0);
    if options.get::<Option<bool>>("ensure_ascii")? != Some(true) {
        return Ok(text);
    }
    let escaped = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(text.encode_utf16().map(escaped).collect())
}

fn dump(value: &Value, separators: [&str; 2], indent: Option<usize>, depth: usize) -> String {
    let inner = |value| dump(value, separators, indent, depth + 1);
    let entry = |(key, value): (&String, _)| {
        format!("{}{}{}", Value::from(&**key), separators[1], inner(value))
    };
    let (open, items, close): (_, Vec<_>, _) = match value {
        Value::Array(items) if !items.is_empty() => ('[', items.iter().map(inner).collect(), ']'),
        Value::Object(entries) if !entries.is_empty() => {
            ('{', entries.iter().map(entry).collect(), '}')
        }
        plain => return plain.to_string(),
    };
    let line =
        |depth| indent.map_or(String::new(), |width| format!("\n{}", " ".repeat(width * depth)));
    let between = format!("{}{}", separators[0], line(depth + 1));
    format!("{open}{}{}{}{close}", line(depth + 1), items.join(&between), line(depth))
}

/// `{% generation %}` only marks the assistant's text for training, so it becomes a plain block.
pub(super) fn without_generation_blocks(source: &str) -> String {
    let rewritten = |tag: &str| {
        let inside = tag.split_once("%}").map_or("", |it| it.0);
        match inside.trim_matches(|c: char| c.is_whitespace() || "+-".contains(c)) {
            "generation" => tag.replacen("generation", "if true", 1),
            "endgeneration" => tag.replacen("endgeneration", "endif", 1),
            _ => tag.into(),
        }
    };
    source.split("{%").map(rewritten).collect::<Vec<_>>().join("{%")
}
