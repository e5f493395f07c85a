//! One repository's part of the hub cache, in the layout that `huggingface_hub` shares.
//!
//! `blobs/ETAG` holds a file's bytes, `snapshots/COMMIT/FILE` links to it, `refs/main` names the
//! newest commit seen, and `.no_exist/COMMIT/FILE` records that the hub has no such file.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use hf_hub::{CacheRepo, Repo};

use crate::{Error, Result};

const WRITE: &str = "write to the model cache (HF_HOME moves it) at";

#[derive(Debug)]
pub(super) struct Cache {
    layout: CacheRepo,
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn new(root: &Path, repository: &str) -> Self {
        let repository = Repo::model(repository.into());
        let name = repository.folder_name();
        Self {
            layout: hf_hub::Cache::new(root.into()).repo(repository),
            folder: root.join(&name),
            locks: root.join(".locks").join(name),
        }
    }

    pub(super) fn newest_commit(&self) -> Option<String> {
        // `CacheRepo::get` would miss a reference that an editor ended with a line break.
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| !commit.is_empty())
    }

    pub(super) fn set_newest_commit(&self, commit: &str) -> Result<()> {
        if self.newest_commit().as_deref() == Some(commit) {
            return Ok(());
        }
        self.layout.create_ref(commit).map_err(write_error(&self.folder))
    }

    pub(super) fn snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.layout.pointer_path(commit).join(file)
    }

    pub(super) fn is_known_absent(&self, commit: &str, file: &str) -> bool {
        self.absence_marker(commit, file).exists()
    }

    /// Only saves a later request, so a read-only cache is no error.
    pub(super) fn note_absent(&self, commit: &str, file: &str) {
        let marker = self.absence_marker(commit, file);
        if create_parent(&marker).is_ok() {
            let _ = File::create(marker);
        }
    }

    /// Makes `snapshot` point at the blob `etag`. If that is missing, `download` completes it in
    /// a file that keeps whatever an interrupted download left.
    pub(super) fn store(
        &self,
        etag: &str,
        snapshot: &Path,
        download: impl FnOnce(&mut File, &Path) -> Result<()>,
    ) -> Result<()> {
        let _lock = self.lock(etag)?;
        let blob = self.folder.join("blobs").join(etag);
        if !blob.is_file() {
            let partial = blob.with_file_name(format!("{etag}.incomplete"));
            let mut file = open_to_append(&partial)?;
            download(&mut file, &partial)?;
            file.sync_all()
                .and_then(|()| fs::rename(&partial, &blob))
                .map_err(write_error(&blob))?;
        }
        create_parent(snapshot)?;
        let depth = snapshot.components().count() - self.folder.components().count() - 1;
        let target = Path::new(&"../".repeat(depth)).join("blobs").join(etag);
        match std::os::unix::fs::symlink(target, snapshot) {
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists => {
                // Some file systems have no links.
                fs::rename(blob, snapshot).map_err(write_error(snapshot))
            }
            _ => Ok(()),
        }
    }

    fn absence_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    fn lock(&self, name: &str) -> Result<File> {
        let path = self.locks.join(format!("{name}.lock"));
        let file = open_to_append(&path)?;
        file.lock().map_err(Error::io("lock", &path))?;
        Ok(file)
    }
}

pub(super) fn write_error(path: &Path) -> impl FnOnce(std::io::Error) -> Error {
    Error::io(WRITE, path)
}

fn open_to_append(path: &Path) -> Result<File> {
    create_parent(path)?;
    File::options().create(true).append(true).open(path).map_err(write_error(path))
}

fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(write_error(parent)))
}
