//! `kvferry plan`.

use std::io::Write;
use std::path::PathBuf;

use clap::{ArgGroup, value_parser};
use kvferry_fleet::plan::{CacheDtype, Link, Plan};
use kvferry_fleet::traffic::{Lengths, Traffic};
use kvferry_results::plan::Workers;
use kvferry_transfer::Codebook;

use crate::failure::Failure;
use crate::share::parse_share;
use crate::{destinations, output};

const AFTER_HELP: &str = "\
Examples:
  kvferry plan --model HuggingFaceTB/SmolLM2-135M-Instruct --tokens 8192 --link 25
  kvferry plan --model config.json --tokens 2048:0.8,32768:0.2 --rate 4 --budget 200ms --link 100
  kvferry plan --model config.json --trace requests.jsonl --rate 20 --prefill-workers 8 \\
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
    /// How keys and values are stored; auto follows the checkpoint, as vLLM does
    #[arg(long, value_name = "auto|bf16|fp8", default_value = "auto")]
    cache_dtype: CacheDtype,
    /// Tokens in the prompt; or a mix of lengths with their shares, as in 512:0.7,8192:0.3
    #[arg(long, value_name = "N")]
    tokens: Option<Lengths>,
    /// Or take the mix from a request log or from timings, in JSON, JSON Lines or CSV
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Each worker's link, nominal, in Gbit/s; or with a unit, as in 800Mbit or 12.5GB/s
    #[arg(long, value_name = "SPEED", value_parser = gigabits)]
    link: Option<f64>,
    /// Or take the link, with its stalls, from timings that `kvferry bench` wrote
    #[arg(long, value_name = "FILE.json")]
    transfer: Option<PathBuf>,
    /// What one rank reaches in a prefill
    #[arg(long, value_name = "N", default_value = "400", value_parser = positive)]
    prefill_tflops: f64,
    /// Cores that run the codec on each rank
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..=64))]
    cores: u32,
    /// Adds the calibrated codec, with the ratio that `kvferry calibrate` measured
    #[arg(long, value_name = "FILE.safetensors")]
    codebook: Option<PathBuf>,
    /// Its transforms run on the GPU, and are taken to cost no time
    #[arg(long, requires = "codebook")]
    gpu_transforms: bool,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    /// Also write a page that plots p99 against load
    #[arg(long, value_name = "FILE.html")]
    html: Option<PathBuf>,

    /// Requests a second, in all [default: 1]
    #[arg(long, value_name = "N", value_parser = positive, help_heading = TRAFFIC)]
    rate: Option<f64>,
    /// The most that the transfer may add to the first token at p99, as in 200ms or 1.5s
    #[arg(long, value_name = "TIME", value_parser = seconds, help_heading = TRAFFIC)]
    budget: Option<f64>,
    /// The share of each prompt that the decode worker already holds, as in 0.3 or 30%
    #[arg(long, value_name = "SHARE", default_value = "0", value_parser = share, help_heading = TRAFFIC)]
    prefix_hits: f64,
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
    /// Arrivals to simulate [default: 10000 for each worker of the smaller side, up to 100000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000), help_heading = TRAFFIC)]
    requests: Option<u32>,
    /// Chooses the arrivals; `kvferry bench` makes the same ones from it
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = TRAFFIC)]
    seed: u64,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    let Args { cache_dtype, prefill_tflops, cores, prefix_hits, seed, .. } = *args;
    let inputs = [&Some(args.model.as_str().into()), &args.trace, &args.transfer, &args.codebook];
    let inputs: Vec<PathBuf> = inputs.into_iter().flatten().cloned().collect();
    destinations::check(args.html.as_deref().as_slice(), &inputs)?;
    let link = match &args.transfer {
        Some(path) => Link::measured(path)?,
        None => Link::rated(args.link.expect("one of the two is required")),
    };
    let lengths = match &args.trace {
        Some(path) => Lengths::read(path)?,
        None => args.tokens.clone().expect("one of the two is required"),
    };
    let (senders, receivers) = (args.prefill_workers, args.decode_workers);
    let requests = args.requests.unwrap_or(10_000 * senders.min(receivers).min(10)) as usize;
    let plan = Plan {
        model: args.model.clone(),
        cache_dtype,
        simulate: args.rate.or(args.budget).is_some()
            || args.html.is_some()
            || lengths.shares().len() > 1
            || senders.max(receivers) > 1,
        traffic: Traffic { lengths, rate: args.rate.unwrap_or(1.0), requests, seed, prefix_hits },
        link,
        prefill: Workers { count: senders, ranks: args.prefill_tp },
        decode: Workers { count: receivers, ranks: args.decode_tp },
        budget_s: args.budget,
        prefill_tflops,
        cores,
        codebook: args.codebook.as_ref().map(Codebook::open).transpose()?,
        transforms_on_gpu: args.gpu_transforms,
    }
    .run()?;
    let page = |out: &mut dyn Write| out.write_all(kvferry_report::plan_page(&plan).as_bytes());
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

fn share(text: &str) -> Result<f64, &'static str> {
    let share = parse_share(text);
    share.filter(|it| (0.0..1.0).contains(it)).ok_or("expected a share below 1, such as 0.3 or 30%")
}

fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok().filter(|number| (1e-6..=1e9).contains(number));
    number.ok_or("expected a number from 0.000001 to a billion")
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
