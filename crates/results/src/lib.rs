//! The result formats of kvferry: their types, their summaries, and how they are read and written.
//!
//! This crate is internal. The files are promised to users; these types are not.

pub mod profile;
pub mod transfer;
mod write;

pub use write::{WriteError, check_writable, write_atomically, write_json};

/// The `format_version` that this build writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 1;
