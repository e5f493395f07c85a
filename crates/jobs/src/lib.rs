//! The commands' work, as functions that return results.
//!
//! This crate is internal to kvferry and promises no stable interface.

pub mod bench;
pub mod calibrate;
mod child;
pub mod codec;
pub mod doctor;
pub mod fidelity;
pub mod handoff;
pub mod host;
mod json_list;
pub mod plan;
pub mod profile;
pub mod sparse;
pub mod traffic;
