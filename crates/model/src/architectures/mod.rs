//! One file for each architecture. It reads the config's fields and chooses among shared blocks.

mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;

use crate::config::Fields;
use crate::{Config, Error, Result};

pub(crate) type Reader = fn(&mut Fields) -> Result<Config>;

/// By `model_type`.
const READERS: &[(&str, Reader)] = &[
    ("llama", llama::read),
    ("mistral", mistral::read),
    ("qwen2", qwen2::read),
    ("qwen3", qwen3::read),
    ("qwen3_moe", qwen3_moe::read),
    ("qwen3_5", qwen3_5::read),
    ("qwen3_5_text", qwen3_5::read),
];

pub(crate) fn reader(fields: &mut Fields) -> Result<Reader> {
    let name: Option<String> = fields.optional("model_type")?;
    let name = name.ok_or_else(|| fields.invalid("model_type", "is missing"))?;
    READERS.iter().find(|(known, _)| *known == name).map(|&(_, read)| read).ok_or_else(|| {
        let known: Vec<_> = READERS.iter().map(|&(known, _)| known).collect();
        Error::Unsupported(format!(
            "the architecture {name:?} (`model_type` in config.json) is not supported; the \
             supported ones are {}. Python profiles any model of transformers:\n  \
             import kvferry, transformers\n  \
             model = transformers.AutoModelForCausalLM.from_pretrained(NAME)\n  \
             kvferry.profile(model, open(TEXT).read(), ctx=2048, out=\"attention.json\")",
            known.join(", ")
        ))
    })
}
