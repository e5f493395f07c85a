//! Weights on disk: layouts that must load, and damage that must be named.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use kvferry_kernels::Precision;
use kvferry_model::{Model, Result};
use proptest::prelude::*;
use serde_json::json;
use tempfile::TempDir;

use crate::fixture::{Fixture, tokens};
use crate::support::{Layer, Recording, assert_refused, open, options, seeded, source};

fn run(model: Result<Model>) -> Result<Vec<Layer>> {
    Ok(Recording::of(&model?, &tokens(9), &[8], &options(Precision::F32, 64))?.layers)
}

fn edited(edit: impl FnOnce(&mut Vec<u8>)) -> TempDir {
    let folder = Fixture::llama().write();
    let path = folder.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    edit(&mut bytes);
    fs::write(path, bytes).unwrap();
    folder
}

fn write_index(folder: &Path, shards: [&str; 2]) {
    let index = json!({"weight_map": {"one": shards[0], "other": shards[1]}});
    fs::write(folder.join("model.safetensors.index.json"), index.to_string()).unwrap();
}

fn sharded() -> TempDir {
    let mut fixture = Fixture::llama();
    let folder = fixture.write();
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    let rest = fixture.tensors.split_off("model.layers.2.mlp");
    fixture.write_weights(&folder.path().join("a.safetensors"));
    Fixture { tensors: rest, ..fixture }.write_weights(&folder.path().join("b.safetensors"));
    write_index(folder.path(), ["a.safetensors", "b.safetensors"]);
    folder
}

#[test]
fn shards_behind_symbolic_links_give_what_one_file_gives() {
    let (original, links) = (sharded(), tempfile::tempdir().unwrap());
    fs::create_dir(links.path().join("files")).unwrap();
    for file in fs::read_dir(original.path()).unwrap().map(Result::unwrap) {
        symlink(file.path(), links.path().join("files").join(file.file_name())).unwrap();
    }
    symlink("files", links.path().join("model")).unwrap();
    let linked = run(open(&links.path().join("model"))).unwrap();
    assert_eq!(linked, run(Fixture::llama().open()).unwrap());
}

#[test]
fn a_missing_shard_is_named() {
    let folder = sharded();
    fs::remove_file(folder.path().join("b.safetensors")).unwrap();
    assert_refused(open(folder.path()), &["b.safetensors", "incomplete"]);
}

#[test]
fn an_index_cannot_point_outside_its_folder() {
    let folder = sharded();
    write_index(folder.path(), ["a.safetensors", "../b.safetensors"]);
    assert_refused(open(folder.path()), &["weight_map", "inside"]);
}

#[test]
fn a_tensor_in_two_shards_is_refused() {
    let folder = sharded();
    Fixture::llama().write_weights(&folder.path().join("b.safetensors"));
    assert_refused(open(folder.path()), &["twice"]);
}

#[test]
fn missing_files_are_named() {
    let folder = Fixture::llama().write();
    assert_refused(source(&folder.path().join("config.json")), &["is a file"]);
    assert_refused(source(&folder.path().join("nowhere")), &["nowhere", "neither a folder"]);
    assert_refused(source(folder.path()).unwrap().tokenizer(), &["tokenizer.json"]);
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    assert_refused(open(folder.path()), &["only safetensors"]);
}

#[test]
fn a_truncated_file_is_named_wherever_it_ends() {
    for length in [0, 5, 100, 20_000] {
        let folder = edited(|bytes| bytes.truncate(length));
        assert_refused(open(folder.path()), &["model.safetensors", "truncated"]);
    }
}

#[test]
fn a_git_lfs_pointer_is_recognised() {
    let folder = edited(|bytes| *bytes = b"version https://git-lfs.github.com/spec/v1\n".to_vec());
    assert_refused(open(folder.path()), &["git lfs pull"]);
}

#[test]
fn an_integer_tensor_is_refused() {
    let folder = edited(|bytes| {
        let dtype = bytes.windows(3).position(|word| word == b"F32").unwrap();
        bytes[dtype] = b'I';
    });
    assert_refused(open(folder.path()), &["embed_tokens.weight", "I32"]);
}

#[test]
fn a_nan_weight_is_named() {
    let folder = edited(|bytes| {
        let middle = bytes.len() / 2;
        bytes[middle..middle + 8].fill(0xff);
    });
    assert_refused(run(open(folder.path())), &["layers.1.", "NaN"]);
}

#[test]
fn weights_that_disagree_with_the_config_are_named() {
    let with = |fields| Fixture::llama().with(fields).open();
    assert_refused(with(json!({"num_hidden_layers": 5})), &["no tensor `layers.4."]);
    assert_refused(with(json!({"num_key_value_heads": 4})), &["k_proj", "[16, 32]", "[32, 32]"]);
    let mut biased = Fixture::llama();
    biased.add(1, "self_attn.q_proj.bias", &[32]);
    assert_refused(biased.open(), &["layers.1.self_attn.q_proj.bias"]);
}

#[test]
fn a_checkpoint_converted_for_mlx_is_refused() {
    let mut converted = Fixture::qwen3_5();
    converted.add(0, "linear_attn.conv1d.weight", &[32, 4, 1]);
    let rename = |(name, shape)| (format!("language_model.{name}"), shape);
    converted.tensors = converted.tensors.into_iter().map(rename).collect();
    assert_refused(converted.open(), &["MLX", "conv1d"]);
    assert_refused(Fixture::llama().with(json!({"quantization": {"bits": 4}})).open(), &["MLX"]);
}

#[test]
fn the_identity_follows_the_config() {
    let folder = Fixture::llama().write();
    let identity = || open(folder.path()).unwrap().identity().to_owned();
    let before = identity();
    assert_eq!(identity(), before);
    let changed = Fixture::llama().with(json!({"rope_theta": 500})).config;
    fs::write(folder.path().join("config.json"), changed.to_string()).unwrap();
    assert_ne!(identity(), before);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_header_is_refused_or_harmless(at in 0_usize..3000, byte in b' '..b'~') {
        let folder = edited(|bytes| bytes[at] = byte);
        if let Ok(layers) = run(open(folder.path())) {
            prop_assert_eq!(layers, run(Fixture::llama().open()).unwrap());
        }
    }
}
