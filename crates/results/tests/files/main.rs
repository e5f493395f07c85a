//! Result files: the forms that are read, the ones that are refused, and their schemas.

mod forms;
mod refusals;
mod schemas;

use kvferry_results::{Content, Document};
use serde_json::Value;

const TRANSFER: &str = include_str!("../samples/transfer.json");
const PROFILE: &str = include_str!("../samples/profile.json");

fn open(bytes: impl Into<Vec<u8>>) -> Document {
    Document::parse("x.json", bytes.into()).unwrap()
}

/// `sample` after `edit`, as JSON.
fn edited(sample: &str, edit: impl FnOnce(&mut Value)) -> String {
    let mut value = serde_json::from_str(sample).unwrap();
    edit(&mut value);
    format!("{value:#}")
}

fn transfer(document: Document) -> kvferry_results::transfer::TransferResult {
    let Content::Transfer(result) = document.content else { panic!("not a transfer result") };
    result
}

#[test]
#[ignore = "needs ../shared"]
fn shared_summary_of_the_vllm_run_follows_exactly_from_its_rows() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared/seeds/kv_transfer_vllm.json");
    let text = std::fs::read_to_string(path).unwrap();
    let stored: Value = serde_json::from_str(&text).unwrap();
    let written = serde_json::to_value(transfer(open(text))).unwrap();
    assert_eq!(written["summary"], stored["summary"]);
    assert_eq!(written["rows"], stored["rows"]);
}
