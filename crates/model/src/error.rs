use std::io;
use std::path::{Path, PathBuf};

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Each message names its cause in full, so none has a `source`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No folder or hub repository holds the model, or it lacks a file.
    #[error("{0}")]
    NotFound(String),
    /// The hub refused the request or could not be reached.
    #[error("{0}")]
    Hub(String),
    /// The model needs arithmetic or a file format that is not implemented.
    #[error("{0}")]
    Unsupported(String),
    /// A file of the model is damaged, or disagrees with another.
    #[error("{0}")]
    Malformed(String),
    /// The tokens, positions or state handed in do not fit the model.
    #[error("{0}")]
    Input(String),
    /// The operating system refused a file operation.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// What was tried, as a verb.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The system's answer.
        cause: io::Error,
    },
}

impl Error {
    /// For `map_err`: adds the action and the path to an I/O error.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }
}
