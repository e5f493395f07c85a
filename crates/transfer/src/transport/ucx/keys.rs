//! What a peer needs to read our pools.

use borsh::{BorshDeserialize, BorshSerialize};

/// What a peer needs to read an engine's pools. It opens all of them.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(super) struct Keys {
    pub(super) workers: Vec<Vec<u8>>,
    pub(super) pools: Vec<PoolKey>,
}

#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(super) struct PoolKey {
    pub address: u64,
    pub len: u64,
    pub key: Vec<u8>,
}

impl Keys {
    pub fn pool_sizes(&self) -> Vec<u64> {
        self.pools.iter().map(|pool| pool.len).collect()
    }
}
