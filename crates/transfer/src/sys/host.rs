//! Clocks, randomness and thread settings.

use std::{
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use rustix::{
    rand::{GetRandomFlags, getrandom},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
    time::{ClockId, clock_gettime},
};

use crate::protocol::Time;

/// The monotonic clock, which all processes of a host share.
pub(crate) fn now() -> Time {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Nanoseconds from the Unix epoch to the moment at which [`now`] was zero.
pub(crate) fn clock_origin() -> u64 {
    let unix = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    nanos(unix).saturating_sub(now())
}

pub(crate) fn nanos(duration: Duration) -> Time {
    duration.as_nanos().try_into().unwrap_or(Time::MAX)
}

/// The same text in all processes whose [`now`] agrees, and in no other. Empty if unknown.
///
/// It is read once, so that two peers compare the same two texts and come to the same answer.
pub(crate) fn clock_identity() -> &'static str {
    static IDENTITY: LazyLock<String> = LazyLock::new(|| {
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        boot.map(|boot| boot + &offsets).unwrap_or_default()
    });
    &IDENTITY
}

pub(crate) fn random() -> u128 {
    let mut bytes = [0; 16];
    // Up to 256 bytes are always delivered whole, and no kernel that Rust supports here lacks it.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .expect("the system provides random numbers");
    u128::from_le_bytes(bytes)
}

/// The host's memory.
pub(super) fn physical_bytes() -> usize {
    // SAFETY: `sysconf` only reads a setting.
    let [pages, size] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|it| unsafe { libc::sysconf(it) });
    usize::try_from(pages).map_or(usize::MAX, |pages| pages.saturating_mul(size as usize))
}

/// The RDMA ports that are up, each as `device:port`.
pub(crate) fn rdma_ports() -> Vec<String> {
    let entries = |folder: std::path::PathBuf| folder.read_dir().into_iter().flatten().flatten();
    let mut ports = Vec::new();
    for device in entries("/sys/class/infiniband".into()) {
        for port in entries(device.path().join("ports")) {
            let state = std::fs::read_to_string(port.path().join("state")).unwrap_or_default();
            if state.contains("ACTIVE") {
                ports.push(format!(
                    "{}:{}",
                    device.file_name().display(),
                    port.file_name().display()
                ));
            }
        }
    }
    ports.sort();
    ports
}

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

/// `splice` has no `MSG_NOSIGNAL`, and the host program may not ignore SIGPIPE.
pub(crate) fn block_sigpipe() {
    // SAFETY: the set is initialised by `sigemptyset` before use, and only this thread's mask changes.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
    }
}
