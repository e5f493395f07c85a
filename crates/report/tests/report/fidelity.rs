//! Handoffs and studies of sparse attention, beside their budgets.

use kvferry_report::Report;
use kvferry_results::Document;
use serde_json::{Value, json};

use crate::{HANDOFF, assert_says, open};

fn codecs(kls: &[(&str, f64)]) -> Document {
    let run = |&(codec, kl): &(&str, f64)| {
        let mut run: Value = serde_json::from_str(HANDOFF).unwrap();
        (run["codec"], run["mean_kl"]) = (json!(codec), json!(kl));
        run
    };
    let runs = Vec::from_iter(kls.iter().map(run));
    open("set.json", &json!({"format_version": 1, "max_kl": 0.01, "runs": runs}).to_string())
}

#[test]
fn files_of_several_codecs_are_compared_by_codec() {
    let old = codecs(&[("int8", 0.001), ("int4", 0.005), ("fp8", 0.002)]);
    let documents = [old, codecs(&[("int4", 0.01002), ("int8", 0.0005)])];
    let report = Report::new(&documents, Some(0.1));
    assert_says(&report.failures()[0], &["1 of 6 figures", "int4, mean KL"]);
    let phrases = ["got better: int8, mean KL (-50.0%)", "only one file has them: fp8", "0.01002"];
    assert_says(&report.text(), &phrases);
    assert!(report.html().contains("budget, 0.01 nats"));
}

#[test]
fn sparse_advice_keeps_the_dense_layers_and_offers_a_larger_share() {
    let layer = |error| json!({"mass_kept": 0.9, "output_error": error});
    let by_layer = json!({"0": layer(0.0), "1": layer(0.1), "2": layer(0.9), "3": layer(0.1)});
    let entry = json!({
        "policy": "top-k", "keep": 0.25, "mean_kl": 0.01002, "top1_agreement": 0.9, "by_layer": by_layer,
    });
    let study = json!({"kl_budget": 0.01, "dense_layers": [0, 7], "results": [entry]});
    let documents = [open("sparse.json", &study.to_string())];
    let report = Report::new(&documents, None);
    assert_says(&report.text(), &["--keep 0.50", "--dense-layers 0,2,7", "0.01002"]);
    assert!(report.html().contains("budget, 0.01 nats"));
}
