//! `kvferry plan`.

use std::io::Write;
use std::path::PathBuf;

use clap::{ArgGroup, value_parser};
use kvferry_fleet::plan::{CacheDtype, Link, Plan};
use kvferry_fleet::traffic::Lengths;
use kvferry_results::plan::Workers;
use kvferry_transfer::Codebook;

use crate::failure::Failure;
use crate::traffic::{TrafficArgs, positive, share};
use crate::{destinations, output};

const AFTER_HELP: &str = "\
Examples:
  kvferry plan --model HuggingFaceTB/SmolLM2-135M-Instruct --tokens 8192 --link 25
  kvferry plan --model config.json --tokens 2048:0.8,32768:0.2 --rate 4 --budget 200ms --link 100
  kvferry plan --model config.json --trace requests.jsonl --prefill-workers 8 \\
    --decode-workers 2 --transfer transfer.json --budget 500ms --html plan.html";
const TRAFFIC: &str = "Traffic";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP, allow_negative_numbers = true)]
#[command(group = ArgGroup::new("speed").args(["link", "transfer"]).required(true))]
#[command(group = ArgGroup::new("lengths").args(["tokens", "trace"]).required(true))]
pub(crate) struct Args {
    /// A name on the Hugging Face hub, a folder, or a config.json. Only the config is read
    #[arg(long, value_name = "M")]
    model: String,
    /// How keys and values are stored; auto (as the checkpoint asks), bf16, fp8, fp8_e5m2 or fp8_plain
    #[arg(long, value_name = "TYPE", default_value = "auto")]
    cache_dtype: CacheDtype,
    /// Tokens in the prompt; or a mix of lengths with their shares, as in 512:0.7,8192:0.3
    #[arg(long, value_name = "N")]
    tokens: Option<Lengths>,
    /// Each worker's link, nominal, in Gbit/s; or with a unit, as in 800Mbit or 12.5GB/s
    #[arg(long, value_name = "SPEED", value_parser = gigabits)]
    link: Option<f64>,
    /// Or take the link, with its stalls, from timings that `kvferry bench` wrote
    #[arg(long, value_name = "FILE.json")]
    transfer: Option<PathBuf>,
    /// All workers share that one link, as between two sites
    #[arg(long)]
    shared_link: bool,
    /// The link's round trip, as in 30ms
    #[arg(long, value_name = "TIME", value_parser = seconds, conflicts_with = "transfer")]
    round_trip: Option<f64>,
    /// What one rank reaches in a prefill
    #[arg(long, value_name = "N", default_value = "400", value_parser = positive)]
    prefill_tflops: f64,
    /// Cores that run the codec on each rank
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..=64))]
    cores: u32,
    /// Gives the calibrated codec the ratio that `kvferry calibrate` measured, in place of an estimate
    #[arg(long, value_name = "FILE.safetensors")]
    codebook: Option<PathBuf>,
    /// That codec's transforms run on the GPU, and are taken to cost no time
    #[arg(long)]
    gpu_transforms: bool,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    /// Also write a page that plots p99 against load
    #[arg(long, value_name = "FILE.html")]
    html: Option<PathBuf>,

    #[command(flatten, next_help_heading = TRAFFIC)]
    traffic: TrafficArgs,
    /// The most that the transfer may add to the first token at p99, as in 200ms or 1.5s
    #[arg(long, value_name = "TIME", value_parser = seconds, help_heading = TRAFFIC)]
    budget: Option<f64>,
    /// Workers that send
    #[arg(long, value_name = "N", default_value = "1", value_parser = some(), help_heading = TRAFFIC)]
    prefill_workers: u32,
    /// The tensor-parallel ranks of each
    #[arg(long, value_name = "N", default_value = "1", value_parser = some(), help_heading = TRAFFIC)]
    prefill_tp: u32,
    /// Workers that receive
    #[arg(long, value_name = "N", default_value = "1", value_parser = some(), help_heading = TRAFFIC)]
    decode_workers: u32,
    /// The tensor-parallel ranks of each
    #[arg(long, value_name = "N", default_value = "1", value_parser = some(), help_heading = TRAFFIC)]
    decode_tp: u32,
    /// The share of a decode worker's time that decoding takes. Without a transfer it computes prompts in the rest
    #[arg(long, value_name = "SHARE", default_value = "50%", value_parser = share, help_heading = TRAFFIC)]
    decode_busy: f64,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    let Args { cache_dtype, prefill_tflops, cores, decode_busy, .. } = *args;
    let inputs =
        [&Some(args.model.as_str().into()), &args.traffic.trace, &args.transfer, &args.codebook];
    let inputs: Vec<PathBuf> = inputs.into_iter().flatten().cloned().collect();
    destinations::check(args.html.as_deref().as_slice(), &inputs)?;
    let mut link = match &args.transfer {
        Some(path) => Link::measured(path)?,
        None => Link::rated(args.link.expect("one of the two is required")),
    };
    (link.is_shared, link.round_trip_s) = (args.shared_link, args.round_trip.unwrap_or(0.0));
    let (senders, receivers) = (args.prefill_workers, args.decode_workers);
    let traffic = args.traffic.traffic(args.tokens.clone(), [senders, receivers])?;
    let arrivals = traffic.arrivals(10_000 * senders.min(receivers).min(10) as usize);
    drop(traffic);
    let mut job = Plan {
        model: args.model.clone(),
        cache_dtype,
        simulate: args.traffic.rate.or(args.budget).is_some()
            || args.tokens.as_ref().is_none_or(|it| it.shares().len() > 1)
            || senders.max(receivers) > 1,
        arrivals,
        link,
        workers: [
            Workers { count: senders, ranks: args.prefill_tp },
            Workers { count: receivers, ranks: args.decode_tp },
        ],
        decode_busy,
        budget_s: args.budget,
        prefill_tflops,
        cores,
        codebook: args.codebook.as_ref().map(Codebook::open).transpose()?,
        transforms_on_gpu: args.gpu_transforms,
    };
    let plan = job.run()?;
    // The page always plots some traffic, but asking for a page must not change the answer.
    let plotted = args.html.is_some() && !std::mem::replace(&mut job.simulate, true);
    let plotted = plotted.then(|| job.run()).transpose()?;
    let html = || kvferry_report::plan_page(&plan, plotted.as_ref().unwrap_or(&plan));
    let page = |out: &mut dyn Write| out.write_all(html().as_bytes());
    let saved = args.html.iter().try_for_each(|path| output::save(path, page));
    let text =
        if args.json { kvferry_report::json_text(&plan) } else { kvferry_report::plan_text(&plan) };
    output::print_after(saved, text)
}

