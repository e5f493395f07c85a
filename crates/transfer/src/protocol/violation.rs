//! What no correct peer sends.

use std::io;

use crate::Cause;

/// Something that no correct peer sends. The driver closes the link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Violation(pub &'static str);

pub(crate) fn violation(what: impl std::fmt::Display) -> io::Error {
    Cause::ProtocolViolation.io_error(format_args!("it broke the protocol with {what}"))
}

impl From<Violation> for io::Error {
    fn from(Violation(what): Violation) -> Self {
        violation(what)
    }
}
