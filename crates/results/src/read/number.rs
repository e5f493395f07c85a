//! Numbers as scripts and spreadsheets write them: `512.0` for a count, `"0.25"`, or nothing.

use std::fmt;

use serde::Deserializer;
use serde::de::{Error, Unexpected, Visitor};

/// The largest count that every JSON reader holds exactly.
const MAX_COUNT: f64 = (1u64 << 53) as f64;

/// A number, or NaN where the file has none.
pub(crate) fn or_nan<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    optional(input).map(|number| number.unwrap_or(f64::NAN))
}

/// A finite number, if the file has one.
pub(crate) fn optional<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    input.deserialize_any(Number).map(|number| number.filter(|value| value.is_finite()))
}

/// A whole number that is not negative, if the file has one.
pub(crate) fn optional_count<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    match optional(input)? {
        Some(count) if count.fract() != 0.0 || !(0.0..=MAX_COUNT).contains(&count) => Err(
            D::Error::custom(format_args!("expected a whole number from 0 to 2^53, not {count:?}")),
        ),
        count => Ok(count.map(|count| count as u64)),
    }
}

struct Number;

impl Visitor<'_> for Number {
    type Value = Option<f64>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a number")
    }

    fn visit_f64<E>(self, value: f64) -> Result<Self::Value, E> {
        Ok(Some(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Self::Value, E> {
        Ok(Some(value as f64))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Self::Value, E> {
        Ok(Some(value as f64))
    }

    fn visit_i128<E>(self, value: i128) -> Result<Self::Value, E> {
        Ok(Some(value as f64))
    }

    fn visit_u128<E>(self, value: u128) -> Result<Self::Value, E> {
        Ok(Some(value as f64))
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        match text.trim() {
            "" => Ok(None),
            digits => {
                digits.parse().map(Some).map_err(|_| E::invalid_value(Unexpected::Str(text), &self))
            }
        }
    }
}
