//! The transports that a sweep can ask for.

use serde::{Deserialize, Serialize};

/// What carries the bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    /// TCP, even within one host.
    Tcp,
    /// A mapping of the sender's pool.
    Shm,
    /// Reads of the sender's private memory, or TCP where the system denies those.
    PrivateMemory,
    /// One-sided reads through UCX, on whichever lanes it picks.
    Ucx,
}
