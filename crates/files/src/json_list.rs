//! The records of a large JSON list, still as text. A tree of all would take ten times the memory.

use indexmap::IndexMap;
use serde_json::value::RawValue;

/// A record's fields, in their order.
pub type Fields<'a> = IndexMap<String, &'a RawValue>;

/// The elements of `value` if it is a list, or of its first list whose key `is_wanted`. Otherwise
/// `value` is the only record.
pub fn elements(value: &RawValue, is_wanted: impl Fn(&Fields, &str) -> bool) -> Vec<&RawValue> {
    let fields: Fields = serde_json::from_str(value.get()).unwrap_or_default();
    let mut lists = fields.iter().filter(|(_, field)| field.get().starts_with('['));
    let list = lists.find(|(key, _)| is_wanted(&fields, key)).map_or(value, |(_, list)| list);
    serde_json::from_str(list.get()).unwrap_or_else(|_| vec![value])
}
