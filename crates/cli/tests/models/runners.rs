//! The choice of a runner, and how every study begins its prompt.

use serde_json::{Value, json};

use crate::fixture::{Folder, succeed, text};
use crate::refusals::{assert_refused, without_weights};

const STUDIES: [&str; 4] = ["profile --ctx 64", "sparse --ctx 64", "handoff --ctx 64", "calibrate"];

#[test]
fn without_python_every_study_says_how_to_get_transformers() {
    let folder = without_weights();
    let refused = |flags: &str, status, cause| {
        for study in STUDIES {
            let words = format!("{study} --model model --text text.txt --out o {flags}");
            assert_refused(&mut folder.command(&words), status, cause);
        }
    };
    refused("--runner transformers", 1, "pip install");
    refused("--device cuda", 1, "pip install");
    refused("--runner native --device cuda", 2, "only on a CPU");
    folder.configure("model_type", json!("gpt2"));
    refused("", 1, "pip install");
    refused("--runner native", 1, "has no native forward pass");
}

/// Its tokenizer puts `^` before every text, and `$` after it.
fn with_bos() -> Folder {
    let folder = Folder::new();
    let mut tokenizer = folder.json("model/tokenizer.json");
    let special = |id| json!({"SpecialToken": {"id": id, "type_id": 0}});
    let single = json!([special("^"), {"Sequence": {"id": "A", "type_id": 0}}, special("$")]);
    let entry = |id: char| json!({"id": id, "ids": [id as u32], "tokens": [id]});
    tokenizer["post_processor"] = json!({
        "type": "TemplateProcessing", "single": single, "pair": single,
        "special_tokens": {"^": entry('^'), "$": entry('$')},
    });
    folder.write("model/tokenizer.json", tokenizer.to_string());
    folder
}

#[test]
fn prompts_begin_with_the_tokenizers_bos_except_in_a_profile_or_a_chat() {
    let (framing, plain) = (with_bos(), Folder::new());
    for folder in [&framing, &plain] {
        folder.write("framed.txt", format!("^{}", text(0)));
    }
    let measure = |folder: &Folder, words: &str, key: &str| -> Value {
        succeed(&mut folder.command(&format!("{words} --model model --ctx 100 --out out.json")));
        Some(folder.json("out.json")[key].clone()).filter(|it| !it.is_null()).unwrap()
    };
    let tokens = "token_ids_sha256_u32le";
    for (study, key) in [("sparse --keep 0.5", tokens), ("handoff --codec int4", "mean_kl")] {
        let of = |folder, text| measure(folder, &format!("{study} --text {text}"), key);
        let expected = of(&plain, "framed.txt");
        assert_ne!(of(&plain, "text.txt"), expected);
        assert_eq!(of(&framing, "text.txt"), expected);
        assert_eq!(of(&framing, "framed.txt"), expected);
        assert_eq!(of(&framing, "text.txt --chat"), of(&plain, "text.txt --chat"));
    }
    let [ours, theirs] =
        [&framing, &plain].map(|it| measure(it, "profile --text text.txt", tokens));
    assert_eq!(ours, theirs);
}