fn some() -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=4096)
}

/// The unit is needed, since 200 may mean either.
fn seconds(text: &str) -> Result<f64, &'static str> {
    let text = text.trim().to_lowercase();
    match (text.strip_suffix("ms"), text.strip_suffix('s')) {
        (Some(number), _) => positive(number).map(|it| it / 1e3),
        (_, Some(number)) => positive(number),
        _ => Err("expected a time with its unit, such as 200ms or 1.5s"),
    }
}

/// The one place where case matters: `Gb` is bits and `GB` is bytes.
fn gigabits(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches(|c: char| c.is_alphabetic() || c == '/');
    let unit = text.trim()[number.len()..].trim_end_matches("/s");
    let scale = match (unit, unit.to_ascii_lowercase().as_str()) {
        ("GB" | "GBps", _) => 8.0,
        ("MB" | "MBps", _) => 8e-3,
        ("Gb", _) | (_, "" | "g" | "gbit" | "gbps" | "gbe") => 1.0,
        ("Mb", _) | (_, "m" | "mbit" | "mbps") => 1e-3,
        _ => return Err("expected a speed such as 25, 25Gbit, 800Mbit or 12.5GB/s"),
    };
    positive(number).map(|speed| speed * scale)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_and_bytes_are_told_apart_or_the_speed_is_refused() {
        for text in ["2", "2G", "2 Gbit/s", "2gbps", "2Gb/s", "2000Mbit", "0.25GB/s", "250MB"] {
            assert_eq!(gigabits(text), Ok(2.0), "{text}");
        }
        for text in ["2gb", "fast", "0", "-1", "nan", "inf", "2,5", ""] {
            assert!(gigabits(text).is_err(), "{text}");
        }
    }
}
