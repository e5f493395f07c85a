//! A model's chat template, and the conversations that it takes.

use minijinja::value::Serde;
use serde_json::{Map, Value, json};

use super::jinja;
use crate::{Error, Result};

/// What logs call a message's reasoning, in order of preference.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// The Jinja template that turns a conversation into the text that a model was tuned on.
#[derive(Debug)]
pub struct ChatTemplate {
    source: String,
    /// Some models have a second one for conversations with tools.
    with_tools: Option<String>,
    /// `bos_token` and its like.
    special_tokens: Map<String, Value>,
}

/// What a template renders.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conversation {
    /// Each has a `role`, and whatever else was logged.
    pub messages: Vec<Map<String, Value>>,
    /// `tools`, `documents` and the template's own switches.
    pub variables: Map<String, Value>,
}

impl ChatTemplate {
    /// From the files of the default and of the tools' template, else from the tokenizer's `settings`.
    pub(crate) fn new(
        [own, for_tools]: [Option<String>; 2],
        settings: &Map<String, Value>,
    ) -> Option<Self> {
        let named = |name: &str| match settings.get("chat_template")? {
            Value::Array(all) => all.iter().find(|one| one["name"] == name)?["template"].as_str(),
            only => only.as_str().filter(|_| name == "default"),
        };
        let (source, with_tools) = match own {
            Some(own) => (own, for_tools),
            None => (named("default")?.into(), named("tool_use").map(String::from)),
        };
        let further = settings.get("extra_special_tokens").and_then(Value::as_object);
        let special_tokens = (settings.iter().chain(further.into_iter().flatten()))
            .filter(|(name, _)| name.ends_with("_token"))
            .map(|(name, token)| (name.clone(), token.get("content").unwrap_or(token).clone()))
            .filter(|(_, token)| token.is_string())
            .collect();
        Some(Self { source, with_tools, special_tokens })
    }

    /// The date that the template is told, if it asks for today's. It never changes, so that a
    /// conversation has the same tokens on every run.
    pub fn fixed_date(&self) -> Option<String> {
        self.source.contains("strftime_now").then(|| jinja::TODAY.to_string())
    }

    /// With `add_generation_prompt` the text ends where the assistant's answer would start.
    pub fn render(
        &self,
        conversation: &Conversation,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let mut context = self.special_tokens.clone();
        context.extend(["tools", "documents"].map(|name| (name.into(), Value::Null)));
        context.extend(conversation.variables.clone());
        context.insert("messages".into(), conversation.messages.iter().map(normalised).collect());
        context.insert("add_generation_prompt".into(), json!(add_generation_prompt));
        let source = self.with_tools.as_ref().filter(|_| !context["tools"].is_null());
        let source = jinja::without_generation_blocks(source.unwrap_or(&self.source));
        jinja::environment()
            .and_then(|jinja| jinja.render_named_str("chat template", &source, Serde(&context)))
            .map_err(|cause| Error::Input(format!("the model's chat template failed: {cause}")))
    }
}

/// As `transformers` hands it over: without nulls, and with its reasoning under both usual names.
fn normalised(message: &Map<String, Value>) -> Value {
    let mut message = message.clone();
    message.retain(|_, value| !value.is_null());
    if let Some(reasoning) = REASONING.iter().find_map(|name| message.get(*name)).cloned() {
        message.entry("thinking").or_insert(reasoning.clone());
        message.insert(REASONING[0].into(), reasoning);
    }
    message.into()
}
