//! Reads text, JSON and CSV as people save them, and writes files atomically.
//!
//! This crate is internal to kvferry and promises no stable interface.

mod json;
mod signals;
mod table;
mod text;
mod write;

pub use json::{Json, JsonError};
pub use signals::finish_writes_before_exit;
pub use table::{csv_reader, csv_rows, csv_separator};
pub use text::{EncodingError, decode_prefix, decode_text, read_text};
pub use write::{WriteError, check_writable, write_atomically, write_json};
