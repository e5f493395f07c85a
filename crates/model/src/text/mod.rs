//! From text or a conversation to token ids.

mod chat;
mod tokenizer;

pub use chat::ChatTemplate;
pub use tokenizer::Tokenizer;
