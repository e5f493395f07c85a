//! Going on after an interruption.

#![cfg(unix)]

use std::process::Stdio;
use std::time::Duration;

use crate::fixture::{Folder, measurements, text};

const RUN: &str = "--ctx 700 --passages 4";
const CHECKPOINT: &str = "out.json.resume";

/// Kills a run as soon as it has a checkpoint. It cannot finish first, since its rows go to a pipe
/// that nobody reads.
fn interrupt(folder: &Folder) {
    let mut command =
        folder.profile_command(&format!("{RUN} --checkpoint-every 0 --rows /dev/stdout"));
    let mut run = command.stdout(Stdio::piped()).spawn().unwrap();
    while !folder.path(CHECKPOINT).exists() {
        assert_eq!(run.try_wait().unwrap(), None, "the run ended without a checkpoint");
        std::thread::sleep(Duration::from_millis(2));
    }
    run.kill().unwrap();
    run.wait().unwrap();
}

#[test]
fn a_killed_run_resumes_and_gives_the_same_results() {
    let folder = Folder::new();
    let (whole, notes) = folder.profile(&format!("{RUN} --rows whole.csv"));
    assert!(!notes.contains("resum") && !folder.path(CHECKPOINT).exists());

    interrupt(&folder);
    let (resumed, notes) = folder.profile(&format!("{RUN} --rows resumed.csv --threads 1"));
    assert!(notes.contains("resuming from out.json.resume"), "{notes}");
    assert_eq!(measurements(resumed), measurements(whole));
    assert!(folder.read("resumed.csv") == folder.read("whole.csv"));
    assert!(!folder.path(CHECKPOINT).exists());
}

#[test]
fn the_checkpoint_of_another_run_is_neither_used_nor_removed() {
    let folder = Folder::new();
    interrupt(&folder);
    folder.write("other.txt", text(1));
    let starts_afresh = |change: &str| {
        let (_, notes) = folder.profile(&format!("{RUN} {change}"));
        assert!(notes.contains("another model, text or options"), "{change}: {notes}");
        assert!(folder.path(CHECKPOINT).exists());
    };
    ["--text other.txt", "--queries 5", "--weights nf4", "--chunk 100"]
        .into_iter()
        .for_each(starts_afresh);
    folder.configure("rope_theta", 500.into());
    starts_afresh("");
}
