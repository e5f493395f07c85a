//! `kvferry measure`, from a model to a report.

use kvferry_results::{Content, Document};

use crate::fixture::{Folder, LAYERS, succeed};
use crate::refusals::{assert_refused, without_weights};

#[test]
fn one_command_writes_the_profile_the_timings_and_the_page() {
    let folder = Folder::new();
    let output = succeed(&mut folder.command("measure --model model --out new/results"));
    let tables = String::from_utf8(output.stdout).unwrap();
    assert!(["f90", "tcp", "shm"].iter().all(|word| tables.contains(word)), "{tables}");

    let profile = folder.json("new/results/attention.json");
    assert_eq!(profile["ctx"], 2048);
    assert_eq!(profile["corpus"], "the built-in text, first tokens");

    for (file, transport) in [("transfer.json", "tcp"), ("transfer-shm.json", "shm")] {
        let document = Document::read(&folder.path("new/results").join(file)).unwrap();
        let Content::Transfer(result) = document.content else { panic!("{file} is a profile") };
        // Reading warns of a summary that does not follow from the rows.
        assert_eq!(document.warnings, [""; 0]);
        assert!(result.summary.len() > 2 && result.rows.len() == 5 * result.summary.len());
        for row in &result.rows {
            // K and V of two heads of 16 two-byte elements.
            assert_eq!(row.total_bytes, row.input_tokens_est * LAYERS as u64 * 2 * 2 * 16 * 2);
            assert_eq!(row.transport.as_deref(), Some(transport));
        }
    }
    let page = folder.read("new/results/report.html");
    assert!(["<figure", "attention.json", "transfer.json"].iter().all(|part| page.contains(part)));
    // Each file's rows are numbered from 0.
    let rows = folder.json("new/results/transfer-shm.json")["rows"].as_array().unwrap().len();
    assert!(page.contains(&format!("row {}", rows - 1)) && !page.contains(&format!("row {rows}")));
    assert_eq!(folder.path("new/results").read_dir().unwrap().count(), 4);
}

#[test]
fn measure_refuses_before_the_weights_are_needed() {
    let folder = without_weights();
    folder.write("report.html", "a text");
    for (flags, status, cause) in [
        ("--out text.txt", 1, "is a file, not a folder"),
        ("--out . --text report.html", 2, "is an input"),
        ("--out results --text text.txt --ctx 4000", 1, "too short"),
    ] {
        let mut command = folder.command(&format!("measure --model model {flags}"));
        assert_refused(&mut command, status, cause);
    }
}
