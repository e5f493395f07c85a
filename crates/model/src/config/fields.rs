//! Typed access to `config.json` that remembers which fields nobody asked for.

use std::collections::HashSet;

use serde::Deserialize;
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

const CHANGES_ARITHMETIC: &str =
    "changes the arithmetic in a way that is not supported for this architecture";

/// The fields of one JSON object.
#[derive(Clone, Default)]
pub(crate) struct Fields {
    /// Put before field names in messages.
    prefix: String,
    values: Map<String, Value>,
    /// What counts where a field is absent.
    defaults: Map<String, Value>,
    read: HashSet<String>,
}

impl Fields {
    pub(crate) fn new(values: Map<String, Value>) -> Self {
        Self { values, ..Self::default() }
    }

    /// The fields of an object that lies under `name`.
    pub(crate) fn nested(&self, name: &str, values: Map<String, Value>) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..Self::new(values) }
    }

    pub(crate) fn set_defaults(&mut self, defaults: &Map<String, Value>) {
        self.defaults.clone_from(defaults);
    }

    pub(crate) fn set_default(&mut self, name: &str, value: Value) {
        self.defaults.insert(name.into(), value);
    }

    pub(crate) fn has_default(&self, name: &str) -> bool {
        self.defaults.contains_key(name)
    }

    /// Moves a field to its usual name. If that is taken by another value, it stays unread.
    pub(crate) fn rename(&mut self, old: &str, new: &str) {
        if let Some(value) = self.values.get(old).cloned()
            && *self.values.entry(new).or_insert(value.clone()) == value
        {
            self.ignore(&[old]);
        }
    }

    /// The field's value, without marking it as read.
    pub(crate) fn get(&self, name: &str) -> &Value {
        self.values.get(name).or(self.defaults.get(name)).unwrap_or(&Value::Null)
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        !self.get(name).is_null()
    }

    /// The field's value, or `None` if it is null, or absent without a default.
    pub(crate) fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.ignore(&[name]);
        Option::deserialize(self.get(name))
            .map_err(|cause| self.invalid(name, &format!("has an {cause}")))
    }

    pub(crate) fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| self.invalid(name, "is missing"))
    }

    pub(crate) fn optional_for_each_layer<T: DeserializeOwned>(
        &mut self,
        name: &str,
        count: usize,
    ) -> Result<Option<Vec<T>>> {
        self.optional(name)?.map(|list| self.one_for_each_layer(name, list, count)).transpose()
    }

    /// Checks a list's length, and drops the entries of layers that only draft further tokens.
    pub(crate) fn one_for_each_layer<T>(
        &mut self,
        name: &str,
        mut list: Vec<T>,
        count: usize,
    ) -> Result<Vec<T>> {
        let drafting = self.or("num_nextn_predict_layers", 0)?;
        if list.len().checked_sub(count).is_none_or(|extra| extra != 0 && extra != drafting) {
            return Err(
                self.invalid(name, &format!("has {} entries for {count} layers", list.len()))
            );
        }
        list.truncate(count);
        Ok(list)
    }

    pub(crate) fn or<T: DeserializeOwned>(&mut self, name: &str, default: T) -> Result<T> {
        Ok(self.optional(name)?.unwrap_or(default))
    }

    pub(crate) fn optional_size(&mut self, name: &str) -> Result<Option<usize>> {
        // Some tools write 36 as 36.0.
        let whole = self.get(name).as_f64().filter(|it| it.fract() == 0.0 && *it >= 0.0);
        self.ignore(&[name]);
        match whole.map_or_else(|| self.optional(name), |it| Ok(Some(it as usize)))? {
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

    /// Sizes, to be multiplied without overflow.
    pub(crate) fn reals<const N: usize>(&mut self, names: [&str; N]) -> Result<[f64; N]> {
        let mut reals = [0.0; N];
        for (real, name) in reals.iter_mut().zip(names) {
            *real = self.size(name)? as f64;
        }
        Ok(reals)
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
        let values = self.optional::<Map<String, Value>>(name)?.filter(|map| !map.is_empty());
        Ok(values.map(|values| self.nested(name, values)))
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

    /// Marks fields as having no effect.
    pub(crate) fn ignore(&mut self, names: &[&str]) {
        self.read.extend(names.iter().map(|&name| name.to_owned()));
    }

    pub(crate) fn ignore_if(&mut self, names: &[&str], harmless: impl Fn(&Value) -> bool) {
        let names: Vec<_> = names.iter().copied().filter(|name| harmless(self.get(name))).collect();
        self.ignore(&names);
    }

    /// Refuses an unread field that is switched on and whose name speaks of arithmetic.
    pub(crate) fn refuse_unread_arithmetic(&self) -> Result<()> {
        let holds = |name: &str, words: &[&str]| words.iter().any(|word| name.contains(word));
        self.refuse_unread_where(CHANGES_ARITHMETIC, |name, _| {
            holds(name, ARITHMETIC_WORDS) && !holds(name, INERT_WORDS)
        })
    }

    /// Refuses any unread field that is switched on.
    pub(crate) fn refuse_unread(&self) -> Result<()> {
        self.refuse_unread_where(CHANGES_ARITHMETIC, |_, _| true)
    }

    /// The fields that nobody asked for, and that are switched on.
    pub(crate) fn unread(&self) -> impl Iterator<Item = (&String, &Value)> {
        let off = |value: &Value| match value {
            Value::Null | Value::Bool(false) => true,
            Value::Array(items) => items.is_empty(),
            _ => false,
        };
        self.values.iter().filter(move |&(name, value)| {
            !self.read.contains(name) && !off(value) && self.defaults.get(name) != Some(value)
        })
    }

    pub(crate) fn refuse_unread_where(
        &self,
        effect: &str,
        matters: impl Fn(&str, &Value) -> bool,
    ) -> Result<()> {
        match self.unread().find(|(name, value)| matters(name, value)) {
            Some((name, value)) => Err(Error::Unsupported(format!(
                "config.json sets `{}{}` to {:.200}, which {effect}; remove the field if the model \
                 does not use it",
                self.prefix,
                name.escape_debug(),
                value.to_string()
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
