//! Memory and system calls. All of the engine's `unsafe` code is in here.
#![allow(unsafe_code)]

mod copy;
pub(crate) mod cuda;
pub(crate) mod host;
mod mapping;
pub(crate) mod pool;
pub(crate) mod remote;
pub(crate) mod scatter;
pub(crate) mod ucx;
