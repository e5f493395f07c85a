//! Typed access to `config.json` that remembers which fields nobody asked for.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// No model has a dimension this large, and below it products of two cannot overflow.
const LARGEST_SIZE: usize = 1 << 24;

/// A field that no architecture read is taken to change the arithmetic if its name holds one of
/// these. Refusing every unknown field would refuse the notes that fine-tuning tools leave behind.
const ARITHMETIC_WORDS: &[&str] = &[
    "activation",
    "alibi",
    "attention",
    "attn",
    "bias",
    "causal",
    "clip",
    "compression",
    "expert",
    "gate",
    "_head",
    "head_",
    "_kv",
    "kv_",
    "layer",
    "logit",
    "mlp",
    "moe",
    "multiplier",
    "norm",
    "position_embedding",
    "qk",
    "quant",
    "residual",
    "rope",
    "rotary",
    "scal",
    "softcap",
    "window",
];

/// Fields with such a word that only matter to training, generation or the choice of kernel.
const INERT_WORDS: &[&str] = &[
    "dropout",
    "drop_rate",
    "implementation",
    "flash",
    "output_attentions",
    "output_router",
    "loss",
    "mtp_",
    "to_keep",
];

/// The fields of one JSON object. Reading a field removes it.
pub(crate) struct Fields {
    /// Put before field names in messages.
    prefix: String,
    unread: Map<String, Value>,
}

impl Fields {
    pub(crate) fn new(unread: Map<String, Value>) -> Self {
        Self { prefix: String::new(), unread }
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.unread.contains_key(name)
    }

    /// The field's value, or `None` if it is absent or null.
    pub(crate) fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.unread.remove(name).unwrap_or(Value::Null);
        serde_json::from_value(value)
            .map_err(|cause| self.invalid(name, &format!("has an {cause}")))
    }

    pub(crate) fn or<T: DeserializeOwned>(&mut self, name: &str, default: T) -> Result<T> {
        Ok(self.optional(name)?.unwrap_or(default))
    }

    pub(crate) fn optional_size(&mut self, name: &str) -> Result<Option<usize>> {
        match self.optional(name)? {
            Some(size) if !(1..=LARGEST_SIZE).contains(&size) => {
                Err(self.invalid(name, &format!("is {size}, outside 1 to {LARGEST_SIZE}")))
            }
            size => Ok(size),
        }
    }

    pub(crate) fn size(&mut self, name: &str) -> Result<usize> {
        self.optional_size(name)?.ok_or_else(|| self.invalid(name, "is missing"))
    }

    pub(crate) fn size_or(&mut self, name: &str, default: usize) -> Result<usize> {
        Ok(self.optional_size(name)?.unwrap_or(default))
    }

    /// A size for which null means "none" and absence means `default`.
    pub(crate) fn nullable_size(&mut self, name: &str, default: usize) -> Result<Option<usize>> {
        if self.contains(name) { self.optional_size(name) } else { Ok(Some(default)) }
    }

    pub(crate) fn optional_positive(&mut self, name: &str) -> Result<Option<f64>> {
        match self.optional::<f64>(name)? {
            Some(number) if number <= 0.0 => Err(self.invalid(name, "must be above 0")),
            number => Ok(number),
        }
    }

    pub(crate) fn positive(&mut self, name: &str) -> Result<f64> {
        self.optional_positive(name)?.ok_or_else(|| self.invalid(name, "is missing"))
    }

    /// The nested object, unless it is absent, null or empty.
    pub(crate) fn object(&mut self, name: &str) -> Result<Option<Self>> {
        let unread = self.optional::<Map<String, Value>>(name)?.filter(|map| !map.is_empty());
        Ok(unread.map(|unread| Self { prefix: format!("{}{name}.", self.prefix), unread }))
    }

    /// Refuses the field unless it is absent or has one of the `supported` values.
    pub(crate) fn only(&mut self, name: &str, supported: &[Value]) -> Result<()> {
        let same = |a: &Value, b: &Value| a == b || (a.is_number() && a.as_f64() == b.as_f64());
        match self.optional::<Value>(name)? {
            Some(value) if !supported.iter().any(|known| same(known, &value)) => {
                let supported: Vec<_> = supported.iter().map(Value::to_string).collect();
                Err(self.unsupported(name, &value, &supported.join(", ")))
            }
            _ => Ok(()),
        }
    }

    /// Marks fields as having no effect on a text-only forward pass.
    pub(crate) fn ignore(&mut self, names: &[&str]) {
        self.unread.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Refuses an unread field that is switched on and whose name speaks of arithmetic.
    pub(crate) fn refuse_unread_arithmetic(&self) -> Result<()> {
        let holds = |name: &str, words: &[&str]| words.iter().any(|word| name.contains(word));
        self.refuse_unread_where(|name| holds(name, ARITHMETIC_WORDS) && !holds(name, INERT_WORDS))
    }

    /// Refuses any unread field that is switched on.
    pub(crate) fn refuse_unread(&self) -> Result<()> {
        self.refuse_unread_where(|_| true)
    }

    fn refuse_unread_where(&self, matters: impl Fn(&str) -> bool) -> Result<()> {
        let off = |value: &Value| match value {
            Value::Null | Value::Bool(false) => true,
            Value::Array(items) => items.is_empty(),
            _ => false,
        };
        match self.unread.iter().find(|(name, value)| matters(name) && !off(value)) {
            Some((name, value)) => Err(Error::Unsupported(format!(
                "config.json sets `{}{}` to {value}, which changes the arithmetic in a way that \
                 is not supported for this architecture; remove the field if the model does not \
                 use it",
                self.prefix,
                name.escape_debug()
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn invalid(&self, name: &str, problem: &str) -> Error {
        Error::Malformed(format!("config.json: `{}{name}` {problem}", self.prefix))
    }

    pub(crate) fn unsupported(&self, name: &str, value: &Value, supported: &str) -> Error {
        Error::Unsupported(format!(
            "config.json sets `{}{name}` to {value}, which is not supported (supported: \
             {supported})",
            self.prefix
        ))
    }
}
