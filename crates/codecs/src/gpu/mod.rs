//! The codecs as CUDA kernels, which read and write the same codes as the CPU.
//!
//! This crate has their source and describes their work. Whoever owns the GPU launches them.

mod blocks;
mod calibrated;

pub use blocks::{BLOCKS_PTX, BlockShape};
pub use calibrated::{
    BlockJob, CALIBRATED_MODULES, Cells, Launch, LayerImage, Memory, entropy_tables,
};
