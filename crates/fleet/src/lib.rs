//! The commands about links, traffic and servers, as functions that return results.
//!
//! This crate is internal to kvferry and promises no stable interface.

pub mod bench;
pub mod doctor;
pub mod plan;
mod server;
pub mod traffic;

pub use server::ServerError;
