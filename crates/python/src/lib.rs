//! The native half of the Python package. `python/kvferry/_native.pyi` documents it.

mod awaiting;
mod blocking;
mod codebook;
mod completions;
mod engine;
mod errors;
mod layout;
mod lists;
#[allow(unsafe_code)]
mod memory;
mod pins;
mod requests;
mod shape;
mod streams;
mod studies;
mod transformers;
mod transforms;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        codebook::{Codebook, fingerprint},
        completions::RawQueue,
        engine::{Engine, Notice, Peer},
        layout::{Codec, Layout, Pages, Region},
        memory::Pool,
        requests::{Claim, Offer, Receipt, Transfer, gather},
        streams::{Stream, StreamState},
        studies::{calibrate, handoff, profile, sparse},
        transformers::emit,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const PROTOCOL_VERSION: u32 = kvferry_transfer::PROTOCOL_VERSION;

    #[pyfunction]
    fn main(py: Python<'_>, launcher: [OsString; 2], args: Vec<OsString>) -> u8 {
        py.detach(|| kvferry::run_hosted(launcher, crate::transformers::load, args))
    }
}
