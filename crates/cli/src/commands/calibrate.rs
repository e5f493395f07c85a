//! `kvferry calibrate`.

use std::path::PathBuf;

use kvferry_files::write_atomically;
use kvferry_studies::calibrate::{Calibrate, Calibration};

use super::profile::{input_files, text_source, with_progress};
use super::runner::{self, RunnerFlags};
use super::text::TextFlags;
use crate::failure::Failure;
use crate::{destinations, output};

const AFTER_HELP: &str = "\
Example:
  kvferry calibrate --model HuggingFaceTB/SmolLM2-135M-Instruct --out smol.safetensors

`kvferry handoff --codec calibrated --codebook smol.safetensors` then tries it on your own text.";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub(crate) struct Args {
    /// A name on the Hugging Face hub, or a folder
    #[arg(long, value_name = "M")]
    model: String,
    /// Texts like your prompts, or - for stdin [default: a built-in mix of prose, code and chat]
    #[arg(long, value_name = "FILE", num_args = 1..)]
    text: Vec<PathBuf>,
    #[command(flatten)]
    reading: TextFlags,
    #[command(flatten)]
    runner: RunnerFlags,
    /// The most mean KL on the passages that choose the step [default: 33% to 60% of int4's]
    #[arg(long, value_name = "NATS", value_parser = nats)]
    max_kl: Option<f64>,
    /// The highest tensor-parallel degree to serve. A higher one gives a lower ratio
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    tensor_parallel: u16,
    /// Where to write the codebook
    #[arg(long, value_name = "FILE.safetensors")]
    out: PathBuf,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    let job = Calibrate {
        texts: args.text.iter().map(|path| text_source(path)).collect(),
        reading: args.reading.options()?,
        max_kl: args.max_kl,
        tensor_parallel: args.tensor_parallel.into(),
    };
    let settings = args.runner.settings(&args.model, None)?;
    destinations::check(&[&args.out], &input_files(&args.model, &job.texts))?;
    let calibration = with_progress("Calibrating", |listener| {
        job.run(&*runner::open(&settings, &job.texts, listener)?, listener)
    })?;
    let saved = write_atomically(&args.out, |out| out.write_all(&calibration.file));
    output::print_after(saved, summary(&calibration))
}

fn summary(calibration: &Calibration) -> String {
    let Calibration { file, facts, spread, int4_kl, passage_tokens, passages } = calibration;
    let degrees = Vec::from_iter(facts.degrees().iter().map(usize::to_string)).join(", ");
    let ([fitted, tuning, measured], worst) = (passages, spread.worst);
    let spread = spread.deviation.map_or("One passage shows no spread; give more text".into(), |it| {
        format!("Among those passages the KL's standard deviation is {it:.2e}, and the worst is at {worst:.2e}")
    });
    format!(
        "Fitted to {fitted} passages of {passage_tokens} tokens, tuned on {tuning} and measured on {measured} others.\n\
         Expect a cache {:.1}x smaller than bf16, at a mean KL of {:.2e} nats; int4 has {int4_kl:.2e}.\n\
         {spread}.\n\
         Longer prompts shrink a little more.\n\
         The codebook has {:.1} MiB, and serves these tensor-parallel degrees: {degrees}.\n",
        facts.ratio,
        facts.mean_kl,
        file.len() as f64 / f64::from(1 << 20),
    )
}

pub(super) fn nats(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok().filter(|number| (1e-6..=10.0).contains(number));
    number.ok_or("expected a KL from 0.000001 to 10 nats")
}
