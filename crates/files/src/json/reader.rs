//! Serde over `jiter`'s parser. `jiter`'s own bridge, like `serde_json`, takes a number only in the
//! spelling of its type, which would leave each field of each format to be lenient by itself.

use std::fmt::Display;

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};
use serde::de::{
    self, DeserializeSeed, Deserializer, Error, IntoDeserializer, Unexpected, Visitor,
};
use serde::forward_to_deserialize_any;

const MAX_DEPTH: u8 = 128;
/// The largest count that a float holds exactly.
const MAX_COUNT: f64 = (1u64 << 53) as f64;

#[derive(Debug, Default, thiserror::Error)]
#[error("{cause}")]
pub(super) struct Fault {
    pub cause: String,
    pub syntax: Option<JsonErrorType>,
    /// Where in the text, and under which keys. Both are filled in on the way out.
    pub index: Option<usize>,
    pub path: String,
}

type Result<T> = std::result::Result<T, Fault>;

impl Error for Fault {
    fn custom<T: Display>(cause: T) -> Self {
        Self { cause: cause.to_string(), ..Self::default() }
    }
}

impl From<JiterError> for Fault {
    fn from(JiterError { error_type, index }: JiterError) -> Self {
        let cause = format!("this is not valid JSON: {error_type}");
        let syntax =
            if let JiterErrorType::JsonError(kind) = error_type { Some(kind) } else { None };
        Self { cause, syntax, index: Some(index), path: String::new() }
    }
}

pub(super) struct Reader<'a> {
    json: Jiter<'a>,
    depth: u8,
}

impl<'a> Reader<'a> {
    pub(super) fn new(json: Jiter<'a>) -> Self {
        Self { json, depth: 0 }
    }

    pub(super) fn value<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value> {
        self.json.peek()?;
        let start = self.json.current_index();
        seed.deserialize(self)
            .map_err(|fault| Fault { index: fault.index.or(Some(start)), ..fault })
    }

    pub(super) fn finish(&mut self) -> Result<()> {
        Ok(self.json.finish()?)
    }

    /// The text of a number, in quotes or not. That of `null` is empty.
    fn digits(&mut self) -> Result<&str> {
        let found = match self.json.peek()? {
            Peek::String => return Ok(self.json.known_str()?.trim()),
            Peek::Null => return Ok(self.json.known_null().map(|()| "")?),
            Peek::Array => "list",
            Peek::Object => "map",
            Peek::True | Peek::False => "boolean",
            first => {
                return str::from_utf8(self.json.known_number_bytes(first)?).map_err(Fault::custom);
            }
        };
        Err(Fault::invalid_type(Unexpected::Other(found), &"a number"))
    }

    fn whole_number<V: Visitor<'a>>(&mut self, visitor: V) -> Result<V::Value> {
        let digits = self.digits()?;
        if let Ok(count) = digits.parse() {
            return visitor.visit_u64(count);
        }
        match float(digits)? {
            count if count.fract() == 0.0 && count.abs() <= MAX_COUNT => {
                visitor.visit_i64(count as i64)
            }
            _ => Err(Fault::custom(format_args!("expected a whole number, not {digits:.40?}"))),
        }
    }

    fn nested<T>(&mut self, visit: impl FnOnce(&mut Items<'_, 'a>) -> Result<T>) -> Result<T> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Fault::custom("it is nested too deeply"));
        }
        let mut items = Items { reader: self, count: 0, key: String::new(), has_ended: false };
        let value = visit(&mut items)?;
        // A list of fixed length is not read to its end.
        if !items.has_ended && self.json.array_step()?.is_some() {
            return Err(Fault::custom("the list has too many elements"));
        }
        self.depth -= 1;
        Ok(value)
    }
}

/// NaN unless it is finite.
fn float(digits: &str) -> Result<f64> {
    match digits.parse::<f64>() {
        Ok(number) if number.is_finite() => Ok(number),
        Err(_) if !digits.is_empty() => {
            Err(Fault::invalid_value(Unexpected::Str(digits), &"a number"))
        }
        _ => Ok(f64::NAN),
    }
}

