//! `kvferry calibrate`, and its codebook in the other commands.

use serde_json::Value;

use crate::fixture::{Folder, number, succeed, text};
use crate::refusals::{assert_refused, without_weights};

const HANDOFF: &str = "handoff --model model --ctx 1024 --out out.json";

fn printed(folder: &Folder, arguments: &str) -> String {
    String::from_utf8(succeed(&mut folder.command(arguments)).stdout).unwrap()
}

fn calibrated(flags: &str) -> Folder {
    let folder = Folder::new();
    folder.write("long.txt", (10..14).map(text).collect::<String>());
    printed(
        &folder,
        &format!("calibrate --model model --text long.txt --out book.safetensors {flags}"),
    );
    folder
}

fn hand_off(folder: &Folder, flags: &str) -> Value {
    printed(folder, &format!("{HANDOFF} {flags}"));
    folder.json("out.json")
}

#[test]
fn the_kl_that_was_asked_for_holds_on_other_text_and_a_looser_one_takes_fewer_bytes() {
    let bytes = [1e-4, 1e-2].map(|max_kl| {
        let folder = calibrated(&format!("--max-kl {max_kl}"));
        let result =
            hand_off(&folder, "--text text.txt --codec calibrated --codebook book.safetensors");
        let kl = number(&result["mean_kl"]);
        assert!((max_kl / 3.0..2.0 * max_kl).contains(&kl), "{kl} for {max_kl}");

        let plan = "plan --model model --tokens 1024 --link 1 --json --codebook book.safetensors";
        let plan: Value = serde_json::from_str(&printed(&folder, plan)).unwrap();
        let planned = plan["codecs"].as_array().unwrap().last().unwrap();
        assert_eq!(planned["codec"], "calibrated");
        assert!((number(&planned["bytes"]) / number(&result["bytes"]) - 1.0).abs() < 0.1);
        number(&result["bytes"])
    });
    assert!(bytes[1] < 0.7 * bytes[0], "{bytes:?}");
}

#[test]
fn one_handoff_of_several_codecs_and_texts_names_the_smallest_within_the_budget() {
    let folder = calibrated("");
    folder.write("other.txt", text(1));
    let alone = hand_off(&folder, "--text other.txt --codec int4");
    let flags =
        "--text text.txt other.txt --codec raw,int8,int4,calibrated --codebook book.safetensors";
    let set = hand_off(&folder, &format!("{flags} --max-kl 1"));
    for key in ["codec", "text", "bytes", "mean_kl", "retrieval"] {
        assert_eq!(set["runs"][6][key], alone[key]);
    }
    assert!(set["runs"][4]["ttft_s"].is_number() && set["runs"][6]["ttft_s"].is_null());
    let kls = [2, 6].map(|run| number(&set["runs"][run]["mean_kl"]));
    let [int8, int4, ours] = [1, 2, 3].map(|codec| &set["by_codec"][codec]);
    assert_eq!(number(&int4["worst_kl"]), kls[0].max(kls[1]));
    assert!((number(&int4["kl_deviation"]) * 2f64.sqrt() - (kls[0] - kls[1]).abs()).abs() < 1e-12);
    assert!(number(&ours["mean_kl"]) < number(&int4["mean_kl"]));
    assert_eq!(set["smallest_within_max_kl"], "calibrated");

    let mut strict = set.clone();
    strict["runs"][1]["codec"] = " INT8".into();
    strict["max_kl"] = int8["mean_kl"].clone();
    folder.write("strict.json", strict.to_string());
    let report = printed(&folder, "report strict.json --html page.html --csv figures.csv");
    assert!(report.contains("codec is int8"), "{report}");
    assert!(folder.read("page.html").contains("Fidelity against bytes"));
    assert!(folder.read("figures.csv").contains("calibrated,by_codec,,worst_kl,"));
}

#[test]
fn another_models_codebook_or_profile_is_refused_and_an_older_profile_gets_a_warning() {
    let (folder, other) = (calibrated(""), Folder::with_query_gain(0.5));
    let mut profile = folder.profile("").0;
    other.write("profile.json", profile.to_string());
    other.write("book.safetensors", std::fs::read(folder.path("book.safetensors")).unwrap());
    let handoff =
        |flags: &str| other.command(&format!("{HANDOFF} --text text.txt --codec {flags}"));
    for (flags, status, cause) in [
        ("calibrated --codebook book.safetensors", 1, "the codebook is for other weights"),
        ("guided --profile profile.json", 1, "the profile is for other weights"),
        ("calibrated --codebook model/model.safetensors", 1, "some other safetensors file"),
        ("calibrated --codebook text.txt", 1, "it is damaged"),
        ("calibrated", 2, "needs a codebook"),
        ("int4 --codebook book.safetensors", 2, "no other codec takes one"),
    ] {
        assert_refused(&mut handoff(flags), status, cause);
    }
    profile.as_object_mut().unwrap().remove("weights_fingerprint").unwrap();
    other.write("profile.json", profile.to_string());
    let said = succeed(&mut handoff("guided --profile profile.json")).stderr;
    assert!(String::from_utf8(said).unwrap().contains("does not name its weights"));

    other.configure("num_hidden_layers", 4.into());
    let mut plan =
        other.command("plan --model model --tokens 9 --link 1 --codebook book.safetensors");
    assert_refused(&mut plan, 1, "has another shape");
}

#[test]
fn calibrate_refuses_before_the_weights_are_needed() {
    let folder = without_weights();
    for (flags, status, cause) in [
        ("--text text.txt --out o", 1, "needs at least 4224"),
        ("--text text.txt --out text.txt", 2, "is an input"),
        ("--tensor-parallel 3 --out o", 1, "does not divide"),
        ("--max-kl 0 --out o", 2, "expected a KL"),
        ("--max-kl nan --out o", 2, "expected a KL"),
    ] {
        assert_refused(
            &mut folder.command(&format!("calibrate --model model {flags}")),
            status,
            cause,
        );
    }
}
