//! A repository's files on the hub, all at one commit.
//!
//! The hub's own crate, `hf-hub`, lays out the cache. Its downloader is not used: version 0.5 has
//! no timeouts and ignores the system's TLS roots, and version 1 cannot resume a download.

mod cache;
mod client;
mod settings;

use std::path::PathBuf;

use crate::{Error, Result};
use cache::Cache;
use client::{Client, Lookup, Remote, is_plain_name};
pub(super) use settings::Settings;

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
pub struct Download<'a> {
    /// The file's name in the repository.
    pub file: &'a str,
    /// Bytes on disk so far.
    pub done: u64,
    /// The file's size, if the hub gave it.
    pub total: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Repository {
    client: Client,
    cache: Cache,
    commit: String,
    /// Why only the cache is used.
    offline_reason: Option<String>,
}

pub(super) fn is_repository_name(name: &str) -> bool {
    name.split('/').count() <= 2 && name.split('/').all(is_plain_name)
}

impl Repository {
    /// Finds the newest commit, or the newest cached one if the hub does not serve it.
    pub(super) fn open(name: &str, settings: Settings) -> Result<Self> {
        let (cache, offline) = (Cache::new(&settings.cache, name), settings.offline);
        let client = Client::new(name, settings);
        let cached = cache.newest_commit();
        let newest = match offline {
            true => Err(Error::Hub("HF_HUB_OFFLINE forbids a download; unset it".to_owned())),
            // With a cached copy at hand, a busy hub is not worth waiting for.
            false => client.look_up("main", "config.json", cached.is_none()),
        };
        match (newest, cached) {
            (Ok(Lookup::Found(config)), _) => {
                let commit = config.commit.clone();
                let this = Self { client, cache, commit, offline_reason: None };
                this.store("config.json", &config, &mut |_| {})?;
                this.cache.set_newest_commit(&this.commit)?;
                Ok(this)
            }
            (Ok(Lookup::Missing { is_certain: false }), Some(commit)) => {
                let offline_reason = Some("the hub answered 404 Not Found".into());
                Ok(Self { client, cache, commit, offline_reason })
            }
            (Ok(Lookup::Missing { .. }), _) => Err(Error::NotFound(format!(
                "there is no folder {name:?}, and the hub has no model of that name with a \
                 config.json; check the spelling"
            ))),
            (Err(reason), Some(commit)) => {
                Ok(Self { client, cache, commit, offline_reason: Some(reason.to_string()) })
            }
            (Err(reason), None) => Err(Error::Hub(format!(
                "the model {name:?} is not a folder and not in the cache, and {reason}"
            ))),
        }
    }

    pub(super) fn commit(&self) -> &str {
        &self.commit
    }

    pub(super) fn offline_reason(&self) -> Option<&str> {
        self.offline_reason.as_deref()
    }

    /// The file's place in the cache, or `None` if there is no such file.
    pub(super) fn file(
        &self,
        file: &str,
        progress: &mut dyn FnMut(Download<'_>),
    ) -> Result<Option<PathBuf>> {
        let path = self.cache.snapshot(&self.commit, file);
        if path.is_file() {
            return Ok(Some(path));
        }
        if self.offline_reason.is_some() || self.cache.is_known_absent(&self.commit, file) {
            return Ok(None);
        }
        match self.client.look_up(&self.commit, file, true)? {
            Lookup::Found(remote) => self.store(file, &remote, progress).map(|()| Some(path)),
            Lookup::Missing { is_certain } => {
                if is_certain {
                    self.cache.note_absent(&self.commit, file);
                }
                Ok(None)
            }
        }
    }

    fn store(
        &self,
        file: &str,
        remote: &Remote,
        progress: &mut dyn FnMut(Download<'_>),
    ) -> Result<()> {
        let snapshot = self.cache.snapshot(&self.commit, file);
        if snapshot.is_file() {
            return Ok(());
        }
        self.cache.store(&remote.etag, &snapshot, |partial, path| {
            let mut report = |done| progress(Download { file, done, total: remote.size });
            self.client.download(remote, partial, path, &mut report).map_err(|error| match error {
                Error::Hub(cause) => Error::Hub(format!(
                    "the download of {file:?} failed: {cause}; a new run resumes it"
                )),
                other => other,
            })
        })
    }
}
