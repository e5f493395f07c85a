//! Moves paged KV caches between processes and hosts.
