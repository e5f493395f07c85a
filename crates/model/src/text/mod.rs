//! From text or a conversation to token ids.

mod chat;
mod jinja;
mod tokenizer;

pub use chat::{ChatTemplate, Conversation};
pub use tokenizer::Tokenizer;
