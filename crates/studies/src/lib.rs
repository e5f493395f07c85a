//! The commands that run a model, as functions that return results.
//!
//! This crate is internal to kvferry and promises no stable interface.

pub mod calibrate;
pub mod codec;
mod error;
mod event;
mod fidelity;
pub mod handoff;
pub mod profile;
mod prompt;
pub mod runner;
pub mod sparse;
mod text;

pub use error::{Error, Result};
pub use event::{Download, Event, Listener};
pub use kvferry_kernels::Precision;
pub use text::{TextError, TextFormat, TextOptions, TextSource};
