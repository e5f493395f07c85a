//! A JSON value of any kind, with integers of any size.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// Reads as [`Value`] does, but an integer beyond 64 bits becomes the nearest float, where `Value`
/// would refuse it. Python writes such integers: `transformers` has 10³⁰ for "no limit".
#[derive(Debug, Default)]
pub struct AnyValue(pub Value);

/// A JSON object whose values are read as [`AnyValue`].
#[derive(Debug)]
pub struct AnyObject(pub Map<String, Value>);

impl<'de> Deserialize<'de> for AnyValue {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(ValueVisitor).map(Self)
    }
}

impl<'de> Deserialize<'de> for AnyObject {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(ObjectVisitor).map(Self)
    }
}

struct ValueVisitor;

macro_rules! visit_scalars {
    ($($method:ident($kind:ty as $stored:ty);)*) => {$(
        fn $method<E>(self, value: $kind) -> Result<Value, E> {
            Ok(Value::from(value as $stored))
        }
    )*};
}

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("any JSON value")
    }

    visit_scalars! {
        visit_bool(bool as bool);
        visit_i64(i64 as i64);
        visit_u64(u64 as u64);
        visit_i128(i128 as f64);
        visit_u128(u128 as f64);
        visit_f64(f64 as f64);
        visit_str(&str as &str);
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Value, A::Error> {
        let items = std::iter::from_fn(|| input.next_element::<AnyValue>().transpose());
        items.map(|item| Ok(item?.0)).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, input: A) -> Result<Value, A::Error> {
        ObjectVisitor.visit_map(input).map(Value::Object)
    }
}

struct ObjectVisitor;

impl<'de> Visitor<'de> for ObjectVisitor {
    type Value = Map<String, Value>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Self::Value, A::Error> {
        let entries = std::iter::from_fn(|| input.next_entry::<String, AnyValue>().transpose());
        entries.map(|entry| entry.map(|(key, value)| (key, value.0))).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Json;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]
        #[test]
        fn numbers_of_any_size_read_as_serde_json_reads_them(
            number in "-?[1-9][0-9]{0,44}(\\.[0-9]{1,20})?(e-?[0-9]{1,2})?",
        ) {
            let text = format!(r#"{{"z": {number}, "a": [null, true, "é\n", {{"b": {number}}}]}}"#);
            let expected: Value = serde_json::from_str(&text).unwrap();
            prop_assert_eq!(&Json(&text).whole::<AnyValue>().unwrap().0, &expected);
            let object = Value::from(Json(&text).whole::<AnyObject>().unwrap().0);
            prop_assert_eq!(object.to_string(), expected.to_string());
        }
    }
}
