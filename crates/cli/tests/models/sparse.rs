//! `kvferry sparse`.

use std::process::Command;

use serde_json::{Value, json};

use crate::fixture::{Folder, number, succeed};
use crate::refusals::assert_refused;

fn study(folder: &Folder, flags: &str) -> Value {
    succeed(
        &mut folder
            .command(&format!("sparse --model model --text text.txt --out out.json {flags}")),
    );
    folder.json("out.json")
}

#[test]
fn keeping_everything_changes_nothing_with_or_without_a_window() {
    for window in [json!(null), json!(50)] {
        let folder = Folder::new();
        folder.configure("sliding_window", window);
        let result = study(&folder, "--ctx 500 --keep 100%,0.02 --page-tokens 7,16");
        let entries = result["results"].as_array().unwrap();
        assert_eq!(entries.len(), 16);
        for pair in entries.chunks(2) {
            let (few, all) = (&pair[0], &pair[1]);
            assert!(
                all["mean_kl"] == 0.0 && all["mass_kept"] == 1.0 && all["top1_agreement"] == 1.0,
                "{all}"
            );
            assert_eq!(all["bytes_per_step"], result["dense_bytes_per_step"]);
            assert_eq!(all["retrieval"]["mean_logprob"], all["retrieval"]["mean_logprob_raw"]);
            assert!(number(&few["mean_kl"]) > 1e-3 && number(&few["mass_kept"]) < 0.99, "{few}");
        }
    }
}

#[test]
fn under_uniform_attention_the_mass_and_the_bytes_are_the_share() {
    let result = study(
        &Folder::with_query_gain(0.0),
        "--ctx 936 --keep 0.25 --page-tokens 1 --dense-layers 0 --no-codes",
    );
    for entry in result["results"].as_array().unwrap() {
        assert_eq!(entry["by_layer"]["0"], json!({"mass_kept": 1.0, "output_error": 0.0}));
        let bytes = number(&entry["bytes_per_step"]) / number(&result["dense_bytes_per_step"]);
        for share in [bytes, number(&entry["mass_kept"])] {
            assert!((share - 0.5).abs() < 0.001, "{entry}");
        }
    }
}

#[test]
fn a_share_that_drops_no_key_is_not_advised() {
    let folder = Folder::new();
    folder.configure("sliding_window", json!(64));
    for (flags, smallest, drops_nothing_from) in [
        ("--policy top-k --keep 0.1,0.25", json!(0.1), json!(0.25)),
        ("--policy window --keep 0.25,0.5", Value::Null, json!(0.25)),
        ("--policy quest --keep 0.1 --page-tokens 512", Value::Null, json!(0.1)),
        ("--policy top-k --keep 0.1 --dense-layers 0,1,2", Value::Null, json!(0.1)),
        ("--policy top-k --keep 1", Value::Null, Value::Null),
    ] {
        let result = study(&folder, &format!("--ctx 300 --no-codes --max-kl 10 {flags}"));
        assert_eq!(result["advice"][0]["smallest_keep"], smallest, "{flags}");
        assert_eq!(result["advice"][0]["drops_nothing_from"], drops_nothing_from, "{flags}");
    }
}

#[test]
fn the_report_opens_and_compares_studies() {
    let folder = Folder::new();
    let mut result = study(&folder, "--ctx 200 --policy top-k --keep 0.01,0.9,1 --max-kl 0.001");
    assert_eq!(result["advice"][0]["smallest_keep"], 0.9);
    result["results"][0]["mean_kl"] = json!(2.0 * number(&result["results"][0]["mean_kl"]));
    folder.write("worse.json", result.to_string());
    let worse = folder.command("report out.json worse.json --threshold 10").output().unwrap();
    assert!(
        !worse.status.success()
            && String::from_utf8(worse.stderr).unwrap().contains("top-k at 1.0%")
    );
    let said =
        succeed(&mut folder.command("report worse.json out.json --html a.html --csv a.csv")).stdout;
    assert!(String::from_utf8(said).unwrap().contains("1 setting got better"));
    assert!(
        folder.read("a.html").contains("KL against bytes")
            && folder.read("a.csv").contains("top-k,results,0.9,mean_kl")
    );
}

#[test]
fn bad_settings_are_refused() {
    for (flags, status, cause) in [
        ("--ctx 200 --keep 0", 2, "share above 0"),
        ("--ctx 200 --keep 10", 2, "10%"),
        ("--ctx 200 --policy best", 2, "top-pages"),
        ("--ctx 200 --dense-layers 3", 1, "[0, 1, 2]"),
        ("--ctx 2990", 1, "too short"),
        ("--ctx 4090", 1, "4096 positions"),
    ] {
        let flags = format!("sparse --model model --text text.txt --out o.json {flags}");
        assert_refused(&mut Folder::new().command(&flags), status, cause);
    }
}

#[test]
#[ignore = "needs transformers and the hub"]
fn python_sparse_figures_are_those_of_transformers() {
    let (folder, root) = (Folder::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/../.."));
    folder.write("text.txt", include_str!("../../../studies/src/text/built_in.txt"));
    let flags = "--model HuggingFaceTB/SmolLM2-135M-Instruct --text text.txt --ctx 300 \
                 --policy top-k,top-pages,quest,window --keep 0.1,0.3 --page-tokens 8";
    succeed(&mut folder.command(&format!("sparse {flags} --no-codes --out out.json")));
    let mut python =
        Command::new(std::env::var("KVFERRY_REFERENCE_ENV").expect("see .ci/run") + "/bin/python");
    python
        .arg(format!("{root}/benchmarks/profile/transformers_sparse.py"))
        .current_dir(folder.path(""));
    let theirs: Value =
        serde_json::from_slice(&succeed(python.args(flags.split_whitespace())).stdout).unwrap();
    let ours = folder.json("out.json");
    for at in 0..8 {
        let (ours, theirs) = (&ours["results"][at], &theirs["results"][at]);
        // A rounding that swaps two keys of nearly equal rank moves every later layer a little.
        let limits = [
            ("mean_kl", 0.1),
            ("top1_agreement", 0.05),
            ("mass_kept", 0.003),
            ("bytes_per_step", 0.003),
        ];
        let pairs = limits.map(|(key, limit)| (&ours[key], &theirs[key], limit));
        let errors = (0..30).map(|at| {
            (&ours["by_layer"][at.to_string()]["output_error"], &theirs["output_errors"][at], 0.1)
        });
        for (ours_value, expected, limit) in pairs.into_iter().chain(errors) {
            assert!(
                (number(ours_value) / number(expected) - 1.0).abs() < limit,
                "{ours_value} is not {expected}: {theirs}"
            );
        }
    }
}
