//! Checks, before any long work, on the files that a command will write.

use std::path::{Component, Path, PathBuf};

use kvferry_files::check_writable;

use crate::failure::Failure;

/// Refuses outputs that cannot be written, or that would replace an input or each other.
pub(crate) fn check(outputs: &[&Path], inputs: &[PathBuf]) -> Result<(), Failure> {
    let inputs: Vec<_> = inputs.iter().map(|input| resolve(input)).collect();
    let mut taken = Vec::new();
    // Pipes and devices are written to, not replaced.
    for output in outputs.iter().filter(|output| output.is_file() || !output.exists()) {
        let (file, name) = (resolve(output), output.display());
        if inputs.contains(&file) {
            return Err(Failure::usage(format_args!(
                "{name} is an input, and the results would overwrite it; choose another path"
            )));
        }
        if taken.contains(&file) {
            return Err(Failure::usage(format_args!(
                "{name} would be written twice; give each output its own path"
            )));
        }
        taken.push(file);
    }
    Ok(outputs.iter().try_for_each(|output| check_writable(output))?)
}

/// The file that `path` leads to, through links and `..`, whether or not it exists yet.
fn resolve(path: &Path) -> PathBuf {
    let start = std::env::current_dir().unwrap_or_default();
    path.components().fold(start, |mut resolved, part| {
        if part == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(part);
        }
        resolved.canonicalize().unwrap_or(resolved)
    })
}
