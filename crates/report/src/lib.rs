//! Tables, diagnoses and an offline page from result files.
//!
//! This crate is internal: the `kvferry report` command is what users are promised.

mod escape;

pub use escape::printable;
