//! Why a handoff was refused or failed.

use std::io;

use kvferry_transfer::CodebookError;

use crate::codec::CodecError;
use crate::fidelity::FidelityError;
use crate::profile::ProfileError;

/// Why a handoff was refused or failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum HandoffError {
    #[error(transparent)]
    Input(#[from] ProfileError),
    #[error(transparent)]
    Model(#[from] kvferry_model::Error),
    #[error(transparent)]
    Engine(#[from] kvferry_transfer::Error),
    #[error(transparent)]
    Codec(#[from] CodecError),
    #[error(transparent)]
    Codebook(#[from] CodebookError),
    #[error(transparent)]
    Fidelity(#[from] FidelityError),
    #[error(transparent)]
    Memory(#[from] kvferry_host::MemoryError),
    #[error("the prefill process failed: {0}")]
    Prefill(#[from] io::Error),
}

pub(super) type Result<T> = std::result::Result<T, HandoffError>;
