//! What is known of each `model_type`: its defaults, and which fields may bear on its cache.
//!
//! `tests/reference/model_types.py` writes `model_types.json` from `transformers`. The types that
//! bring their own code are in `remote_types.json`, which also overrides single defaults. A field
//! `_full_every` says which layers are full if `layer_types` is absent; 0 means that it is needed.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::config::Fields;
use crate::{Error, Result};

static DEFAULTS: LazyLock<HashMap<String, Map<String, Value>>> = LazyLock::new(|| {
    let mut types = HashMap::<_, Map<_, _>>::new();
    for table in [include_str!("model_types.json"), include_str!("remote_types.json")] {
        let table: HashMap<String, Map<_, _>> = serde_json::from_str(table).expect("it is tested");
        table.into_iter().for_each(|(name, fields)| types.entry(name).or_default().extend(fields));
    }
    types
});

/// A field may bear on the cache if its name holds one of `always`, or one of `cache` and none of
/// `inert`.
#[derive(Deserialize)]
struct Words {
    always: Vec<String>,
    cache: Vec<String>,
    inert: Vec<String>,
    /// Older spellings of fields.
    aliases: HashMap<String, String>,
}

static WORDS: LazyLock<Words> =
    LazyLock::new(|| serde_json::from_str(include_str!("words.json")).expect("it is tested"));

/// The text model's fields with its type's defaults, and those around them if it is nested.
pub(crate) fn text_model(mut outer: Fields) -> Result<(Fields, Option<Fields>)> {
    outer.only("is_encoder_decoder", &[json!(false)])?;
    let outer_type = outer.optional::<String>("model_type")?;
    let mut thinker = outer.object("thinker_config")?;
    let around = thinker.as_mut().unwrap_or(&mut outer);
    let nested = ["text_config", "llm_config", "language_config"]
        .into_iter()
        .find_map(|name| around.object(name).transpose());
    let (mut text, outer) = match nested.transpose()? {
        Some(text) => (text, Some(outer)),
        None => (outer, None),
    };
    WORDS.aliases.iter().for_each(|(old, new)| text.rename(old, new));
    // Without a type, a config is taken at its word.
    if let Some(name) = text.optional("model_type")?.or(outer_type) {
        let defaults = DEFAULTS.get(&name).or(DEFAULTS.get(&format!("{name}_text")));
        text.set_defaults(defaults.ok_or_else(|| {
            Error::Unsupported(format!(
                "the `model_type` {name:?} in config.json is not known, and nor is the cache that \
                 it keeps; if the config's fields describe that cache in full, give a copy of it \
                 without `model_type`"
            ))
        })?);
    }
    Ok((text, outer))
}

/// Refuses a field that nothing has read, if it is switched on and its name speaks of the cache.
pub(super) fn refuse_unknown_fields(fields: &Fields) -> Result<()> {
    fields.refuse_unread_where("may change the cache in a way that is not known", |name, value| {
        let name = name.to_lowercase();
        let holds = |words: &[String]| words.iter().any(|word| name.contains(word));
        *value != 0 && (holds(&WORDS.always) || (holds(&WORDS.cache) && !holds(&WORDS.inert)))
    })
}
