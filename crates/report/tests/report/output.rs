//! The four forms of a report: they agree, and a file's text stays text in each.

use kvferry_report::Report;
use kvferry_results::Document;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::{PROFILE, TRANSFER, assert_says, json_of, open};

const HOSTILE: &str = "=1+1;@x</script><img src=x>\u{1b}[2J\u{9b}\u{202e}\r\n-\"";

fn hostile_documents() -> [Document; 3] {
    let quoted = json!(HOSTILE).to_string();
    let profile = PROFILE.replace("\"made-up model\"", &quoted).replace("\"a.txt\"", &quoted);
    let transfer =
        TRANSFER.replacen("\"req_ids\"", &format!("\"transport\": {quoted}, \"req_ids\""), 6);
    [open(HOSTILE, &profile), open(HOSTILE, &transfer), open("b", &transfer)]
}

fn csv_lines(report: &Report) -> Vec<csv::StringRecord> {
    csv::Reader::from_reader(crate::written(|out| report.write_csv(out)).as_bytes())
        .records()
        .map(Result::unwrap)
        .collect()
}

#[test]
fn nothing_printed_can_steer_a_terminal() {
    let documents = hostile_documents();
    let report = Report::new(&documents, None);
    for printed in [
        report.text(),
        crate::written(|out| report.write_json(out)),
        crate::written(|out| report.write_csv(out)),
    ] {
        assert!(printed.contains("img src=x"));
        assert!(!printed.contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']));
    }
    assert_eq!(json_of(&documents)["files"][0]["model"], HOSTILE);
}

#[test]
fn the_page_gains_no_element_from_a_file() {
    let page = Report::new(&hostile_documents(), None).html();
    assert!(page.contains("&lt;/script&gt;&lt;img src=x&gt;") && !page.contains("<img src=x"));
}

#[test]
fn no_csv_cell_starts_a_formula() {
    let lines = csv_lines(&Report::new(&hostile_documents(), None));
    assert!(lines[0][0].starts_with("'=1+1;'@x"));
    for cell in lines.iter().flatten().flat_map(|cell| cell.split(';')) {
        assert!(!cell.starts_with(['=', '+', '-', '@']) || cell.parse::<f64>().is_ok(), "{cell}");
    }
}

#[test]
fn csv_json_and_tables_give_the_same_figures() {
    let documents = [open("t", TRANSFER), open("p", PROFILE)];
    let (report, json) = (Report::new(&documents, None), json_of(&documents));
    let lines = csv_lines(&report);
    for (place, pointer) in [
        (["t", "sizes", "512", "total_s.median"], "/files/0/series/0/sizes/1/total_s/median"),
        (["t", "fit", "", "gb_per_s"], "/files/0/series/0/fit/gb_per_s"),
        (["t", "summary", "16", "rx_total_ms_mean"], "/files/0/summary/0/rx_total_ms_mean"),
        (["p", "by_layer", "2", "f99.p90"], "/files/1/by_layer/2/f99/p90"),
    ] {
        let line = lines.iter().find(|line| [&line[0], &line[3], &line[4], &line[5]] == place);
        assert_eq!(line.unwrap()[6], json.pointer(pointer).unwrap().to_string());
    }
    assert_says(&report.text(), &["512 48 MiB 4 0.70 10.10 0.30 11.10 11.10 11.13 4.99"]);
}

#[test]
fn tables_line_up_when_names_hold_wide_characters() {
    let text = Report::new(&[open("p", &PROFILE.replace("a.txt", "日本語"))], None).text();
    assert!(
        text.contains("\n  日本語      9.0%") && text.contains("\n  b.txt      10.0%"),
        "{text}"
    );
}

fn extreme() -> impl Strategy<Value = f64> {
    prop::sample::select(vec![0.0, 5e-324, 1e-9, 1e-3, 1.0, 1e9, 1.7e308, -1.7e308, f64::NAN])
}

fn extreme_row() -> impl Strategy<Value = Value> {
    let size = || prop::sample::select(vec![0u64, 1, 1 << 20, 1 << 53]);
    (size(), size(), [extreme(), extreme(), extreme(), extreme()]).prop_map(
        |(tokens, bytes, [wire, rest, ask, send])| {
            json!({
                "input_tokens_est": tokens, "total_bytes": bytes,
                "pure_transfer_s": wire.abs(), "rx_total_s": wire.abs() + rest.abs(),
                "rx_t_start_unix": ask, "send_t_start_unix": send,
            })
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_file_that_opens_is_reported_without_nan(rows in prop::collection::vec(extreme_row(), 1..12)) {
        let opened = Document::parse("x", json!(rows).to_string().into_bytes());
        prop_assume!(opened.is_ok());
        let documents = [open("t", TRANSFER), opened.unwrap()];
        let report = Report::new(&documents, Some(0.1));
        let text = report.text();
        prop_assert!(!text.contains("NaN") && !text.contains("inf"), "{text}");
        prop_assert!(serde_json::from_str::<Value>(&crate::written(|out| report.write_json(out))).is_ok());
    }
}
