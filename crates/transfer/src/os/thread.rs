//! How the engine's threads are scheduled, and which signals reach them.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// When there are as many workers as CPUs, gives this one a CPU to itself.
///
/// The scheduler otherwise often wakes two workers on one CPU, and takes milliseconds to part them.
pub(crate) fn pin_if_one_per_cpu(worker: usize, workers: usize) {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let cpu = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).nth(worker);
    if let Some(cpu) = cpu.filter(|_| allowed.count() as usize == workers) {
        let mut only = CpuSet::new();
        only.set(cpu);
        let _ = sched_setaffinity(None, &only); // Unpinned is merely slower.
    }
}

/// Since Linux 6.12 a thread with a short time slice runs sooner after it wakes, at the same share.
pub(crate) fn ask_for_short_turns() {
    let size = size_of::<libc::sched_attr>();
    // SAFETY: all zeros is a valid `sched_attr`, and both calls stay within its `size` bytes.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0 {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// `writev` has no `MSG_NOSIGNAL`, and the host program may not ignore SIGPIPE.
pub(crate) fn block_sigpipe() {
    // SAFETY: the set is initialised by `sigemptyset` before use, and only this thread's mask changes.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
    }
}
