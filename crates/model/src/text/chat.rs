use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};

use crate::{Error, Result};

/// Template instructions allowed: ends a template that loops for ever.
const FUEL: u64 = 50_000_000;

/// The Jinja template that turns a conversation into the text that a model was tuned on.
#[derive(Debug)]
pub struct ChatTemplate {
    source: String,
    /// `bos_token` and its like.
    special_tokens: Map<String, Value>,
}

impl ChatTemplate {
    /// From `chat_template.jinja` if there is one, else from the tokenizer's `settings`.
    pub(crate) fn new(own_file: Option<String>, settings: &Map<String, Value>) -> Option<Self> {
        let source = own_file.or_else(|| {
            let template = match settings.get("chat_template")? {
                Value::Array(all) => &all.iter().find(|one| one["name"] == "default")?["template"],
                only => only,
            };
            template.as_str().map(str::to_owned)
        })?;
        let special_tokens = settings
            .iter()
            .filter(|(name, _)| name.ends_with("_token"))
            .map(|(name, token)| (name.clone(), token.get("content").unwrap_or(token).clone()))
            .filter(|(_, token)| token.is_string())
            .collect();
        Some(Self { source: without_generation_blocks(&source), special_tokens })
    }

    /// Renders `messages`, each an object with at least a `role` and a `content`. With
    /// `add_generation_prompt` the text ends where the assistant's answer would start.
    pub fn render(&self, messages: &[Value], add_generation_prompt: bool) -> Result<String> {
        let mut context = self.special_tokens.clone();
        context.insert("messages".to_owned(), json!(messages));
        context.insert("add_generation_prompt".to_owned(), json!(add_generation_prompt));
        context.insert("tools".to_owned(), Value::Null);
        context.insert("documents".to_owned(), Value::Null);
        environment()
            .and_then(|jinja| {
                jinja.render_named_str("chat template", &self.source, Serde(&context))
            })
            .map_err(|cause| Error::Input(format!("the model's chat template failed: {cause}")))
    }
}

/// Jinja as `transformers` sets it up.
fn environment<'a>() -> Result<Environment<'a>, minijinja::Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(FUEL));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_filter("tojson", to_json);
    jinja.add_function("raise_exception", |message: String| {
        Err::<String, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    Ok(jinja)
}

/// Python's `json.dumps` on one line: a space after each separator, and no HTML escapes.
fn to_json(value: Serde<Value>) -> String {
    format!("{:#}", value.0)
        .lines()
        .map(|line| line.trim_start().to_owned() + if line.ends_with(',') { " " } else { "" })
        .collect()
}

/// `{% generation %}` only marks the assistant's text for training, so it becomes a plain block.
fn without_generation_blocks(source: &str) -> String {
    let mut source = source.to_owned();
    for end in [" %}", " -%}"] {
        source = source
            .replace(&format!(" generation{end}"), &format!(" if true{end}"))
            .replace(&format!(" endgeneration{end}"), &format!(" endif{end}"));
    }
    source
}
