//! The attention profile: run a model over some text and measure where its attention goes.
//!
//! [`ProfileJob::prepare`] makes every refusal that needs no weights; [`ProfileJob::run`] does the
//! long work.

mod aggregate;
mod checkpoint;
mod csv;
mod generation;
mod layer;
mod options;
mod plan;
mod run;
mod sampling;
mod scaling;

use std::io::{self, Write};
use std::path::PathBuf;

use kvferry_results::profile::AttentionProfile;

pub use checkpoint::Resume;
pub use options::ProfileOptions;
pub use plan::ProfileJob;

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
