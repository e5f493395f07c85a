//! Too little memory, a full disk, and signals during a write.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::fixture::{Folder, succeed};
use crate::refusals::assert_refused;

/// `command`, from a shell that has run `setup`.
fn after(setup: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{setup}; exec \"$@\""), "sh"]).arg(command.get_program());
    shell.args(command.get_args()).current_dir(command.get_current_dir().unwrap());
    shell
}

fn within_mib(limit: u32, command: &Command) -> Command {
    after(&format!("ulimit -v {}", limit << 10), command)
}

/// Timings in which every row has a size of its own.
fn traffic(rows: usize) -> String {
    let row = |n: usize| {
        let times = format!("\"pure_transfer_s\":{n}e-5,\"rx_total_s\":{}e-5", n + 100);
        format!("{{\"input_tokens_est\":{n},\"total_bytes\":{},{times}}}", n << 16)
    };
    format!("{{\"rows\":[{}]}}", Vec::from_iter((1..=rows).map(row)).join(",\n"))
}

#[test]
fn a_report_in_any_form_fits_where_its_tables_do() {
    let folder = Folder::new();
    folder.write("log.json", traffic(60_000));
    let command = folder.command("report log.json log.json --json --csv out.csv --html out.html");
    let report: serde_json::Value =
        serde_json::from_slice(&succeed(&mut within_mib(240, &command)).stdout).unwrap();
    assert_eq!(report["files"][1]["summary"].as_array().unwrap().len(), 60_000);
    // Like sizes are compared together.
    assert_eq!(report["comparisons"][0]["changes"].as_array().unwrap().len(), 48);
}

#[test]
fn work_that_cannot_fit_is_refused_before_it_starts() {
    let folder = Folder::new();
    folder.write("log.json", traffic(400_000));
    folder.write("long.txt", folder.read("text.txt").repeat(200));
    fs::File::create(folder.path("huge.jsonl")).unwrap().set_len(200 << 20).unwrap();
    folder
        .write("many.jsonl", "{\"text\": \"a b c d e f g h i j k l m n o p\"}\n".repeat(2_000_000));
    for command in [
        folder.command("report log.json --json"),
        folder.command("report huge.jsonl"),
        folder.command("plan --model model --transfer log.json --tokens 16"),
        folder.profile_command("--text long.txt --passages 2500"),
        folder.profile_command("--text many.jsonl"),
    ] {
        assert_refused(&mut within_mib(200, &command), 1, "MiB is available");
    }
    // A log is read a line at a time, so its size alone is no reason.
    let plan = folder.command("plan --model model --trace huge.jsonl --link 10");
    assert_refused(&mut within_mib(200, &plan), 1, "it is not text");
}

#[test]
fn an_allocation_that_no_estimate_foresaw_ends_in_a_message() {
    let folder = Folder::new();
    let notes = r#""a","#.repeat(4_000_000);
    folder.write("odd.json", format!(r#"{{"notes": [{notes}""], "rows": []}}"#));
    assert_refused(&mut within_mib(200, &folder.command("report odd.json")), 1, "out of memory");
}

#[test]
fn a_full_disk_costs_neither_the_tables_nor_an_earlier_file() {
    let folder = Folder::new();
    folder.write("log.json", traffic(10));
    for (command, heading) in [
        (folder.profile_command("--rows rows.csv"), "Attention profile"),
        (folder.command("sparse --model model --text text.txt --ctx 64 --out out.json"), "KL"),
        (folder.command("report log.json --html out.html --csv out.csv"), "KV transfer"),
        (folder.command("plan --model model --tokens 16 --link 10 --html out.html"), "raw"),
    ] {
        folder.write("out.json", "earlier");
        let output = after("ulimit -f 1", &command).output().unwrap();
        let [tables, message] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert!(tables.contains(heading) && message.contains("cannot write out."), "{message}");
        assert_eq!((output.status.code(), &*folder.read("out.json")), (Some(1), "earlier"));
    }
}

#[test]
fn one_output_that_fails_costs_no_other() {
    let folder = Folder::new();
    let output = folder.profile_command("--out /dev/full --rows rows.csv").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("free some space"));
    assert!(folder.read("rows.csv").starts_with("layer,qhead"));
    let mut report = folder.command("report log.json --csv out.csv");
    folder.write("log.json", traffic(10));
    let full = fs::File::create("/dev/full").unwrap();
    assert_refused(report.stdout(full), 1, "cannot write to stdout");
    assert!(folder.read("out.csv").starts_with("file,baseline"));
}

#[test]
fn a_signal_during_a_write_leaves_a_whole_file_and_no_draft() {
    let folder = Folder::new();
    folder.write("log.json", traffic(20_000));
    let command = folder.command("report log.json --csv out/figures.csv");
    // The whole path, since the child also holds our stderr, which may be a file in another `out`.
    let out = folder.path("").canonicalize().unwrap().join("out");
    let is_in_out = |link: &Path| fs::read_link(link).is_ok_and(|it| it.starts_with(&out));
    // Twice, since the descriptor can be reused for another file between the two looks.
    let is_draft = |link: &Path| {
        is_in_out(link)
            && fs::metadata(link).is_ok_and(|it| it.is_file() && it.len() > 0)
            && is_in_out(link)
    };
    for (setup, signal, ends_with) in
        [(":", Signal::TERM, Some(Signal::TERM)), ("trap '' HUP", Signal::HUP, None)]
    {
        let _ = fs::remove_dir_all(&out);
        let mut child = after(setup, &command).stdout(Stdio::null()).spawn().unwrap();
        let descriptors = format!("/proc/{}/fd", child.id());
        while !fs::read_dir(&descriptors).unwrap().flatten().any(|it| is_draft(&it.path())) {
            assert!(child.try_wait().unwrap().is_none(), "it ended before its draft was seen");
        }
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().signal(), ends_with.map(Signal::as_raw));
        assert_eq!(fs::read_dir(&out).unwrap().count(), 1);
        assert!(folder.read("out/figures.csv").ends_with('\n'));
    }
}
