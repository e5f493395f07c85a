//! `kvferry profile`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use kvferry_files::{write_atomically, write_json};
use kvferry_studies::profile::{Profile, ProfileJob, ProfileOptions, Resume};
use kvferry_studies::runner::Settings;
use kvferry_studies::{Download, Event, Listener, TextSource};

use super::runner::{self, PrecisionFlag, RunnerFlags};
use super::text::TextFlags;
use crate::failure::Failure;
use crate::progress::Progress;
use crate::{destinations, output};

/// The default of `--checkpoint-every`.
pub(super) const CHECKPOINT_SECONDS: u64 = 60;

const AFTER_HELP: &str = "\
Example:
  kvferry profile --model HuggingFaceTB/SmolLM2-135M-Instruct --text book.txt --ctx 2048 \\
    --out attention.json

A run that is interrupted goes on from its last checkpoint when you repeat the command.";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub(crate) struct Args {
    /// A name on the Hugging Face hub, or a folder
    #[arg(long, value_name = "M")]
    model: String,
    /// A text or JSONL file, or - for stdin. Several texts give confidence intervals
    #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
    text: Vec<PathBuf>,
    /// Tokens to take from the start of each text. Several lengths show how attention scales
    #[arg(
        long,
        value_name = "N,...",
        value_delimiter = ',',
        required_unless_present = "whole_records"
    )]
    ctx: Vec<usize>,
    /// Where to write the profile
    #[arg(long, value_name = "FILE.json")]
    out: PathBuf,
    /// Also write every row
    #[arg(long, value_name = "FILE.csv")]
    rows: Option<PathBuf>,
    /// Query positions to sample
    #[arg(long, value_name = "N", default_value_t = ProfileOptions::QUERIES)]
    queries: usize,
    #[command(flatten)]
    runner: RunnerFlags,
    /// The arithmetic of the forward pass
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    precision: PrecisionFlag,
    /// How the weights are held
    #[arg(long, value_enum, ignore_case = true, default_value = "native")]
    weights: WeightsFlag,
    /// Tokens that pass through a layer at once; fewer need less memory
    #[arg(long, value_name = "N", default_value_t = Settings::CHUNK)]
    chunk: usize,
    /// Worker threads [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Take each record or file at its own length, up to --ctx or the model's limit
    #[arg(long)]
    whole_records: bool,
    /// Also measure the queries of up to this many tokens of the model's own answer
    #[arg(long, value_name = "N", default_value_t = 0)]
    generate: usize,
    /// Cut this many consecutive prompts from each text
    #[arg(long, value_name = "N", default_value_t = 1)]
    passages: usize,
    #[command(flatten)]
    reading: TextFlags,
    /// Seconds of work between checkpoints, which go to FILE.json.resume
    #[arg(long, value_name = "SECONDS", default_value_t = CHECKPOINT_SECONDS)]
    checkpoint_every: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum WeightsFlag {
    /// As the checkpoint stores them
    Native,
    /// Rounded to 4 bits as bitsandbytes does
    Nf4,
}

impl Args {
    fn settings(&self) -> Result<Settings, Failure> {
        if self.chunk == 0 {
            return Err(Failure::usage("--chunk must be at least 1"));
        }
        let plain = self.runner.settings(&self.model, Some(self.precision))?;
        Ok(Settings { nf4: self.weights == WeightsFlag::Nf4, chunk: self.chunk, ..plain })
    }

