//! SIMD kernels, chosen at run time. Internal to kvferry: no stable API.
//!
//! Activations are `f32`, row-major, one row a token. Kernels run on the current rayon pool.
//! Slices whose lengths contradict the stated shape are a bug in the caller, and panic.

// Register tiles are indexed by constant-length loops, which the compiler unrolls reliably.
#![allow(clippy::needless_range_loop)]

mod attention;
mod buffer;
mod context;
mod conv;
mod delta_net;
mod dispatch;
mod elementwise;
mod format;
mod linear;
mod math;
mod parallel;
mod peak;
mod scores;
#[allow(unsafe_code)]
mod simd;
mod similarity;
#[allow(unsafe_code)]
mod tile;
mod transpose;

pub use attention::{AttentionShape, KvStore};
pub use context::{Context, IsaError, Precision};
pub use conv::CausalConv;
pub use delta_net::{DeltaNet, DeltaShape};
pub use linear::{Linear, SwiGlu, Weights};
pub use parallel::on_this_thread;
pub use scores::KeyPanels;
