//! A broken file is named with the place and the cause.

use kvferry_results::Document;
use serde_json::json;

use crate::{PROFILE, TRANSFER, edited, open, transfer};

#[track_caller]
fn assert_refused(bytes: impl Into<Vec<u8>>, parts: &[&str]) {
    let error = Document::parse("x.json", bytes.into()).unwrap_err().to_string();
    assert!(parts.iter().all(|part| error.contains(part)), "{error}");
}

#[test]
fn files_that_are_no_results() {
    assert_refused(" \n", &["x.json: it is empty"]);
    assert_refused("layer,qhead\n0,0\n", &["does not start with `{` or `[`"]);
    assert_refused(r#"{"hidden_size": 576}"#, &["neither `overall`"]);
    assert_refused(r#"{"summary": []}"#, &["no `rows`"]);
    assert_refused(r#"{"rows": []}"#, &["no rows"]);
    assert_refused(*b"{\n\"machine\": \"caf\xe9\"}", &["line 2 is not valid UTF-8"]);
    assert_refused("[".repeat(100_000), &["line 1"]);
}

#[test]
fn a_newer_format() {
    for sample in [TRANSFER, PROFILE] {
        assert_refused(edited(sample, |file| file["format_version"] = json!(2)), &["upgrade"]);
    }
}

#[test]
fn a_wrong_value_is_placed_by_line_column_and_key() {
    let text = "{\"rows\": [\n{\"rx_total_s\": NaN, \"total_bytes\": true}]}";
    assert_refused(text, &["line 2, column 36, in `rows[0].total_bytes`", "expected a number"]);
    let lacking = TRANSFER.replacen("\"rx_total_s\"", "\"total\"", 1);
    assert_refused(lacking, &["line 4", "`rows[0]`", "missing field `rx_total_s`"]);
}

#[test]
fn a_bad_line_among_rows_is_placed() {
    let row = r#"{"input_tokens_est":1,"total_bytes":8,"pure_transfer_s":1,"rx_total_s":2}"#;
    assert_refused(format!("{row}\n{row}\n{}", &row[..30]), &["line 3", "truncated"]);
    assert_refused(format!("{row}\n{}", row.replace('8', "-8")), &["line 2", "`total_bytes`"]);
}

#[test]
fn impossible_figures() {
    let with_wire = |s: f64| edited(TRANSFER, |file| file["rows"][3]["pure_transfer_s"] = json!(s));
    assert_refused(with_wire(-1.0), &["`rows[3]`", "negative"]);
    assert_refused(with_wire(9.0), &["`rows[3]`", "longer than `rx_total_s`"]);
    let in_percent = edited(PROFILE, |file| file["overall"]["f90"]["mean"] = json!(17));
    assert_refused(in_percent, &["`overall.f90`", "not a share"]);
    let disordered = edited(PROFILE, |file| file["by_layer"]["5"]["n90"]["p10"] = json!(500));
    assert_refused(disordered, &["`by_layer.5.n90`", "not in rising order"]);
}

#[test]
fn contradictions_are_warned_of_and_the_rows_win() {
    let clean = transfer(open(TRANSFER));
    let stale = open(edited(&json!(clean).to_string(), |file| file["summary"][1]["n"] = json!(9)));
    assert!(stale.warnings[0].starts_with("`summary[1].n` is 9, but the rows give 4"));
    assert_eq!(transfer(stale), clean);

    let odd = open(edited(TRANSFER, |file| file["rows"][2]["rx_overhead_s"] = json!(1)));
    assert!(odd.warnings[0].starts_with("`rows[2].rx_overhead_s` is 1.0"));
    let lost_layer = open(edited(PROFILE, |file| file["kv_layers_hf_index"] = json!([0, 2, 5, 7])));
    assert!(lost_layer.warnings[0].starts_with("layer 7 is in only one of"));
}

#[test]
fn a_file_past_the_limit_is_refused_unread() {
    let sparse = tempfile::NamedTempFile::new().unwrap();
    sparse.as_file().set_len(3 << 30).unwrap();
    assert!(Document::read(sparse.path()).unwrap_err().to_string().contains("larger than 2 GiB"));
}