    fn options(&self) -> Result<ProfileOptions, Failure> {
        let texts = self.text.iter().map(|path| text_source(path)).collect();
        let mut lengths = Vec::from_iter(BTreeSet::from_iter(self.ctx.iter().copied()));
        let longest = lengths.pop().unwrap_or(ProfileOptions::MOST_CTX);
        let mut options = ProfileOptions::new(texts, longest);
        options.shorter = lengths;
        options.reading = self.reading.options()?;
        options.whole = self.whole_records;
        options.generate = self.generate;
        options.passages = self.passages;
        options.queries = self.queries;
        options.threads = self.threads;
        options.resume = checkpoint_beside(&self.out, self.checkpoint_every);
        Ok(options)
    }
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    let outputs: Vec<&Path> =
        [&args.out].into_iter().chain(&args.rows).map(AsRef::as_ref).collect();
    let profile = run_job(&prepare(&args.settings()?, args.options()?, &outputs)?)?;
    let summary = write_json(&args.out, &profile.summary);
    let rows =
        args.rows.iter().try_for_each(|rows| write_atomically(rows, |out| profile.write_rows(out)));
    if summary.is_ok() && rows.is_ok() {
        profile.remove_checkpoint();
    }
    let printed = output::print_after(summary, kvferry_report::profile_text(&profile.summary));
    Failure::unless_all([printed, rows.map_err(Into::into)])
}

pub(super) fn text_source(path: &Path) -> TextSource {
    if path == "-" { TextSource::Stdin } else { TextSource::File(path.into()) }
}

/// Output to a pipe or a device has no folder to keep a checkpoint in.
pub(super) fn checkpoint_beside(out: &Path, seconds: u64) -> Option<Resume> {
    let target = out.canonicalize().unwrap_or_else(|_| out.into());
    let path = if out.is_symlink() { target.as_path() } else { out }.with_added_extension("resume");
    (out.is_file() || !out.exists()).then(|| Resume { path, every: Duration::from_secs(seconds) })
}

/// Makes every refusal that needs no weights.
pub(super) fn prepare(
    settings: &Settings,
    options: ProfileOptions,
    outputs: &[&Path],
) -> Result<ProfileJob, Failure> {
    options.check().map_err(Failure::usage)?;
    let inputs = input_files(&settings.model, &options.texts);
    let checkpoint = options.resume.iter().map(|resume| resume.path.as_path());
    destinations::check(&outputs.iter().copied().chain(checkpoint).collect::<Vec<_>>(), &inputs)?;
    Ok(with_progress("Profiling", |listener| {
        ProfileJob::prepare(runner::open(settings, &options.texts, listener)?, options, listener)
    })?)
}

pub(super) fn run_job(job: &ProfileJob) -> Result<Profile, Failure> {
    Ok(with_progress("Profiling", |listener| job.run(listener))?)
}

/// The files that no result may replace.
pub(super) fn input_files(model: &str, texts: &[TextSource]) -> Vec<PathBuf> {
    let texts = texts.iter().filter_map(|text| match text {
        TextSource::File(path) => Some(path.clone()),
        TextSource::Stdin => Some("/dev/stdin".into()).filter(|path: &PathBuf| path.is_file()),
        _ => None,
    });
    texts.chain(model_files(model)).collect()
}

/// The files that a model in a folder is read from.
fn model_files(model: &str) -> impl Iterator<Item = PathBuf> {
    let is_read = |name: &str| {
        ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
            .contains(&name)
            || name == "adapter_config.json"
            || name.contains(".safetensors")
    };
    let entries = Path::new(model).read_dir().into_iter().flatten().flatten();
    entries.filter(move |entry| is_read(&entry.file_name().to_string_lossy())).map(|it| it.path())
}

/// Shows a job's events: its notes, and one bar at a time.
pub(super) fn with_progress<T>(label: &str, work: impl FnOnce(Listener<'_>) -> T) -> T {
    let shown = Mutex::new(None::<(String, Progress)>);
    work(&|event| {
        let mut shown = shown.lock().unwrap_or_else(PoisonError::into_inner);
        let (label, share) = match event {
            Event::Note(note) => {
                let note = format_args!("note: {note}");
                return shown.as_ref().map_or_else(|| output::tell(note), |it| it.1.tell(note));
            }
            Event::Download(Download { file, done, total }) => {
                let share = total.map_or(0.0, |total| done as f64 / total.max(1) as f64);
                (format!("Downloading {file}"), share)
            }
            Event::Progress(share) => (label.into(), share),
        };
        shown.take_if(|(current, _)| *current != label);
        shown.get_or_insert_with(|| (label.clone(), Progress::new(&label))).1.set(share);
    })
}
