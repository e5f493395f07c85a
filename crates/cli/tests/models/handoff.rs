//! `kvferry handoff`.

use serde_json::Value;

use crate::fixture::{Folder, LAYERS, number, succeed};
use crate::refusals::{assert_refused, without_weights};

fn handoff(folder: &Folder, codec: &str, more: &str) -> Value {
    let flags = format!("--model model --text text.txt --ctx 608 --codec {codec} {more}");
    succeed(&mut folder.command(&format!("handoff {flags} --out {codec}.json")));
    folder.json(&format!("{codec}.json"))
}

#[test]
fn exact_codecs_give_the_logits_of_one_process_in_either_precision() {
    let folder = Folder::new();
    for (codec, precision) in [("raw", "f32"), ("lossless", "f32"), ("lossless", "bf16")] {
        let result = handoff(&folder, codec, &format!("--precision {precision}"));
        assert_eq!(result["logits_identical"], true);
        assert_eq!((number(&result["mean_kl"]), number(&result["top1_agreement"])), (0.0, 1.0));
        // K and V of two heads of 16 two-byte elements.
        assert_eq!(result["raw_bytes"], 608 * LAYERS * 2 * 2 * 16 * 2);
        assert_eq!(result["bytes"] == result["raw_bytes"], codec == "raw");
        let task = &result["retrieval"];
        assert!(number(&task["needles"]) > 1.0 && task["mean_logprob"] == task["mean_logprob_raw"]);
        let times = ["ready_s", "landed_s"].map(|key| number(&result["layers"][LAYERS - 1][key]));
        assert!([0.0, times[0], times[1], number(&result["ttft_s"])].is_sorted());
    }
}

#[test]
fn fewer_bits_cost_more_and_the_report_sets_them_side_by_side() {
    let folder = Folder::new();
    folder.profile("");
    let [int8, int4] = ["int8", "int4"].map(|codec| handoff(&folder, codec, ""));
    assert_eq!(int8["logits_identical"], false);
    assert!(
        0.0 < number(&int8["mean_kl"])
            && 10.0 * number(&int8["mean_kl"]) < number(&int4["mean_kl"])
    );
    assert!(number(&int4["bytes"]) < number(&int8["bytes"]));
    assert_ne!(int4["retrieval"]["mean_logprob"], int4["retrieval"]["mean_logprob_raw"]);
    let guided = handoff(&folder, "guided", "--profile out.json");
    assert!(number(&guided["bytes"]) <= number(&int4["bytes"]));

    let report = "report int8.json int4.json guided.json --html page.html --csv figures.csv";
    let tables = String::from_utf8(succeed(&mut folder.command(report)).stdout).unwrap();
    assert!(tables.contains("Codecs side by side") && tables.contains("lossy"), "{tables}");
    let page = folder.read("page.html");
    assert!(page.contains("Fidelity against bytes") && page.contains("Timeline by layer"));
    assert!(folder.read("figures.csv").contains("guided,handoff,,mean_kl,"));

    let mut worse = int4.clone();
    worse["mean_kl"] = (2.0 * number(&int4["mean_kl"])).into();
    folder.write("worse.json", worse.to_string());
    let mut gate = folder.command("report int4.json worse.json --threshold 10");
    assert_eq!(gate.output().unwrap().status.code(), Some(1));
}

#[test]
fn handoff_refuses_before_the_weights_are_needed() {
    let folder = without_weights();
    for (flags, status, cause) in [
        ("--ctx 2950 --out o.json", 1, "too short"),
        ("--ctx 4090 --out o.json", 1, "beyond the 4096 positions"),
        ("--ctx 0 --out o.json", 2, "--ctx"),
        ("--ctx 64 --out text.txt", 2, "is an input"),
        ("--ctx 64 --out o.json --codec zip", 2, "is not a codec"),
        ("--ctx 64 --out o.json --codec guided", 2, "needs an attention profile"),
        ("--ctx 64 --out o.json --codec guided --profile text.txt", 1, "not JSON"),
    ] {
        let mut command = folder.command(&format!("handoff --model model --text text.txt {flags}"));
        assert_refused(&mut command, status, cause);
    }
    assert_refused(&mut folder.command("handoff"), 2, "--model");
}
