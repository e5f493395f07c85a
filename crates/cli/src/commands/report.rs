//! `kvferry report`.

use std::io::Write;
use std::path::PathBuf;

use kvferry_files::check_writable;
use kvferry_host as host;
use kvferry_report::Report;
use kvferry_results::Document;

use crate::failure::Failure;
use crate::output;

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  kvferry report results/attention.json results/transfer.json --html report.html
  kvferry report before.json after.json --threshold 10")]
pub(crate) struct Args {
    /// Results of profile, bench, handoff or sparse. Each is compared with the first of its kind
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Also write one offline page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Also write the figures as CSV, one on each line
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,

    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,

    /// Exit with status 1 if a time or a KL rose, or a profile's mean moved, by more than this.
    /// A transfer's change must also be beyond its noise
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent, allow_negative_numbers = true)]
    threshold: Option<f64>,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    check_outputs(args)?;
    let mut memory = host::available_bytes().unwrap_or(u64::MAX);
    let read = |path: &PathBuf| Document::read_within(path, &mut memory);
    let documents: Vec<_> = args.files.iter().map(read).collect::<Result<_, _>>()?;
    for document in &documents {
        for warning in &document.warnings {
            output::tell(format_args!("warning: {}: {warning}", document.name));
        }
    }
    let report = Report::new(&documents, args.threshold);
    if args.threshold.is_some() && !report.compares_files() {
        return Err(Failure::usage(
            "--threshold needs two files of one kind: the baseline, then the file to check",
        ));
    }

    let printed = match args.json {
        true => output::print_with(|out| report.write_json(out)),
        false => output::print(report.text()),
    };
    let page = |out: &mut dyn Write| out.write_all(report.html().as_bytes());
    let saved = [
        args.html.iter().try_for_each(|path| output::save(path, page)),
        args.csv.iter().try_for_each(|path| output::save(path, |out| report.write_csv(out))),
    ];
    let regressions = report.failures().into_iter().map(|it| Err(Failure::new(it)));
    let saved = saved.map(|it| it.map_err(Into::into));
    Failure::unless_all([printed].into_iter().chain(saved).chain(regressions))
}

/// Refuses to write over a result: in `--html a.json b.json`, the page's name was forgotten.
fn check_outputs(args: &Args) -> Result<(), Failure> {
    let resolve = |path: &PathBuf| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    let mut taken: Vec<_> = args.files.iter().map(resolve).collect();
    for (flag, path) in [("--html", &args.html), ("--csv", &args.csv)] {
        let Some(path) = path else { continue };
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        if extension == "json" || extension == "jsonl" || taken.contains(&resolve(path)) {
            return Err(Failure::usage(format_args!(
                "{flag} {} could overwrite a result; give it a file of its own, such as report.{}",
                path.display(),
                &flag[2..],
            )));
        }
        check_writable(path)?;
        taken.push(resolve(path));
    }
    Ok(())
}

/// A percentage, with or without its sign, as a share.
fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim_end_matches('%').parse().ok();
    let percent = percent.filter(|percent| (0.0..f64::INFINITY).contains(percent));
    percent
        .map(|percent: f64| percent / 100.0)
        .ok_or("expected a percentage of 0 or more, such as 10")
}
