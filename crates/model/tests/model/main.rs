//! The crate as its callers use it. One binary, because each would link the tokenizer again.

mod cache;
mod checkpoint;
mod config;
mod decoder;
mod fixture;
mod prefill;
mod support;
mod text;
mod transformers;
