//! Profile and bench, as functions that return results.
//!
//! This crate is internal to kvferry and promises no stable interface.

pub mod bench;
pub mod host;
pub mod profile;
