//! The ways to hand in text.

use std::fs::File;

use serde_json::json;

use crate::fixture::{Folder, measurements, number, succeed, text};

#[test]
fn a_text_gives_the_same_profile_however_it_was_saved() {
    let folder = Folder::new();
    let clean = measurements(folder.profile("").0);
    let windows = format!("\u{FEFF}{}", text(0).replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let record = format!("\u{FEFF}\r\n{}\r\n\r\n", json!({"id": 1, "Text": text(0)}));
    for saved in [windows.into_bytes(), utf16, record.into_bytes()] {
        folder.write("saved", saved);
        assert_eq!(measurements(folder.profile("--text saved").0), clean);
        succeed(
            folder.profile_command("--text -").stdin(File::open(folder.path("saved")).unwrap()),
        );
        assert_eq!(measurements(folder.json("out.json")), clean);
    }
}

#[test]
fn several_texts_give_an_interval_over_their_means() {
    let folder = Folder::new();
    folder.write("other.txt", text(1));
    let alone = ["text.txt", "other.txt"].map(|name| folder.profile(&format!("--text {name}")).0);
    let (both, _) = folder.profile("--text text.txt other.txt --rows rows.csv");

    let [a, b] = alone.each_ref().map(|profile| number(&profile["overall"]["top1"]["mean"]));
    let (centre, margin) = ((a + b) / 2.0, 12.706_204_736 * (a - b).abs() / 2.0);
    let interval = &both["overall_mean_ci95"]["top1"];
    for (actual, expected) in [
        (&both["by_text"][1]["mean"]["top1"], b),
        (&both["overall"]["top1"]["mean"], centre),
        (&interval["low"], centre - margin),
        (&interval["high"], centre + margin),
    ] {
        assert!((number(actual) - expected).abs() < 1e-9, "{actual} is not {expected}");
    }
    let rows = folder.read("rows.csv");
    assert!(rows.lines().next().unwrap().ends_with(",text") && rows.ends_with(",1\n"));
}

#[test]
fn short_and_repeated_records_are_left_out_with_a_note() {
    let folder = Folder::new();
    let records = [text(1), "short".into(), text(2), text(1)];
    folder.write("set.jsonl", records.map(|text| format!("{}\n", json!({"text": text}))).concat());
    let (profile, notes) = folder.profile("--text set.jsonl");
    let names: Vec<_> =
        profile["by_text"].as_array().unwrap().iter().map(|it| &it["name"]).collect();
    assert_eq!(names, ["set.jsonl, record 1", "set.jsonl, record 3"]);
    assert!(notes.contains("left out 1 of the 4 records") && notes.contains("repeat"), "{notes}");
}

#[test]
fn passages_are_consecutive() {
    let folder = Folder::new();
    folder.write("rest.txt", &text(0)[400..]);
    let (rest, _) = folder.profile("--text rest.txt");
    let (cut, _) = folder.profile("--passages 3");
    assert_eq!(cut["by_text"][2]["token_ids_sha256_u32le"], rest["token_ids_sha256_u32le"]);
}

#[test]
fn chat_puts_text_and_conversations_through_the_template() {
    let folder = Folder::new();
    let turns = json!([{"role": "system", "content": "s"}, {"role": "user", "content": text(0)}]);
    folder.write("chat.jsonl", json!({"messages": turns}).to_string());
    for (file, start) in [("text.txt", "<user>"), ("chat.jsonl", "<system>s<user>")] {
        let (profile, _) = folder.profile(&format!("--chat --text {file}"));
        let expected = format!("{start}{}", text(0));
        assert_eq!(profile["token_ids_first16"], json!(expected.as_bytes()[..16]));
    }
}

#[test]
fn json_without_a_text_field_is_profiled_as_it_stands_with_a_note() {
    let folder = Folder::new();
    folder.write("data", json!({"body": text(0)}).to_string());
    let (profile, notes) = folder.profile("--text data");
    assert_eq!(profile["token_ids_first16"][0], b'{');
    assert!(notes.contains("starts like JSON"), "{notes}");
}

#[test]
fn data_sets_give_the_tokens_of_their_text() {
    let (folder, body) = (Folder::new(), text(0));
    let turns = json!([{"from": "human", "value": "hi"}, {"from": "gpt", "value": body}]);
    let calling = json!([{"role": "assistant", "content": null, "tool_calls": [{"name": "f"}]}, {"role": "user", "content": body}]);
    let template = "{{ tools | length if tools }}{% for m in messages %}<{{ m.role }}{{ m.tool_calls[0].name if m.tool_calls }}>{{ m.content }}{% endfor %}";
    folder.write("model/chat_template.jinja", template);
    for (file, content, flags, start) in [
        ("a.json", json!([{"id": 1, "conversations": turns}]).to_string(), "", "hi\n\n"),
        ("a.json", json!([{"conversations": turns}]).to_string(), "--chat", "<user>hi<assistant>"),
        (
            "a.jsonl",
            json!({"messages": calling, "tools": [{}]}).to_string(),
            "--chat",
            "1<assistantf><user>",
        ),
        ("a.jsonl", json!({"input": "why?", "context": body}).to_string(), "", ""),
        (
            "a",
            json!({"data": [{"meta": {"Body": body}}]}).to_string(),
            "--text-field meta.body",
            "",
        ),
        ("a.csv", format!("\u{feff}id;Body\r\n\r\n1;\"{body}\"\r\n"), "--text-field body", ""),
    ] {
        folder.write(file, content);
        folder.write("expected.txt", format!("{start}{body}"));
        for command in ["profile", "sparse --no-codes --keep 1 --policy window"] {
            let tokens = |text: &str| {
                succeed(&mut folder.command(&format!(
                    "{command} --model model --ctx 99 --out out.json --text {text}"
                )));
                folder.json("out.json")["token_ids_sha256_u32le"].take()
            };
            assert_eq!(
                tokens(&format!("{file} {flags}")),
                tokens("expected.txt"),
                "{command} {file} {flags}"
            );
        }
    }
    let (_, notes) = folder.profile("--text a.csv");
    assert!(notes.contains(r#"["id", "Body"]"#) && notes.contains("--text-field"), "{notes}");
}

#[test]
fn whole_records_are_each_profiled_at_their_own_length() {
    let folder = Folder::new();
    folder.write(
        "set.jsonl",
        [90, 3, 300].map(|end| format!("{}\n", json!({"text": text(0)[..end]}))).concat(),
    );
    succeed(
        &mut folder
            .command("profile --model model --text set.jsonl --whole-records --out whole.json"),
    );
    let whole = folder.json("whole.json");
    for (at, ctx) in [90, 300].into_iter().enumerate() {
        let (own, alone) = (&whole["by_text"][at], folder.profile(&format!("--ctx {ctx}")).0);
        assert_eq!(own["tokens"], ctx);
        assert!(
            (number(&own["mean"]["f90"]) - number(&alone["overall"]["f90"]["mean"])).abs() < 1e-9
        );
    }
}
