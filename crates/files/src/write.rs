//! Writing results so that a failure never costs the file that was there before.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use tempfile::NamedTempFile;

/// A result could not be written.
#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {source}; choose another path", path.display())]
pub struct WriteError {
    path: PathBuf,
    source: io::Error,
}

/// Fails now if [`write_atomically`] would fail later for want of a folder or of permission.
///
/// Creates missing folders, and leaves an existing file as it is.
pub fn check_writable(path: &Path) -> Result<(), WriteError> {
    Destination::open(path).map(drop).map_err(|source| WriteError { path: path.into(), source })
}

/// Gives `path` what `fill` writes, whole or not at all. Creates missing folders.
pub fn write_atomically(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), WriteError> {
    Destination::open(path)
        .and_then(|destination| destination.write(fill))
        .map_err(|source| WriteError { path: path.into(), source })
}

/// Writes `value` to `path` as indented JSON, whole or not at all.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<(), WriteError> {
    write_atomically(path, |out| {
        serde_json::to_writer_pretty(&mut *out, value)?;
        out.write_all(b"\n")
    })
}

enum Destination {
    /// A draft beside the target, which replaces it once complete.
    Replace { draft: NamedTempFile, target: PathBuf },
    /// A pipe or a device such as `/dev/stdout`, which a rename would destroy.
    Stream(PathBuf),
}

impl Destination {
    fn open(path: &Path) -> io::Result<Self> {
        let existing = fs::metadata(path).ok();
        let names_a_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        if names_a_folder || existing.as_ref().is_some_and(fs::Metadata::is_dir) {
            return Err(io::Error::other("it is a folder, and a file name is needed"));
        }
        if existing.as_ref().is_some_and(|found| !found.is_file()) {
            return Ok(Self::Stream(path.into()));
        }
        // A symbolic link stays one: the file that it points to is replaced.
        let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = target.parent().unwrap_or(Path::new("/"));
        if folder.ancestors().any(Path::is_file) {
            return Err(io::Error::other("a part of the path is a file, not a folder"));
        }
        fs::create_dir_all(folder)?;
        // `File::create_new` honours the umask, where a temporary file's default mode is 0600.
        let draft = tempfile::Builder::new()
            .prefix(".kvferry-")
            .make_in(folder, |name| File::create_new(name))?;
        if let Some(found) = existing {
            draft.as_file().set_permissions(found.permissions())?;
        }
        Ok(Self::Replace { draft, target })
    }

    fn write(self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        let buffered = |file: &File| {
            let mut out = BufWriter::new(file);
            fill(&mut out)?;
            out.flush()
        };
        match self {
            Self::Stream(path) => buffered(&File::options().write(true).open(path)?),
            Self::Replace { draft, target } => {
                buffered(draft.as_file())?;
                draft.as_file().sync_all()?;
                draft.persist(target)?;
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_keeps_the_old_file_and_leaves_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("result.json");
        write_json(&path, &1).unwrap();
        let failed = write_atomically(&path, |out| {
            out.write_all(b"half")?;
            Err(io::Error::other("disk full"))
        });
        assert!(failed.unwrap_err().to_string().contains("result.json: disk full"));
        assert_eq!(fs::read_to_string(&path).unwrap(), "1\n");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn the_early_check_makes_folders_but_no_file() {
        let folder = tempfile::tempdir().unwrap();
        check_writable(&folder.path().join("a/b/result.json")).unwrap();
        assert_eq!(fs::read_dir(folder.path().join("a/b")).unwrap().count(), 0);
    }

    #[test]
    fn the_early_check_refuses_a_folder_and_a_path_through_a_file() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        fs::write(&file, "").unwrap();
        let refusal = |path: &Path| check_writable(path).unwrap_err().to_string();
        assert!(refusal(folder.path()).contains("it is a folder"));
        assert!(refusal(&file.join("deep/result.json")).contains("is a file, not a folder"));
    }

    #[cfg(unix)]
    #[test]
    fn a_symbolic_link_is_written_through() {
        let folder = tempfile::tempdir().unwrap();
        let (file, link) = (folder.path().join("file"), folder.path().join("link"));
        fs::write(&file, "old").unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();
        write_json(&link, &2).unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read_to_string(&file).unwrap(), "2\n");
    }
}
