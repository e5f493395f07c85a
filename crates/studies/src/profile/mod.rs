//! The attention profile: run a model over some text and measure where its attention goes.
//!
//! [`ProfileJob::prepare`] makes every refusal that needs no weights; [`ProfileJob::run`] does the
//! long work.

mod aggregate;
mod checkpoint;
mod csv;
mod error;
mod generation;
mod layer;
mod options;
mod plan;
mod prompt;
mod recorder;
mod run;
mod sampling;
mod scaling;
mod text;

use std::io::{self, Write};
use std::path::PathBuf;

use kvferry_results::profile::AttentionProfile;

pub use checkpoint::Resume;
pub use error::ProfileError;
pub use kvferry_kernels::Precision;
pub use kvferry_model::{AttentionInputs, Download};
pub use layer::Heads;
pub use options::ProfileOptions;
pub use plan::ProfileJob;
pub(crate) use prompt::{Prompter, fingerprint};
pub use recorder::{Recorder, RunInfo};
pub use text::{TextError, TextFormat, TextOptions, TextSource};

/// What a job has to say while it works.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// Something that the user should know about the input or the run.
    Note(&'a str),
    /// A file of weights is arriving.
    Download(Download<'a>),
    /// This share of the arithmetic is done, from 0 to 1.
    Progress(f64),
}

/// Hears a job's events, on any of its threads.
pub type Listener<'a> = &'a (dyn Fn(Event<'_>) + Sync);

/// A finished profile.
pub struct Profile {
    /// What goes into the result file.
    pub summary: AttentionProfile,
    texts: Vec<Vec<layer::LayerResult>>,
    checkpoint: Option<PathBuf>,
}

impl Profile {
    /// Writes every row as CSV, under the header `summary.columns`.
    pub fn write_rows(&self, out: &mut dyn Write) -> io::Result<()> {
        csv::write(out, &self.texts)
    }

    /// Removes the run's checkpoint, if it has one. Call this once the results are safe.
    pub fn remove_checkpoint(&self) {
        if let Some(path) = &self.checkpoint {
            // One that stays behind is harmless.
            let _ = std::fs::remove_file(path);
        }
    }
}
