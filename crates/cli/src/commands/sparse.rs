//! `kvferry sparse`.

use std::path::PathBuf;

use clap::value_parser;
use kvferry_files::write_json;
use kvferry_studies::sparse::{Policy, Sparse};

use super::calibrate::nats;
use super::profile::{input_files, text_source, with_progress};
use super::runner::{self, PrecisionFlag, RunnerFlags};
use super::text::TextFlags;
use crate::failure::Failure;
use crate::share::parse_share;
use crate::{destinations, output};

const MOST_VARIANTS: usize = 1000;
const AFTER_HELP: &str = "\
Example:
  kvferry sparse --model HuggingFaceTB/SmolLM2-135M-Instruct --text book.txt --ctx 2048 \\
    --policy top-k,quest --keep 0.02,0.1 --out sparse.json

`kvferry report sparse.json --html sparse.html` plots KL against the share and the bytes.";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP, allow_negative_numbers = true)]
pub(crate) struct Args {
    /// A name on the Hugging Face hub, or a folder
    #[arg(long, value_name = "M")]
    model: String,
    /// A text, or - for stdin. It needs 64 tokens beyond the prompt
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    #[command(flatten)]
    reading: TextFlags,
    #[command(flatten)]
    runner: RunnerFlags,
    /// Tokens in the prompt
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    ctx: u32,
    /// How keys are chosen
    #[arg(
        long,
        value_name = "NAME,...",
        value_delimiter = ',',
        default_value = "top-k,top-pages,quest,window,random"
    )]
    policy: Vec<Policy>,
    /// The shares of the keys to keep
    #[arg(long, value_name = "SHARE,...", value_delimiter = ',', default_value = "0.02,0.05,0.1,0.25", value_parser = share)]
    keep: Vec<f64>,
    /// The page sizes of top-pages, quest and random
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "16", value_parser = value_parser!(u16).range(1..))]
    page_tokens: Vec<u16>,
    /// Layers that attend to everything
    #[arg(long, value_name = "LAYER,...", value_delimiter = ',')]
    dense_layers: Vec<usize>,
    /// The mean KL within which to name the smallest share
    #[arg(long, value_name = "NATS", default_value = "0.01", value_parser = nats)]
    max_kl: f64,
    /// Do not ask for hidden codes, which takes a second prefill
    #[arg(long)]
    no_codes: bool,
    /// The arithmetic of the forward pass. 16 bits add a little noise of their own to the KL
    /// [default: f32, and on a GPU the checkpoint's]
    #[arg(long, value_enum, ignore_case = true)]
    precision: Option<PrecisionFlag>,
    /// Where to write the result
    #[arg(long, value_name = "FILE.json")]
    out: PathBuf,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    if args.policy.len() * args.keep.len() * args.page_tokens.len() > MOST_VARIANTS {
        return Err(Failure::usage(format_args!(
            "policies, shares and page sizes make more than {MOST_VARIANTS} combinations; ask for fewer"
        )));
    }
    let job = Sparse {
        text: text_source(&args.text),
        reading: args.reading.options()?,
        ctx: args.ctx as usize,
        policies: args.policy.clone(),
        shares: args.keep.clone(),
        page_tokens: args.page_tokens.iter().map(|&size| size.into()).collect(),
        dense_layers: args.dense_layers.clone(),
        max_kl: args.max_kl,
        codes: !args.no_codes,
    };
    let settings = args.runner.settings(&args.model, args.precision)?;
    let texts = std::slice::from_ref(&job.text);
    destinations::check(&[&args.out], &input_files(&args.model, texts))?;
    let result = with_progress("Measuring", |listener| {
        job.run(&*runner::open(&settings, texts, listener)?, listener)
    })?;
    output::print_after(write_json(&args.out, &result), kvferry_report::sparse_text(&result))
}

fn share(text: &str) -> Result<f64, &'static str> {
    let share = parse_share(text);
    share
        .filter(|&it| it > 0.0 && it <= 1.0)
        .ok_or("expected a share above 0 and up to 1, such as 0.1 or 10%")
}
