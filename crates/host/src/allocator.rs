//! The system's allocator, with a record of the most that it held at once.
//!
//! The counting crates, `cap` and `peak_alloc`, do not say that an allocation has failed, which a
//! clean exit needs. `peak_alloc` also touches every zeroed page.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use signal_hook::consts::SIGABRT;
use signal_hook::low_level;

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// Make this the `#[global_allocator]`, and profiles report its peak as `peak_alloc_MiB`.
pub struct CountingAllocator;

/// The most bytes held at once, or `None` if [`CountingAllocator`] is not the global allocator.
pub fn peak_allocated_bytes() -> Option<u64> {
    Some(PEAK.load(Relaxed) as u64).filter(|&peak| peak > 0)
}

/// Turns Rust's abort after a failed allocation into an error message and the exit status 1.
///
/// Jobs refuse what they expect not to fit. This covers an estimate that was too low.
pub fn exit_cleanly_when_out_of_memory() {
    const MESSAGE: &[u8] = b"error: out of memory; give less input, or raise `ulimit -v`\n";
    let on_abort = || {
        if HAS_FAILED.load(Relaxed) {
            let _ = rustix::io::write(rustix::stdio::stderr(), MESSAGE);
            low_level::exit(1);
        }
    };
    // SAFETY: the handler only loads an atomic, and calls `write` and `_exit`.
    let _ = unsafe { low_level::register(SIGABRT, on_abort) };
}

/// Records that `block`, unless it is null, takes `new` bytes where `old` were held.
fn counted(block: *mut u8, old: usize, new: usize) -> *mut u8 {
    if !block.is_null() {
        let change = new.wrapping_sub(old);
        let held = HELD.fetch_add(change, Relaxed).wrapping_add(change);
        if held > PEAK.load(Relaxed) {
            PEAK.fetch_max(held, Relaxed);
        }
    } else {
        HAS_FAILED.store(true, Relaxed);
    }
    block
}

// SAFETY: every call goes to `System` unchanged, and counting neither allocates nor unwinds.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds the same contract.
        counted(unsafe { System.alloc(layout) }, 0, layout.size())
    }

    // Forwarded so that large zeroed blocks stay untouched, and so not resident, until used.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds the same contract.
        counted(unsafe { System.alloc_zeroed(layout) }, 0, layout.size())
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller upholds the same contract, and `block` came from `System`.
        counted(unsafe { System.realloc(block, layout, size) }, layout.size(), size)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller upholds the same contract, and `block` came from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}
