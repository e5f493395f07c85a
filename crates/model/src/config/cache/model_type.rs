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

/// What the name of an unknown field says about it.
#[derive(Deserialize)]
struct Words {
    /// It starts so if it belongs to another part than the text model.
    elsewhere: Vec<String>,
    /// Otherwise one of these names a way to change the cache.
    always: Vec<String>,
    /// So does one of these, unless the name also holds one of `inert`.
    cache: Vec<String>,
    /// Likewise, but these are in many names that do not.
    doubtful: Vec<String>,
    inert: Vec<String>,
    /// The types whose feed-forward blocks have two matrices.
    ungated: Vec<String>,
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
        text.set_default("model_type", name.into());
    }
    Ok((text, outer))
}

pub(super) fn is_ungated(model_type: &str) -> bool {
    WORDS.ungated.iter().any(|it| it == model_type)
}

#[derive(PartialEq)]
enum Bearing {
    None,
    Doubtful,
    Likely,
}

/// How a field that nothing has read may bear on the cache.
fn bearing(fields: &Fields, name: &str, value: &Value) -> Bearing {
    let name = name.to_lowercase();
    let holds = |words: &[String]| words.iter().any(|word| name.contains(word));
    // `use_cla: false` turns `cla_share_factor` off.
    let is_off = name.match_indices('_').any(|(at, _)| {
        ["use", "enable"]
            .iter()
            .any(|verb| *fields.get(&format!("{verb}_{}", &name[..at])) == false)
    });
    let is_neutral =
        *value == 0 || *value == 1 && (name.ends_with("factor") || name.ends_with("ratio"));
    let is_elsewhere = WORDS.elsewhere.iter().any(|start| name.starts_with(start));
    if is_off || is_neutral || is_elsewhere || (holds(&WORDS.inert) && !holds(&WORDS.always)) {
        Bearing::None
    } else if holds(&WORDS.always) || holds(&WORDS.cache) {
        Bearing::Likely
    } else if !holds(&WORDS.doubtful) {
        Bearing::None
    } else if value.is_array() || !fields.contains("model_type") {
        // A list may set layers apart. Without a type, nothing says which fields the model reads.
        Bearing::Likely
    } else {
        Bearing::Doubtful
    }
}

/// Refuses a field that nothing has read, if it is switched on and its name speaks of the cache.
pub(super) fn refuse_unknown_fields(fields: &Fields) -> Result<()> {
    fields.refuse_unread_where("may change the cache in a way that is not known", |name, value| {
        bearing(fields, name, value) == Bearing::Likely
    })
}

/// Names the fields that were passed over although they speak of attention.
pub(super) fn doubts(fields: &Fields) -> Option<String> {
    let doubtful =
        fields.unread().filter(|(name, value)| bearing(fields, name, value) == Bearing::Doubtful);
    let names = Vec::from_iter(doubtful.take(8).map(|(name, _)| format!("`{name:.60}`")));
    (!names.is_empty()).then(|| {
        format!("These fields of config.json are not known, and are taken to leave the cache as it is: {}.", names.join(", "))
    })
}
