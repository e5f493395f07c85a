//! What this host has that a transfer can use, and how to get what it lacks.

mod pair;

use std::fs;
use std::path::Path;

use indexmap::IndexMap;
use kvferry_transfer::{Capabilities, Pool};
pub use pair::{PairDiagnosis, diagnose_pair};
use serde::Serialize;

use kvferry_host::{self as host, MIB};

/// One thing that was looked at.
#[derive(Debug, Serialize)]
pub struct Check {
    /// What it is.
    pub name: &'static str,
    /// What was found.
    pub found: String,
    /// What to do, if something is missing.
    pub fix: Option<String>,
}

/// The host, and the transports that would be chosen with a peer like it.
#[derive(Debug, Serialize)]
pub struct Diagnosis {
    /// The findings.
    pub checks: Vec<Check>,
    /// Each kind of peer, with its transport.
    pub choices: IndexMap<&'static str, &'static str>,
    /// Each transport that is faster than TCP, with what it needs.
    pub conditions: IndexMap<String, &'static str>,
}

/// Looks at the host. It changes nothing and opens no connection.
pub fn diagnose() -> Diagnosis {
    let Capabilities { ucx, rdma_ports, gpus, conditions, .. } = Capabilities::probe();
    let limits = read("/proc/self/limits");
    let locked = host::field(&limits, "Max locked memory").and_then(|it| it.split(' ').next());
    let locked = locked.and_then(|bytes| bytes.parse::<u64>().ok());
    let shared = Pool::shared(2 * MIB as usize).map(drop);
    let scope: u32 = read("/proc/sys/kernel/yama/ptrace_scope").parse().unwrap_or(0);

    let fabric = if ucx.is_ok() && !rdma_ports.is_empty() { "ucx" } else { "tcp" };
    let mut choices = vec![
        ("same host, shared pools", if shared.is_ok() { "shm" } else { "none" }),
        ("same host, private memory", if scope == 0 { "cma" } else { fabric }),
        ("another host", fabric),
    ];
    if gpus.as_ref().is_ok_and(|names| !names.is_empty()) {
        choices.insert(2, ("same host, GPU pools", "cuda-ipc"));
    }

    let check = |name, found, fix: Option<&str>| Check { name, found, fix: fix.map(Into::into) };
    let or_fix = |name, result: kvferry_transfer::Result<String>| match result {
        Ok(found) => check(name, found, None),
        Err(error) => check(name, "none".into(), Some(&error.to_string())),
    };
    let size = |bytes: u64| format!("{} MiB", bytes / MIB);
    let room = host::available_bytes().map_or("the free memory".into(), size);
    let checks = vec![
        check("machine", host::describe(), None),
        check("NICs", list(nics()), None),
        check(
            "RDMA ports",
            list(rdma_ports.clone()),
            rdma_ports.is_empty().then_some(
                "if the host has a card, load its driver and bring its port up (`rdma link`); in a \
                 container, pass /dev/infiniband in",
            ),
        ),
        or_fix("UCX", ucx),
        or_fix("GPUs", gpus.map(list)),
        check(
            "locked memory",
            locked.map_or("unlimited".into(), size),
            locked.map(|_| {
                "RDMA pins the whole pool, so it needs `ulimit -l unlimited` (Docker: `--ulimit \
                 memlock=-1`)"
            }),
        ),
        or_fix("shared memory", shared.map(|()| format!("up to {room}; /dev/shm is not used"))),
        check(
            "process_vm_readv",
            if scope == 0 {
                "not restricted by Yama".into()
            } else {
                format!("ptrace_scope is {scope}")
            },
            (scope > 0).then_some(
                "use shared pools, grant CAP_SYS_PTRACE, or set kernel.yama.ptrace_scope=0",
            ),
        ),
    ];
    let conditions = conditions.into_iter().map(|(it, needs)| (it.to_string(), needs)).collect();
    Diagnosis { checks, choices: choices.into_iter().collect(), conditions }
}

fn list(names: Vec<String>) -> String {
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

fn nics() -> Vec<String> {
    let describe = |nic: fs::DirEntry| {
        let fact = |name| read(nic.path().join(name));
        let speed =
            fact("speed").parse::<u32>().map(|mbit| format!(", {} Gbit/s", f64::from(mbit) / 1e3));
        let state = if fact("operstate") == "down" { "down" } else { "up" };
        let name = nic.file_name();
        format!("{} ({state}, MTU {}{})", name.display(), fact("mtu"), speed.unwrap_or_default())
    };
    let entries = fs::read_dir("/sys/class/net").into_iter().flatten().flatten();
    let mut nics: Vec<_> = entries.filter(|nic| nic.path().is_dir()).map(describe).collect();
    nics.sort();
    nics
}
