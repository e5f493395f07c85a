//! `kvferry report`, and what every command shares: streams, exit statuses, help, completions.

use std::fs;
use std::process::{Command, Stdio};

use tempfile::TempDir;

const TRANSFER: &str = include_str!("../../results/tests/samples/transfer.json");
const PROFILE: &str = include_str!("../../results/tests/samples/profile.json");

/// A folder with the files that `docs/report.md` names.
struct Folder(TempDir);

struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::create_dir(folder.0.path().join("results")).unwrap();
        folder.write("results/attention.json", PROFILE);
        for name in ["results/transfer.json", "before.json", "after.json"] {
            folder.write(name, TRANSFER);
        }
        folder
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn run(&self, args: &str) -> Outcome {
        self.run_into(args, Stdio::piped())
    }

    fn run_into(&self, args: &str, stdout: Stdio) -> Outcome {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kvferry"));
        command.args(args.split_whitespace()).current_dir(&self.0).env_remove("RUST_LOG");
        let output = command.stdout(stdout).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|s| String::from_utf8(s).unwrap());
        Outcome { status: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    fn assert_fails(&self, args: &str, status: i32, cause: &str) {
        let outcome = self.run(args);
        assert_eq!((outcome.status, outcome.stdout.as_str()), (Some(status), ""));
        assert!(outcome.stderr.contains(cause), "{}", outcome.stderr);
    }
}

#[test]
fn the_commands_of_the_guide_run() {
    let guide = include_str!("../../../docs/report.md");
    let commands = guide.lines().filter_map(|line| line.strip_prefix("kvferry "));
    // `measure` needs the hub, and the folder already has what it would write.
    let commands = Vec::from_iter(commands.filter(|args| !args.starts_with("measure")));
    assert!(commands.len() >= 4);
    for args in commands {
        let outcome = Folder::new().run(args.split(" > ").next().unwrap());
        assert_eq!(outcome.status, Some(0), "{args}: {}", outcome.stderr);
        assert!(!outcome.stdout.is_empty());
    }
}

#[test]
fn json_is_alone_on_stdout_beside_warnings_and_written_files() {
    let folder = Folder::new();
    folder.write("gap.json", &TRANSFER.replacen(": 512,", ": NaN,", 1));
    let outcome = folder.run("report gap.json --json --html new/page.html --csv figures.csv");
    let json: serde_json::Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(json["files"][0]["summary"][1]["n"], 3);
    assert!(outcome.stderr.starts_with("warning: gap.json: `rows[4]`"));
    assert!(folder.read("new/page.html").contains("`rows[4]`"));
    assert!(folder.read("figures.csv").contains("gap.json,,,summary,512,n,3\n"));
}

#[test]
fn a_regression_fails_after_the_report_is_written() {
    let folder = Folder::new();
    folder.write("after.json", &TRANSFER.replace("\"rx_total_s\": 0.011", "\"rx_total_s\": 0.022"));
    let outcome = folder.run("report before.json after.json --threshold 10% --html page.html");
    assert_eq!(outcome.status, Some(1));
    assert!(outcome.stderr.contains("error: after.json against before.json: 1 of 3 sizes"));
    assert!(
        outcome.stdout.contains("REGRESSION") && folder.read("page.html").contains("REGRESSION")
    );
}

#[test]
fn mistakes_in_flags_exit_with_2_and_cost_no_file() {
    let folder = Folder::new();
    folder.write("rows.txt", TRANSFER);
    folder.assert_fails("", 2, "Usage");
    folder.assert_fails("report", 2, "<FILE>");
    folder.assert_fails("report before.json after.json --threshold -1", 2, "percentage");
    folder.assert_fails("report before.json results/attention.json --threshold 5", 2, "one kind");
    folder.assert_fails("report --html before.json after.json", 2, "could overwrite a result");
    folder.assert_fails("report rows.txt --csv ./rows.txt", 2, "could overwrite a result");
    assert_eq!([folder.read("before.json"), folder.read("rows.txt")], [TRANSFER; 2]);
}

#[test]
fn bad_files_exit_with_1_and_keep_the_old_page() {
    let folder = Folder::new();
    folder.write("page.html", "old");
    folder.write("cut.json", &TRANSFER[..500]);
    folder.assert_fails("report before.json cut.json --html page.html", 1, "cut.json: line 6");
    folder.assert_fails("report absent\u{1b}.json", 1, "absent\\u{1b}.json: cannot read it");
    folder.assert_fails("report results", 1, "it is a folder");
    folder.assert_fails("report before.json --html page.html/page.html", 1, "cannot write");
    assert_eq!(folder.read("page.html"), "old");
}

#[test]
fn a_closed_stdout_is_quiet_and_the_page_is_still_written() {
    let folder = Folder::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let outcome = folder.run_into("report before.json --html page.html", writer.into());
    assert_eq!((outcome.status, outcome.stderr.as_str()), (Some(0), "wrote page.html\n"));
}

#[test]
fn help_and_completions_know_the_flags() {
    for args in ["report --help", "completions bash", "completions zsh", "completions fish"] {
        let outcome = Folder::new().run(args);
        assert_eq!(outcome.status, Some(0));
        assert!(outcome.stdout.contains("threshold"), "{args}");
    }
}
