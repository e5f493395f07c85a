//! Writing results so that a failure never costs the file that was there before.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use serde::Serialize;

use crate::signals::uninterrupted;

/// A result could not be written.
#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {source}; {}choose another path", path.display(), remedy(source))]
pub struct WriteError {
    path: PathBuf,
    source: io::Error,
}

fn remedy(cause: &io::Error) -> &'static str {
    use io::ErrorKind::{QuotaExceeded, StorageFull};
    if matches!(cause.kind(), StorageFull | QuotaExceeded) { "free some space, or " } else { "" }
}

/// Fails now if [`write_atomically`] would fail later because a folder or a permission is missing.
///
/// Creates missing folders, and leaves an existing file as it is.
pub fn check_writable(path: &Path) -> Result<(), WriteError> {
    let try_out = |target| uninterrupted(|| AtomicWriteFile::open(target)?.discard());
    (replaceable(path).and_then(|target| target.map_or(Ok(()), try_out)))
        .map_err(|source| WriteError { path: path.into(), source })
}

/// Gives `path` what `fill` writes, whole or not at all. Creates missing folders.
pub fn write_atomically(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), WriteError> {
    let buffered = |file: &File| {
        let mut out = BufWriter::new(file);
        fill(&mut out)?;
        out.flush()
    };
    let write = |target| match target {
        None => buffered(&File::options().write(true).open(path)?),
        // Where the file system allows, the draft has no name, and even SIGKILL leaves nothing.
        Some(target) => uninterrupted(|| {
            let draft = AtomicWriteFile::open(target)?;
            buffered(draft.as_file())?;
            draft.commit()
        }),
    };
    replaceable(path).and_then(write).map_err(|source| WriteError { path: path.into(), source })
}

/// Writes `value` to `path` as indented JSON, whole or not at all.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<(), WriteError> {
    write_atomically(path, |out| {
        serde_json::to_writer_pretty(&mut *out, value)?;
        out.write_all(b"\n")
    })
}

/// The file to replace, whose folder now exists. `None` stands for a pipe or a device such as
/// `/dev/stdout`, which a rename would destroy.
fn replaceable(path: &Path) -> io::Result<Option<PathBuf>> {
    if path.as_os_str().as_encoded_bytes().ends_with(b"/") || path.is_dir() {
        return Err(io::Error::other("it is a folder, and a file name is needed"));
    }
    if path.exists() && !path.is_file() {
        return Ok(None);
    }
    // A symbolic link stays one: the file that it points to is replaced.
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    // The draft's name is 8 bytes longer, and Linux allows 255.
    if target.file_name().is_some_and(|name| name.len() > 247) {
        return Err(io::Error::other("its name is longer than 247 bytes"));
    }
    let folder = target.parent().unwrap_or(Path::new("/"));
    if folder.ancestors().any(Path::is_file) {
        return Err(io::Error::other("a part of the path is a file, not a folder"));
    }
    fs::create_dir_all(folder)?;
    Ok(Some(target))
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
    fn a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode() {
        use std::os::unix::fs::PermissionsExt;
        let folder = tempfile::tempdir().unwrap();
        let [plain, path] = ["plain", "result"].map(|name| folder.path().join(name));
        let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        fs::write(&plain, "").unwrap();
        write_json(&path, &1).unwrap();
        assert_eq!(mode(&path), mode(&plain));
        fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
        write_json(&path, &2).unwrap();
        assert_eq!(mode(&path), 0o640);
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
