//! Holds Ctrl-C back while a temporary file exists, so that none is left behind.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};
use signal_hook::{flag, low_level};

static MAY_EXIT: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));
/// The signal that came meanwhile, or 0.
static PENDING: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// From now on, a signal that would end the process waits for the write that is under way.
///
/// For a program's `main`: it replaces the handlers of a host such as Python.
pub fn finish_writes_before_exit() {
    // Under `nohup`, or in a script's background job, some are ignored and must stay so.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM] {
        // If a handler cannot be set, the signal keeps its usual effect.
        if ignored >> (signal - 1) & 1 == 0 {
            let _ = flag::register_conditional_default(signal, MAY_EXIT.clone())
                .and_then(|_| flag::register_usize(signal, PENDING.clone(), signal as usize));
        }
    }
    // With a handler, a write past `ulimit -f` fails as on a full disk, and kills nothing.
    let _ = flag::register(SIGXFSZ, Arc::default());
}

/// The command line writes one file at a time, so one flag is enough.
pub(crate) fn uninterrupted<T>(work: impl FnOnce() -> T) -> T {
    MAY_EXIT.store(false, SeqCst);
    let outcome = work();
    MAY_EXIT.store(true, SeqCst);
    if let signal @ 1.. = PENDING.load(SeqCst) {
        let _ = low_level::emulate_default_handler(signal as i32);
    }
    outcome
}
