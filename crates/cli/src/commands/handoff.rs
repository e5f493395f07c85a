//! `kvferry handoff`.

use std::path::PathBuf;

use kvferry_files::write_json;
use kvferry_results::handoff_set::HandoffSet;
use kvferry_studies::codec::{CodecError, NamedCodec};
use kvferry_studies::handoff::{self, Handoff};

use super::calibrate::nats;
use super::profile::{input_files, text_source, with_progress};
use super::runner::{self, PrecisionFlag, RunnerFlags};
use super::text::TextFlags;
use crate::failure::Failure;
use crate::{destinations, output, second_process};

const AFTER_HELP: &str = "\
Examples:
  kvferry handoff --model HuggingFaceTB/SmolLM2-135M-Instruct --text book.txt --ctx 2048 \\
    --codec int4 --out int4.json
  kvferry handoff --model HuggingFaceTB/SmolLM2-135M-Instruct --text book.txt code.txt --ctx 2048 \\
    --codec int8,int4,calibrated --codebook smol.safetensors --out codecs.json

`kvferry report codecs.json --html codecs.html` plots bytes against KL.";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub(crate) struct Args {
    #[command(flatten)]
    job: Option<JobArgs>,
    #[command(flatten)]
    reading: TextFlags,
    #[command(flatten)]
    runner: RunnerFlags,
    /// Be the prefill process.
    #[arg(long, hide = true, exclusive = true)]
    serve_parent: bool,
}

#[derive(Debug, clap::Args)]
struct JobArgs {
    /// A name on the Hugging Face hub, or a folder
    #[arg(long, value_name = "M")]
    model: String,
    /// Texts, or - for stdin. Each needs 64 tokens beyond the prompt
    #[arg(long, value_name = "FILE", num_args = 1.., required = true)]
    text: Vec<PathBuf>,
    /// Tokens in the prompt
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    ctx: u32,
    #[arg(long, value_name = "NAME,...", default_value = "raw", value_delimiter = ',', help = kvferry_transfer::Codec::choices(Some("--profile"), "--codebook"))]
    codec: Vec<String>,
    /// The codebook of the calibrated codec, from `kvferry calibrate`
    #[arg(long, value_name = "FILE.safetensors")]
    codebook: Option<PathBuf>,
    /// With several codecs or texts: the mean KL within which to name the smallest codec
    #[arg(long, value_name = "NATS", default_value = "0.01", value_parser = nats)]
    max_kl: f64,
    /// The attention profile that guides the guided codec
    #[arg(long, value_name = "FILE.json")]
    profile: Option<PathBuf>,
    /// The arithmetic of the forward pass. 16 bits add a little noise of their own to the KL
    /// [default: f32, and on a GPU the checkpoint's]
    #[arg(long, value_enum, ignore_case = true)]
    precision: Option<PrecisionFlag>,
    /// Where to write the result
    #[arg(long, value_name = "FILE.json")]
    out: PathBuf,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    let (reading, flags) = (args.reading.options()?, &args.runner);
    let Some(args) = &args.job else { return Ok(handoff::serve_parent()?) };
    let job = Handoff {
        texts: args.text.iter().map(|path| text_source(path)).collect(),
        reading,
        ctx: args.ctx as usize,
        codecs: NamedCodec::list(&args.codec, args.profile.as_deref(), args.codebook.is_some())
            .map_err(|error| match error {
                CodecError::Read(_) | CodecError::NoHeads(_) => error.into(),
                _ => Failure::usage(error),
            })?,
        codebook: args.codebook.clone(),
    };
    let settings = flags.settings(&args.model, args.precision)?;
    let mut inputs = input_files(&args.model, &job.texts);
    inputs.extend([&args.profile, &args.codebook].into_iter().flatten().cloned());
    destinations::check(&[&args.out], &inputs)?;
    let prefill = second_process::command("handoff")?;
    let runs = with_progress("Handing off", |listener| {
        job.run(&*runner::open(&settings, &job.texts, listener)?, Some(prefill), listener)
    })?;
    if let [only] = &runs[..] {
        return output::print_after(
            write_json(&args.out, only),
            kvferry_report::handoff_text(only),
        );
    }
    let set = HandoffSet::new(runs, args.max_kl);
    output::print_after(write_json(&args.out, &set), kvferry_report::handoff_set_text(&set))
}
