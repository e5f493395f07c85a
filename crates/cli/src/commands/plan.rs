//! `kvferry plan`.

use std::path::PathBuf;

use clap::ArgGroup;
use kvferry_jobs::plan::{Link, Plan};
use kvferry_transfer::Codebook;

use crate::failure::Failure;
use crate::output;

const AFTER_HELP: &str = "\
Examples:
  kvferry plan --model HuggingFaceTB/SmolLM2-135M-Instruct --tokens 8192 --link 25
  kvferry plan --model config.json --tokens 32768 --transfer transfer.json --rate 4";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP, allow_negative_numbers = true)]
#[command(group = ArgGroup::new("speed").args(["link", "transfer"]).required(true))]
pub(crate) struct Args {
    /// A name on the Hugging Face hub, a folder, or a config.json. Only the config is read
    #[arg(long, value_name = "M")]
    model: String,
    /// Tokens in the prompt
    #[arg(long, visible_alias = "ctx", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    tokens: u32,
    /// The link's nominal speed in Gbit/s; or with a unit, as in 800Mbit or 12.5GB/s
    #[arg(long, value_name = "SPEED", value_parser = gigabits)]
    link: Option<f64>,
    /// Or take the link from timings that `kvferry bench` wrote
    #[arg(long, value_name = "FILE.json")]
    transfer: Option<PathBuf>,
    /// Requests a second that the link must carry
    #[arg(long, value_name = "N", default_value = "1", value_parser = positive)]
    rate: f64,
    /// What the decode worker would reach in a prefill of its own
    #[arg(long, value_name = "N", default_value = "400", value_parser = positive)]
    prefill_tflops: f64,
    /// Cores that run the codec on each side
    #[arg(long, value_name = "N", default_value_t = 4)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=64))]
    cores: u32,
    /// Adds the calibrated codec, with the ratio that `kvferry calibrate` measured
    #[arg(long, value_name = "FILE.safetensors")]
    codebook: Option<PathBuf>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    let Args { tokens, rate, prefill_tflops, cores, .. } = *args;
    let link = match &args.transfer {
        Some(path) => Link::measured(path)?,
        None => Link::rated(args.link.expect("one of the two is required")),
    };
    let (model, tokens) = (args.model.clone(), tokens.into());
    let codebook = args.codebook.as_ref().map(Codebook::open).transpose()?;
    let plan = Plan { model, tokens, link, rate, prefill_tflops, cores, codebook }.run()?;
    output::print(if args.json {
        kvferry_report::json_text(&plan)
    } else {
        kvferry_report::plan_text(&plan)
    })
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
