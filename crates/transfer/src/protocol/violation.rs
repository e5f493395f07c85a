//! What no correct peer sends.

use crate::Cause;

/// Something that no correct peer sends. The driver closes the link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{}", Cause::ProtocolViolation.describe(format_args!(" with {}", self.0)))]
pub(crate) struct Violation(pub &'static str);
