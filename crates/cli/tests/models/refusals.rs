//! Bad input gets a message that names the cause, and costs no file.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::fixture::Folder;

/// A model without weights, so that any refusal is known to come before they are needed.
pub fn without_weights() -> Folder {
    let folder = Folder::new();
    fs::remove_file(folder.path("model/model.safetensors")).unwrap();
    folder
}

#[track_caller]
pub fn assert_refused(command: &mut Command, status: i32, cause: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(message.contains(cause), "{command:?}: {message}");
    assert_eq!((output.status.code(), output.stdout.len()), (Some(status), 0), "{message}");
}

#[test]
fn mistakes_are_refused_before_the_weights_are_needed() {
    let folder = without_weights();
    folder.write("out.json", "an earlier result");
    folder.write("empty.txt", "");
    folder.write("latin1.txt", b"one\ncaf\xE9 noir");
    folder.write("broken.jsonl", "{\"text\": \"a\"}\n{\"text\": b}\n");
    folder.write("chat.jsonl", r#"{"messages": [{"role": "user", "content": "hello"}]}"#);
    for (flags, status, cause) in [
        ("--ctx 7", 2, "--ctx must be from 8"),
        ("--ctx 99999999999", 2, "--ctx must be from 8"),
        ("--queries 0", 2, "--queries must be at least 1"),
        ("--chunk 0", 2, "--chunk must be at least 1"),
        ("--threads 0", 2, "--threads must be from 1"),
        ("--text - -", 2, "stdin can be read only once"),
        ("--chat --passages 2", 2, "only one of"),
        ("--out new/../text.txt", 2, "is an input"),
        ("--out model/config.json", 2, "is an input"),
        ("--rows ./out.json", 2, "written twice"),
        ("--out text.txt/out.json", 1, "cannot write text.txt/out.json"),
        ("--rows model", 1, "it is a folder"),
        ("--model ./nowhere/at/all", 1, "neither a folder nor a hub name"),
        ("--text missing.txt", 1, "cannot read missing.txt"),
        ("--text empty.txt", 1, "empty.txt has 0 tokens"),
        ("--text latin1.txt", 1, "line 2 is not valid UTF-8"),
        ("--text broken.jsonl", 1, "line 2"),
        ("--text chat.jsonl", 1, "pass --chat"),
        ("--ctx 3001", 1, "has 3000 tokens, too short for --ctx 3001"),
        ("--passages 18446744073709551615", 1, "too short for"),
        ("--ctx 4097", 1, "beyond the 4096 positions"),
        ("", 1, "model.safetensors"),
    ] {
        assert_refused(&mut folder.profile_command(flags), status, cause);
    }
    assert_eq!(folder.read("out.json"), "an earlier result");
}

#[cfg(unix)]
#[test]
fn a_link_to_an_input_is_not_overwritten() {
    let folder = without_weights();
    std::os::unix::fs::symlink("text.txt", folder.path("link")).unwrap();
    assert_refused(&mut folder.profile_command("--rows link"), 2, "link is an input");
}

#[test]
fn an_unsupported_architecture_is_named() {
    let folder = without_weights();
    folder.configure("model_type", json!("gpt2"));
    assert_refused(&mut folder.profile_command(""), 1, "gpt2");
}

#[cfg(target_os = "linux")]
#[test]
fn a_model_too_large_for_the_memory_is_refused() {
    let folder = without_weights();
    folder.configure("hidden_size", json!(1 << 20));
    folder.configure("intermediate_size", json!(1 << 20));
    assert_refused(&mut folder.profile_command(""), 1, "MiB of memory");
}

#[test]
fn scores_that_overflow_name_their_layer() {
    let folder = Folder::with_query_gain(1e37);
    assert_refused(&mut folder.profile_command("--precision f32"), 1, "layer 0");
    assert!(!folder.path("out.json").exists());
}
