//! The machine that a job runs on: what it is, and how much memory it has and uses.
//!
//! This crate is internal to kvferry and promises no stable interface.

#[allow(unsafe_code)]
mod allocator;
pub mod child;
mod memory;

pub use allocator::{CountingAllocator, exit_cleanly_when_out_of_memory, peak_allocated_bytes};
pub use memory::{MemoryError, available_bytes, check_memory, peak_resident_bytes};

/// Bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;

/// The processor, the cores that this process may use and the system, for a result's `machine`.
pub fn describe() -> String {
    use std::env::consts::{ARCH, OS};
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let processor = field(&cpuinfo, "model name").unwrap_or("CPU");
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let plural = if cores == 1 { "" } else { "s" };
    format!("{processor}, {cores} core{plural}, {ARCH} {OS}")
}

/// The value of the first `name: value` or `name value` line of a kernel file.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    const SEPARATORS: [char; 3] = [':', ' ', '\t'];
    text.lines()
        .filter_map(|line| line.strip_prefix(name))
        .find(|rest| rest.starts_with(SEPARATORS))
        .map(|rest| rest.trim_start_matches(SEPARATORS).trim_end())
}
