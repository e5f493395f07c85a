//! The result formats and their summaries.

pub mod profile;
