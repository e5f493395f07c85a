//! `kvferry handoff`.

use std::path::PathBuf;

use kvferry_jobs::codec::{CodecError, codec_named};
use kvferry_jobs::handoff::{self, Handoff};
use kvferry_results::write_json;

use super::profile::{PrecisionFlag, input_files, text_source, with_progress};
use crate::failure::Failure;
use crate::{destinations, output, second_process};

const AFTER_HELP: &str = "\
Example:
  kvferry handoff --model HuggingFaceTB/SmolLM2-135M-Instruct --text book.txt --ctx 2048 \\
    --codec int4 --out int4.json

`kvferry report raw.json int8.json int4.json --html codecs.html` sets several side by side.";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub(crate) struct Args {
    #[command(flatten)]
    job: Option<JobArgs>,
    /// Be the prefill process.
    #[arg(long, hide = true, exclusive = true)]
    serve_parent: bool,
}

#[derive(Debug, clap::Args)]
struct JobArgs {
    /// A name on the Hugging Face hub, or a folder
    #[arg(long, value_name = "M")]
    model: String,
    /// A text, or - for stdin. It needs 64 tokens beyond the prompt
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Tokens in the prompt
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    ctx: u32,
    /// raw, lossless, fp8, int8, int4, or guided with --profile
    #[arg(long, value_name = "NAME", default_value = "raw")]
    codec: String,
    /// The attention profile that guides the guided codec
    #[arg(long, value_name = "FILE.json")]
    profile: Option<PathBuf>,
    /// The arithmetic of the forward pass. 16 bits add a little noise of their own to the KL
    #[arg(long, value_enum, ignore_case = true, default_value = "f32")]
    precision: PrecisionFlag,
    /// Where to write the result
    #[arg(long, value_name = "FILE.json")]
    out: PathBuf,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    let Some(args) = &args.job else { return Ok(handoff::serve_parent()?) };
    let codec = codec_named(&args.codec, args.profile.as_deref()).map_err(|error| match error {
        CodecError::Unknown(_) | CodecError::Pairing => Failure::usage(error),
        other => other.into(),
    })?;
    let job = Handoff {
        model: args.model.clone(),
        text: text_source(&args.text),
        ctx: args.ctx as usize,
        codec,
        precision: args.precision.into(),
    };
    let mut inputs = input_files(&job.model, std::slice::from_ref(&job.text));
    inputs.extend(args.profile.clone());
    destinations::check(&[&args.out], &inputs)?;
    let prefill = second_process::command("handoff")?;
    let result = with_progress("Handing off", |listener| job.run(prefill, listener))?;
    let printed = output::print(kvferry_report::handoff_text(&result));
    write_json(&args.out, &result)?;
    printed
}
