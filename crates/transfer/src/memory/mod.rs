//! Pools, and copying and summing whole batches of their bytes. No pointer leaves this folder,
//! except to a transport that hands it to a library.
#![allow(unsafe_code)]

pub(crate) mod checksum;
mod copy;
#[cfg(feature = "copy-stage")]
pub mod copy_stage;
pub(crate) mod cuda;
mod exclusion;
pub(crate) mod foreign;
mod mapping;
pub(crate) mod offer_table;
mod pool;
pub(crate) mod scatter;

pub use cuda::CudaStream;
pub(crate) use exclusion::{Mode, RangeLock};
pub use pool::Pool;
pub(crate) use pool::locate;
pub(crate) use scatter::Cursor;
