use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use crate::checkpoint::Checkpoint;
use crate::{Config, Download, Error, Result, Source};

/// A config and weights on disk that fit it. Holds no weights in memory.
#[derive(Debug)]
pub struct Model {
    pub(crate) config: Config,
    pub(crate) checkpoint: Checkpoint,
    files: Vec<PathBuf>,
    identity: String,
}

impl Model {
    /// Downloads the weights if need be, and checks them against the config.
    pub fn open(source: &Source, progress: &mut dyn FnMut(Download<'_>)) -> Result<Self> {
        let config = source.config()?;
        let adapter = source.adapter(progress)?;
        let mut files = source.weights(progress)?;
        let checkpoint = Checkpoint::open(&files, adapter.as_ref(), &config)?;
        let mut identity = format!("{config:?} {:?}", adapter.as_ref().map(|it| &it.config));
        files.extend(adapter.map(|it| it.weights));
        for file in &files {
            let metadata = file.metadata().map_err(Error::io("read", file))?;
            let changed =
                metadata.modified().ok().and_then(|at| at.duration_since(UNIX_EPOCH).ok());
            identity += &format!(" {} {changed:?}", metadata.len());
        }
        Ok(Self { config, checkpoint, files, identity })
    }

    /// The model's shape.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The safetensors files, with those of an adapter.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// A long, opaque text that changes when the config does, or a weight file's size or time.
    pub fn identity(&self) -> &str {
        &self.identity
    }
}
