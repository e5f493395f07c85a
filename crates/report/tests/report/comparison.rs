//! Files against their baseline.

use kvferry_report::Report;
use kvferry_results::transfer::TransferRow;

use crate::{
    PROFILE, assert_near, assert_says, document, json_of, open, request, slow_down, sweep,
};

fn failures(baseline: Vec<TransferRow>, rows: Vec<TransferRow>, threshold: f64) -> Vec<String> {
    Report::new(&[document(baseline), document(rows)], Some(threshold)).failures()
}

#[test]
fn only_a_slowdown_past_the_threshold_fails() {
    let mut slower = sweep();
    slower[5..10].iter_mut().for_each(|row| slow_down(row, 1.2));
    let failed = failures(sweep(), slower.clone(), 0.1);
    assert_says(&failed[0], &["1 of 4 sizes regressed by more than 10%", "+20.0% (48 MiB"]);
    assert!(failures(sweep(), slower.clone(), 0.25).is_empty());
    assert!(failures(slower, sweep(), 0.1).is_empty());
    assert!(failures(sweep(), sweep(), 0.0).is_empty());
}

#[test]
fn what_got_worse_and_what_got_better_are_both_named() {
    let mut rows = sweep();
    rows[..5].iter_mut().for_each(|row| row.rx_total_s *= 0.5);
    let text = Report::new(&[document(sweep()), document(rows.clone())], None).text();
    assert_says(&text, &["1 size got better: 1.5 MiB (-50.0%)", "-50.0% better"]);
    assert!(!text.contains("wors"), "{text}");
    rows[15..].iter_mut().for_each(|row| slow_down(row, 1.1002));
    let text = Report::new(&[document(sweep()), document(rows)], Some(0.1)).text();
    assert_says(&text, &["1 size got better", "1 size got worse: 3 GiB (+10.02%)"]);
}

#[test]
fn files_with_nothing_in_common_do_not_pass() {
    let other_shape = TransferRow { total_bytes: 4096, ..request(16) };
    assert_says(&failures(sweep(), vec![other_shape], 0.1)[0], &["no size in common"]);
}

#[test]
fn people_see_names_without_the_common_folder_and_scripts_see_them_whole() {
    let documents = [open("/runs/old/p.json", PROFILE), open("/runs/older/p.json", PROFILE)];
    assert_says(&Report::new(&documents, None).text(), &["| older/p.json against old/p.json"]);
    assert_eq!(json_of(&documents)["comparisons"][0]["baseline"], "/runs/old/p.json");
}

#[test]
fn series_are_matched_by_label_and_not_by_order() {
    let labelled = |transport: &str, times| {
        let mut row = TransferRow { transport: Some(transport.into()), ..request(512) };
        slow_down(&mut row, times);
        row
    };
    let baseline = document(vec![labelled("tcp", 4.0), labelled("shm", 1.0)]);
    let file = document(vec![labelled("shm", 2.0), labelled("tcp", 4.0)]);
    let changes = &json_of(&[baseline, file])["comparisons"][0]["changes"];
    assert_eq!(changes[0]["series"], "shm");
    assert_near(&changes[0]["change"], 1.0, 1e-9);
    assert_near(&changes[1]["change"], 0.0, 0.0);
}

#[test]
fn a_profile_fails_when_a_mean_moves_either_way_or_goes_missing() {
    for mean in ["0.08", "0.12", "NaN"] {
        let moved = PROFILE.replacen(r#""mean": 0.1,"#, &format!(r#""mean": {mean},"#), 1);
        let documents = [open("a", PROFILE), document(sweep()), open("b", &moved)];
        assert_says(
            &Report::new(&documents, Some(0.1)).failures()[0],
            &["b against a", "f90, the share of keys for 90%"],
        );
    }
}
