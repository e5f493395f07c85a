//! The commands that run a model, as functions that return results.
//!
//! This crate is internal to kvferry and promises no stable interface.

pub mod calibrate;
pub mod codec;
pub mod fidelity;
pub mod handoff;
pub mod profile;
pub mod sparse;
