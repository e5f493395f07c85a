//! Why coded bytes cannot be decoded.

/// Coded bytes that no encoder writes for this piece.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("a damaged coded page")]
pub struct Damaged;
