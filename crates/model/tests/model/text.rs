//! Token ids and chat templates.

use std::fs;

use kvferry_model::{Conversation, Source};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::support::{assert_refused, python_output, source};

fn folder_with(file: &str, content: &Value) -> (TempDir, Source) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(file), content.to_string()).unwrap();
    let source = source(folder.path()).unwrap();
    (folder, source)
}

/// Splits at spaces, knows one long word, and was saved with a limit of two tokens.
fn one_word_tokenizer(word: &str, unknown: &str) -> Value {
    json!({
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, word: 1}, "unk_token": unknown},
    })
}

#[test]
fn a_word_cut_by_the_prefix_is_not_mistaken_for_another() {
    let word = "é".repeat(40);
    let (_folder, source) = folder_with("tokenizer.json", &one_word_tokenizer(&word, "?"));
    let (tokenizer, text) = (source.tokenizer().unwrap(), format!("{word} ").repeat(300));
    for count in (0..130).chain([300, 301, usize::MAX]) {
        assert_eq!(tokenizer.first_tokens(&text, count).unwrap(), vec![1; count.min(300)]);
    }
}

#[test]
fn text_far_past_the_wanted_tokens_is_not_tokenised() {
    // Without a token for unknown words, this tokenizer fails on reaching one.
    let (_folder, source) = folder_with("tokenizer.json", &one_word_tokenizer("a", "none"));
    let (tokenizer, text) = (source.tokenizer().unwrap(), "a ".repeat(20_000) + "b");
    assert_eq!(tokenizer.first_tokens(&text, 10).unwrap(), [1; 10]);
    assert_refused(tokenizer.first_tokens(&text, 20_001), &["cannot encode"]);
}

#[test]
fn windows_give_the_tokens_of_the_whole_text() {
    use rand::{SeedableRng, rngs::SmallRng, seq::IndexedRandom};
    let vocab = json!({"?": 0, "a": 1, "b": 2, "▁": 3, "aa": 4, "ab": 5, "aaaa": 6, "▁a": 7, "1": 8, "11": 9});
    let merges = ["a a", "a b", "aa aa", "▁ a", "1 1"];
    let model = json!({"type": "BPE", "vocab": vocab, "merges": merges, "unk_token": "?", "fuse_unk": true});
    // Runs longer than a margin, whose tokens depend on where they start.
    let runs = ["a".repeat(3001), "1".repeat(5000), "é".repeat(2500), " ".repeat(4000)];
    let mut pieces = ["a", "b", " ", "ab ", "é", "11"].repeat(400);
    pieces.extend(runs.iter().map(String::as_str));
    let mut random = SmallRng::seed_from_u64(1);
    let text: String = (0..90_000).map(|_| *pieces.choose(&mut random).unwrap()).collect();
    for pre_tokenizer in [
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false}),
        json!({"type": "Split", "pattern": {"Regex": "1{1,3}| "}, "behavior": "Isolated", "invert": false}),
    ] {
        let file = json!({"model": model, "pre_tokenizer": pre_tokenizer});
        let reference: tokenizers::Tokenizer = file.to_string().parse().unwrap();
        let whole = reference.encode(&*text, false).unwrap();
        let (_folder, source) = folder_with("tokenizer.json", &file);
        let tokenizer = source.tokenizer().unwrap();
        for count in [1, 700, 5000, 60_000, usize::MAX] {
            let ids = tokenizer.first_tokens(&text, count).unwrap();
            assert!(ids == whole.get_ids()[..count.min(whole.len())], "{count}");
        }
    }
}

#[test]
fn a_damaged_tokenizer_is_named() {
    let (_folder, source) = folder_with("tokenizer.json", &json!({"model": 3}));
    assert_refused(source.tokenizer(), &["tokenizer.json", "not a valid tokenizer"]);
}

fn render(settings: &Value) -> kvferry_model::Result<String> {
    let (_folder, source) = folder_with("tokenizer_config.json", settings);
    let messages =
        serde_json::from_value(json!([{"role": "user", "content": "<{{ 1 }}>"}])).unwrap();
    source.chat_template()?.render(&Conversation { messages, ..Default::default() }, false)
}

#[test]
fn the_default_of_several_templates_sees_special_tokens_and_leaves_text_alone() {
    let rendered = render(&json!({
        "bos_token": {"content": "<s>"},
        "chat_template": [
            {"name": "tool_use", "template": "no"},
            {"name": "default", "template": "{{ bos_token }}{{ messages[0].content }}"},
        ],
    }));
    assert_eq!(rendered.unwrap(), "<s><{{ 1 }}>");
}

#[test]
fn a_missing_or_failing_template_is_explained() {
    assert_refused(render(&json!({})), &["no chat template"]);
    let raising = json!({"chat_template": "{{ raise_exception('roles must alternate') }}"});
    assert_refused(render(&raising), &["roles must alternate"]);
}

#[test]
fn a_template_is_told_the_same_date_on_every_day() {
    assert_eq!(
        render(&json!({"chat_template": "{{ strftime_now('%d %b %Y') }}"})).unwrap(),
        "26 Jul 2024"
    );
    assert_refused(render(&json!({"chat_template": "{{ strftime_now('%!') }}"})), &["format"]);
}

#[test]
fn merges_are_never_dropped_and_tokens_of_the_settings_are_added() {
    let vocab = json!({"a": 0, "b": 1, "ab": 2});
    let model = json!({"type": "BPE", "dropout": 0.9, "vocab": vocab, "merges": ["a b"]});
    let (folder, source) = folder_with("tokenizer.json", &json!({"model": model}));
    let settings = json!({"added_tokens_decoder": {"3": {"content": "<x>"}}, "eos_token": "<y>"});
    fs::write(folder.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
    let ids = source.tokenizer().unwrap().first_tokens("ababab<y>ab<x>", 99).unwrap();
    assert_eq!(ids, [2, 2, 2, 4, 2, 3]);
}

type Object = Map<String, Value>;

#[derive(Deserialize)]
struct Expected {
    ids: Vec<(String, Vec<u32>)>,
    chats: Vec<(Vec<Object>, Object, String)>,
}

#[test]
#[ignore = "needs the Python reference environment"]
fn python_ids_and_chats_are_those_of_transformers() {
    for name in ["smollm2", "qwen", "sentencepiece"] {
        let folder = python_output("tokenizer_ids.py").join(name);
        let expected = fs::read(folder.join("expected.json")).unwrap();
        let (expected, source): (Expected, _) =
            (serde_json::from_slice(&expected).unwrap(), source(&folder).unwrap());
        let tokenizer = source.tokenizer().unwrap();
        for (text, ids) in expected.ids {
            for count in [1, 100, 1000, 2048, usize::MAX] {
                let ours = tokenizer.first_tokens(&text, count).unwrap();
                assert!(ours == ids[..count.min(ids.len())], "{name}: {count} ids of {text:.40}");
            }
        }
        for (messages, variables, text) in expected.chats {
            assert_eq!(
                source
                    .chat_template()
                    .unwrap()
                    .render(&Conversation { messages, variables }, true)
                    .unwrap(),
                text
            );
        }
    }
}
