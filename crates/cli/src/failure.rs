//! How a command fails: what the user is told, and the exit status.

use std::error::Error;
use std::fmt::Display;

/// Why a command stopped. Any error converts into one with `?`.
#[derive(Debug)]
pub(crate) struct Failure {
    pub message: String,
    pub status: u8,
}

impl Failure {
    pub(crate) const USAGE_STATUS: u8 = 2;

    /// The work could not be done.
    pub(crate) fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), status: 1 }
    }

    /// The flags ask for something that makes no sense.
    pub(crate) fn usage(message: impl Display) -> Self {
        Self { message: message.to_string(), status: Self::USAGE_STATUS }
    }

    /// Names each of `outcomes` that failed. A command tries all its outputs and then calls this,
    /// so that a full disk or a closed terminal costs no other output.
    pub(crate) fn unless_all(
        outcomes: impl IntoIterator<Item = Result<(), Self>>,
    ) -> Result<(), Self> {
        let messages =
            Vec::from_iter(outcomes.into_iter().filter_map(|it| Some(it.err()?.message)));
        if messages.is_empty() { Ok(()) } else { Err(Self::new(messages.join("\n"))) }
    }
}

impl<E: Error> From<E> for Failure {
    fn from(error: E) -> Self {
        let mut message = error.to_string();
        for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
            // Some errors quote their cause and some leave it to `source`.
            let cause = cause.to_string();
            if !message.contains(&cause) {
                message = format!("{message}: {cause}");
            }
        }
        Self::new(message)
    }
}