macro_rules! read_alike {
    ($($method:ident)* => |$this:ident, $visitor:ident| $body:expr) => {$(
        fn $method<V: Visitor<'a>>(self, $visitor: V) -> Result<V::Value> {
            let $this = self;
            $body
        }
    )*};
}

impl<'a> Deserializer<'a> for &mut Reader<'a> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        match self.json.peek()? {
            Peek::Null => self.json.known_null().map(|()| visitor.visit_unit())?,
            first @ (Peek::True | Peek::False) => visitor.visit_bool(self.json.known_bool(first)?),
            Peek::String => visitor.visit_str(self.json.known_str()?),
            Peek::Array => self.nested(|items| visitor.visit_seq(items)),
            Peek::Object => self.nested(|items| visitor.visit_map(items)),
            _ => match self.digits()? {
                digits if let Ok(count) = digits.parse() => visitor.visit_u64(count),
                digits if let Ok(integer) = digits.parse() => visitor.visit_i64(integer),
                digits if let Ok(number @ f64::MIN..=f64::MAX) = digits.parse() => {
                    visitor.visit_f64(number)
                }
                word => visitor.visit_str(word),
            },
        }
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        let mut ahead = Reader::new(self.json.clone());
        let is_missing = match self.json.peek()? {
            Peek::Array | Peek::Object | Peek::True | Peek::False => false,
            first if first.into_inner().is_ascii_digit() => false,
            _ => {
                let word = ahead.digits()?.trim_start_matches('-');
                ["", "nan", "inf", "infinity"].iter().any(|it| it.eq_ignore_ascii_case(word))
            }
        };
        if is_missing {
            self.json = ahead.json;
            return visitor.visit_none();
        }
        visitor.visit_some(self)
    }

    read_alike! {
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_i32 deserialize_i64
        => |this, visitor| this.whole_number(visitor)
    }

    read_alike! {
        deserialize_f32 deserialize_f64 => |this, visitor| visitor.visit_f64(float(this.digits()?)?)
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.json.next_skip().map(|()| visitor.visit_unit())?
    }

    fn deserialize_enum<V: Visitor<'a>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value> {
        visitor.visit_enum(<String as de::Deserialize>::deserialize(self)?.into_deserializer())
    }

    forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 char str string bytes byte_buf unit unit_struct newtype_struct seq tuple
        tuple_struct map struct identifier
    }
}

/// The elements of a list, or the fields of an object.
struct Items<'r, 'a> {
    reader: &'r mut Reader<'a>,
    count: usize,
    key: String,
    has_ended: bool,
}

impl<'a> de::SeqAccess<'a> for Items<'_, 'a> {
    type Error = Fault;

    fn next_element_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let (json, at) = (&mut self.reader.json, self.count);
        self.has_ended = self.has_ended
            || if at == 0 { json.known_array() } else { json.array_step() }?.is_none();
        self.count += 1;
        let value = (!self.has_ended).then(|| self.reader.value(seed)).transpose();
        value.map_err(|fault| Fault { path: format!("[{at}]{}", fault.path), ..fault })
    }
}

impl<'a> de::MapAccess<'a> for Items<'_, 'a> {
    type Error = Fault;

    fn next_key_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let json = &mut self.reader.json;
        let key = if self.count == 0 { json.known_object() } else { json.next_key() }?;
        (self.count, self.has_ended) = (self.count + 1, key.is_none());
        key.unwrap_or_default().clone_into(&mut self.key);
        key.map(|key| seed.deserialize(Key(key))).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value> {
        let value = self.reader.value(seed);
        value.map_err(|fault| Fault { path: format!(".{}{}", self.key, fault.path), ..fault })
    }
}

/// A key, which may stand for a count or for a variant.
struct Key<'k>(&'k str);

impl<'a> Deserializer<'a> for Key<'_> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_str(self.0)
    }

    read_alike! {
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 => |this, visitor| match this.0.parse() {
            Ok(count) => visitor.visit_u64(count),
            Err(_) => visitor.visit_str(this.0),
        }
    }

    fn deserialize_enum<V: Visitor<'a>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value> {
        visitor.visit_enum(self.0.into_deserializer())
    }

    forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 i32 i64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}
