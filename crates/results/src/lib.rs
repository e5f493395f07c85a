//! The result formats of kvferry: their types, their summaries, and how they are read.
//!
//! This crate is internal. The files are promised to users; these types are not.

pub mod diagnosis;
pub mod handoff;
pub mod handoff_set;
pub mod percentiles;
pub mod plan;
pub mod profile;
mod read;
pub mod sparse;
pub mod transfer;

pub use read::{Content, Document, ReadError};
