//! `kvferry measure`: the attention profile, the transfer sweep and the report of one model.

use std::path::PathBuf;

use kvferry_files::{write_atomically, write_json};
use kvferry_fleet::bench::{self, CacheDtype, Shape, Sweep, Transport};
use kvferry_host::MIB;
use kvferry_results::{Content, Document};
use kvferry_studies::profile::ProfileOptions;
use kvferry_studies::runner::Settings;
use kvferry_studies::{Precision, TextSource};

use super::bench::run_locally;
use super::profile::{self, CHECKPOINT_SECONDS};
use super::text::TextFlags;
use crate::failure::Failure;
use crate::output;

const ATTENTION: &str = "attention.json";
/// Each transport has a file of its own, so that a file's `summary` has one entry for each size.
const TCP: &str = "transfer.json";
const SHM: &str = "transfer-shm.json";
const REPORT: &str = "report.html";

/// Below this, requests would come from the CPU's cache and flatter the transport.
const LEAST_POOL_MIB: u32 = 192;

const AFTER_HELP: &str = "\
Writes attention.json, transfer.json (TCP), transfer-shm.json (shared memory) and report.html.
`kvferry profile` and `kvferry bench` do one half each, with more options.";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub(crate) struct Args {
    /// A name on the Hugging Face hub, or a folder
    #[arg(long, value_name = "M", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// A text or JSONL file, or - for stdin [default: a built-in text of about 3,000 tokens]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    #[command(flatten)]
    reading: TextFlags,
    /// Tokens to take from the start of the text
    #[arg(long, value_name = "N", default_value_t = 2048)]
    ctx: usize,
    /// The folder for the results
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    let paths = [ATTENTION, TCP, SHM, REPORT].map(|name| args.out.join(name));
    let [attention_path, tcp_path, shm_path, report_path] = &paths;
    let text = args.text.as_deref().map_or(TextSource::BuiltIn, profile::text_source);
    let mut options = ProfileOptions::new(vec![text], args.ctx);
    options.reading = args.reading.options()?;
    options.resume = profile::checkpoint_beside(attention_path, CHECKPOINT_SECONDS);
    let settings = Settings::new(&args.model, Precision::Auto);
    let job = profile::prepare(&settings, options, &paths.each_ref().map(PathBuf::as_path))?;
    let mut sweep = plan_sweep(bench::model_shape(&args.model, CacheDtype::Auto)?)?;
    sweep.model = Some(args.model.clone());

    let attention = profile::run_job(&job)?;
    let saved = write_json(attention_path, &attention.summary);
    let saved = saved.inspect(|()| attention.remove_checkpoint());
    output::print_after(saved, kvferry_report::profile_text(&attention.summary) + "\n")?;

    let tcp = run_locally(&sweep)?;
    output::print_after(write_json(tcp_path, &tcp), kvferry_report::transfer_text(&tcp) + "\n")?;
    sweep.transport = Transport::Shm;
    let shm = run_locally(&sweep)?;
    output::print_after(write_json(shm_path, &shm), kvferry_report::transfer_text(&shm))?;

    let page = kvferry_report::html_page(&[
        Document::new(ATTENTION, Content::Profile(Box::new(attention.summary))),
        Document::new(TCP, Content::Transfer(tcp)),
        Document::new(SHM, Content::Transfer(shm)),
    ]);
    write_atomically(report_path, |out| out.write_all(page.as_bytes()))?;
    output::tell(format_args!("\nThe plots are in {}", report_path.display()));
    Ok(())
}

/// The default sweep, cut to the requests that fit its pool, so that it takes about as long for
/// any model. The pool shrinks if the memory is short.
fn plan_sweep(shape: Shape) -> Result<Sweep, Failure> {
    let mut sweep = Sweep::new(shape, Transport::Tcp);
    loop {
        let fits = |&tokens: &u32| sweep.shape.bytes(tokens) <= u64::from(sweep.pool_mib) * MIB;
        sweep.tokens.truncate(sweep.tokens.partition_point(fits).max(1));
        match sweep.check() {
            Err(bench::Error::TooLittleMemory { .. }) if sweep.pool_mib > LEAST_POOL_MIB => {
                sweep.pool_mib /= 2;
            }
            checked => return Ok(checked.map(|()| sweep)?),
        }
    }
}
