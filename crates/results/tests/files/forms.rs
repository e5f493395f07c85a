//! A file as people save it reads as the clean one does.

use kvferry_results::transfer::{TransferResult, TransferRow};
use kvferry_results::{Content, Document};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::{PROFILE, TRANSFER, edited, open, transfer};

#[test]
fn encodings_and_line_ends_change_nothing() {
    for sample in [TRANSFER, PROFILE] {
        let text = sample.replace("made-up", "mäde 🦀");
        let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let mut forms = vec![marked.clone().into_bytes()];
        forms.push(marked.encode_utf16().flat_map(u16::to_le_bytes).collect());
        forms.push(marked.encode_utf16().flat_map(u16::to_be_bytes).collect());
        forms.into_iter().for_each(|form| assert_eq!(open(form), open(text.clone())));
    }
}

#[test]
fn rows_alone_and_one_row_a_line_give_the_same_rows() {
    let rows = serde_json::from_str::<Value>(TRANSFER).unwrap()["rows"].take();
    let lines: String = rows.as_array().unwrap().iter().map(|row| format!("{row}\r\n\n")).collect();
    for form in [rows.to_string(), lines] {
        assert_eq!(transfer(open(form)).rows, transfer(open(TRANSFER)).rows);
    }
}

#[test]
fn reordered_and_extra_keys_and_other_spellings_of_numbers_change_nothing() {
    for sample in [TRANSFER, PROFILE] {
        let shuffled = edited(sample, |file| {
            file["extra"] = json!({ "rows": [1] });
            file.sort_all_objects();
        });
        assert_eq!(open(shuffled), open(sample));
    }
    let respelled = TRANSFER.replace(": 512,", ": 512.0,").replace(": 16,", r#": "16","#);
    assert_eq!(open(respelled), open(TRANSFER));
    let hidden = |text| TRANSFER.replace("\"req_ids", &format!("\"hidden_s\": {text}, \"req_ids"));
    assert_eq!(open(hidden("\"0.001\"")), open(hidden("0.001")));
    assert_eq!(open(PROFILE.replace(": 512,", ": 512.0,")), open(PROFILE));
}

#[test]
fn a_row_with_pythons_nan_is_left_out_and_named() {
    for word in ["NaN", "Infinity", "-Infinity", "null"] {
        let text = edited(TRANSFER, |file| {
            file["machine"] = json!("a \"NaN\" Infinity");
            file["rows"][5]["pure_transfer_s"] = json!("?");
        });
        let document = open(text.replace("\"?\"", word));
        assert!(document.warnings[0].starts_with("`rows[5]` lacks"), "{:?}", document.warnings);
        let result = transfer(document);
        assert_eq!(result.summary.iter().map(|size| size.n).collect::<Vec<_>>(), [4, 3, 4]);
        assert_eq!(result.machine.unwrap(), "a \"NaN\" Infinity");
    }
}

#[test]
fn integers_beyond_64_bits_are_read_as_floats() {
    let with = |sample, number: &str| {
        let text = edited(sample, |file| {
            file["run_id"] = json!("?");
            if sample == TRANSFER {
                file["notes"] = json!(["?"]);
                file["summary"] = json!([{"run_id": "?"}]);
                file["rows"][0]["req_ids"] = json!(["?"]);
                file["rows"][0]["clock_offset_s"] = json!("?");
            }
        });
        open(text.replace("\"?\"", number))
    };
    for sample in [TRANSFER, PROFILE] {
        for integer in [1 << 64, u128::MAX] {
            assert_eq!(with(sample, &integer.to_string()), with(sample, &format!("{integer}.0")));
        }
    }
}

#[test]
fn a_profile_with_nan_opens_and_names_the_gap() {
    let text = edited(PROFILE, |file| file["by_layer"]["2"]["f90"]["mean"] = json!("?"));
    let document = open(text.replace("\"?\"", "NaN"));
    assert!(document.warnings[0].starts_with("`by_layer.2.f90` lacks a value"));
    let Content::Profile(profile) = document.content else { panic!("not a profile") };
    assert!(profile.by_layer[&2]["f90"].mean.is_nan());
}

fn any_row() -> impl Strategy<Value = TransferRow> {
    let label = proptest::option::of("[a-c]");
    (1..5u64, 1e-6..10.0, 0.0..1.0, label, ".*").prop_map(|(pages, wire, rest, transport, id)| {
        TransferRow {
            input_tokens_est: pages * 16,
            total_bytes: pages << 20,
            pure_transfer_s: wire,
            rx_total_s: wire + rest,
            rx_overhead_s: rest,
            req_ids: vec![id, "NaN\\".into()],
            transport,
            queue_s: Some(rest / 2.0),
            ..TransferRow::default()
        }
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn what_is_written_reads_back_without_a_warning(rows in prop::collection::vec(any_row(), 1..20)) {
        let result = TransferResult::new(rows);
        let read = open(serde_json::to_vec(&result).unwrap());
        prop_assert_eq!(read, Document::new("x.json", Content::Transfer(result)));
    }

    #[test]
    fn a_file_cut_anywhere_is_called_truncated(cut in 1..TRANSFER.trim_end().len()) {
        let error = Document::parse("x.json", TRANSFER[..cut].into()).unwrap_err().to_string();
        prop_assert!(error.contains("truncated"), "{error}");
    }

    #[test]
    fn a_damaged_file_is_read_or_refused_by_name(at in 0..PROFILE.len(), byte: u8) {
        let mut bytes = PROFILE.as_bytes().to_vec();
        bytes[at] = byte;
        if let Err(error) = Document::parse("x.json", bytes) {
            prop_assert!(error.to_string().starts_with("x.json: "));
        }
    }
}
