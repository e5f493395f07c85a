//! Memory as the Linux kernel reports it. Other systems answer `None`.
//!
//! `sysinfo` cannot stand in. Its free memory of a control group counts cached files as used, which
//! would refuse work once weights were read, and its resident size leaves out shared pools.

use std::fs;
use std::path::Path;

use super::field;

/// The bytes that this process can still take: the least that the machine, the process's control
/// groups and its address space limit allow.
pub fn available_bytes() -> Option<u64> {
    available_under(Path::new("/"))
}

/// Work was refused because it would not fit into the memory.
#[derive(Debug, thiserror::Error)]
#[error(
    "this needs about {} MiB of memory and {} MiB is available; {remedy}, or free some memory",
    needed.div_ceil(1 << 20),
    available >> 20
)]
pub struct MemoryError {
    needed: u64,
    available: u64,
    remedy: &'static str,
}

/// Refuses work that needs more than [`available_bytes`]. `remedy` says how to need less.
pub fn check_memory(needed: u64, remedy: &'static str) -> Result<(), MemoryError> {
    match available_bytes() {
        Some(available) if needed > available => Err(MemoryError { needed, available, remedy }),
        _ => Ok(()),
    }
}

/// The most that this process has held in memory at once.
pub fn peak_resident_bytes() -> Option<u64> {
    // `getrusage` would start from the size of the process that forked this one.
    kibibytes(Path::new("/proc/self/status"), "VmHWM")
}

fn available_under(root: &Path) -> Option<u64> {
    let machine = kibibytes(&root.join("proc/meminfo"), "MemAvailable");
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let in_groups = groups.lines().filter_map(|line| room_in_hierarchy(root, line));
    in_groups.chain(machine).chain(room_in_address_space(root)).min()
}

fn room_in_address_space(root: &Path) -> Option<u64> {
    let limit = number(&root.join("proc/self/limits"), "Max address space")?;
    Some(limit.saturating_sub(kibibytes(&root.join("proc/self/status"), "VmSize")?))
}

/// The least room in the control group that `membership` names and in those above it.
fn room_in_hierarchy(root: &Path, membership: &str) -> Option<u64> {
    let (controllers, group) = membership.split_once(':')?.1.split_once(':')?;
    let (mount, limit, usage, totals) = if controllers.is_empty() {
        ("sys/fs/cgroup", "memory.max", "memory.current", "")
    } else if controllers.split(',').any(|controller| controller == "memory") {
        ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
    } else {
        return None;
    };
    let room = |group: &Path| {
        let folder = root.join(mount).join(group);
        let read = |name| fs::read_to_string(folder.join(name)).ok()?.trim().parse::<u64>().ok();
        // Cached files count as used, but the kernel gives them up before it kills anything.
        let cached: u64 = ["active_file", "inactive_file"]
            .iter()
            .filter_map(|list| number(&folder.join("memory.stat"), &format!("{totals}{list}")))
            .sum();
        Some(read(limit)?.saturating_sub(read(usage)?.saturating_sub(cached)))
    };
    Path::new(group.trim_start_matches('/')).ancestors().filter_map(room).min()
}

fn number(file: &Path, name: &str) -> Option<u64> {
    field(&fs::read_to_string(file).ok()?, name)?.split_whitespace().next()?.parse().ok()
}

fn kibibytes(file: &Path, name: &str) -> Option<u64> {
    number(file, name)?.checked_mul(1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        let meminfo = ("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    1000 kB\n");
        for (name, content) in files.iter().chain([&meminfo]) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn without_limits_the_machine_decides() {
        assert_eq!(available_with(&[]), Some(1_024_000));
    }

    #[test]
    fn a_parent_group_limits_and_its_cached_files_count_as_free() {
        let room = available_with(&[
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/app/memory.current", "10\n"),
            ("sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/memory.current", "4000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 1\ninactive_file 700\nactive_file 50\n"),
        ]);
        assert_eq!(room, Some(1750));
    }

    #[test]
    fn a_container_sees_its_version_1_group_at_the_mount() {
        let room = available_with(&[
            ("proc/self/cgroup", "5:cpu:/docker/a\n4:memory:/docker/a\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "900\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "500\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 100\n"),
        ]);
        assert_eq!(room, Some(500));
    }

    #[test]
    fn an_address_space_limit_counts() {
        let room = available_with(&[
            ("proc/self/limits", "Max address space         4096   unlimited   bytes\n"),
            ("proc/self/status", "VmSize:\t   3 kB\n"),
        ]);
        assert_eq!(room, Some(1024));
    }
}
