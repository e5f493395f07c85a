//! One file for each architecture. It reads the config's fields and chooses among shared blocks.

mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;

use serde_json::{Map, Value, json};

use crate::config::{self, Fields};
use crate::{Config, Error, Result};

type Reader = fn(&mut Fields) -> Result<Config>;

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

fn reader(fields: &mut Fields) -> Result<Reader> {
    let name: Option<String> = fields.optional("model_type")?;
    let name = name.ok_or_else(|| fields.invalid("model_type", "is missing"))?;
    READERS.iter().find(|(known, _)| *known == name).map(|&(_, read)| read).ok_or_else(|| {
        let known: Vec<_> = READERS.iter().map(|&(known, _)| known).collect();
        Error::Unsupported(format!(
            "the architecture {name:?} (`model_type` in config.json) has no native forward pass; \
             those with one are {}",
            known.join(", ")
        ))
    })
}

impl Config {
    pub(crate) fn from_json(json: Map<String, Value>) -> Result<Self> {
        let (read, mut fields, outer) = text_model(json)?;
        let mut config = read(&mut fields)?;
        config.prequantised = is_prequantised(&mut fields)?;
        fields.refuse_unread_arithmetic()?;
        if let Some(mut outer) = outer {
            config.prequantised |= is_prequantised(&mut outer)?;
            config.tied_embeddings = outer.or("tie_word_embeddings", config.tied_embeddings)?;
            outer.refuse_unread_arithmetic()?;
        }
        Ok(config)
    }
}

/// The text model's reader and fields, and the fields around them in a multimodal model's config.
fn text_model(json: Map<String, Value>) -> Result<(Reader, Fields, Option<Fields>)> {
    let mut all = Fields::new(json);
    let read = reader(&mut all)?;
    config::text_model(all).map(|(text, outer)| (read, text, outer))
}

fn is_prequantised(fields: &mut Fields) -> Result<bool> {
    if fields.contains("quantization") {
        let problem = "marks a checkpoint converted for MLX; use the original checkpoint";
        return Err(fields.invalid("quantization", problem));
    }
    let Some(mut scheme) = fields.object("quantization_config")? else { return Ok(false) };
    scheme.only("quant_method", &[json!("bitsandbytes")])?;
    scheme.only("load_in_8bit", &[json!(false)])?;
    match scheme.or("bnb_4bit_quant_type", json!("fp4"))? {
        kind if kind == "nf4" => Ok(true),
        kind => Err(scheme.unsupported("bnb_4bit_quant_type", &kind, "nf4")),
    }
}
