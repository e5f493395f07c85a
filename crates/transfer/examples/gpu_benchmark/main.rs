//! Times the GPU's copy stage and whole pulls beside the driver's own copies, and prints Markdown.
//! `benchmarks/gpu/bundle` packs it for a GPU host.
#![allow(unsafe_code)]

mod cache;
mod calibrated;
mod driver;
mod rig;
mod sender;

use std::{process::ExitCode, time::Duration};

use cache::{Cache, PAGE_TOKENS, TOKEN_BYTES};
use kvferry_transfer::{Capabilities, Codec, Content};
use rig::{Path, Request, Rig, Way};

/// Each with the share of the plain copy that its copy stage should reach from 512 tokens up.
const PATHS: [(Path, &str, f64); 3] = [
    (Path::WithinGpu, "within the GPU", 0.70),
    (Path::ToHost, "to the host", 0.85),
    (Path::FromHost, "from the host", 0.85),
];
/// Beside a busy stream each of many calls may wait its turn, so a slow way gets fewer rounds.
const MOST_SECONDS: f64 = 2.0;
/// GB/s of bf16 that each codec's kernels should reach, in either direction.
const KERNEL_TARGET: f64 = 200.0;
/// The share of a pull's speed that its checksum should leave.
const CHECKSUM_TARGET: f64 = 0.9;
const WAYS: [Way; 4] = [Way::Plain, Way::CallPerPiece, Way::CopyStage, Way::WholePull];

fn main() -> ExitCode {
    let gpu = match Capabilities::probe().gpus.map(|names| names.into_iter().next()) {
        Ok(Some(name)) => name,
        none => {
            eprintln!(
                "error: {}",
                none.err().map_or("there is no GPU".into(), |it| it.to_string())
            );
            return ExitCode::FAILURE;
        }
    };
    let is_real = gpu != "stand-in";
    let sizes: &[usize] = if is_real { &[16, 512, 2048, 8192] } else { &[16, 96] };
    let cache = Cache { pages: 2 * sizes[sizes.len() - 1] / PAGE_TOKENS };
    match std::env::args().nth(1).as_deref() {
        Some(sender::FLAG) => sender::serve(cache),
        Some("--name") => println!("{gpu}"),
        _ => {
            let report = measure(cache, sizes, if is_real { 11 } else { 1 }, is_real);
            match is_real {
                true => println!("# {gpu}\n\n{report}"),
                false => println!("Every byte landed. The stand-in driver has no speed to report."),
            }
        }
    }
    ExitCode::SUCCESS
}

fn measure(cache: Cache, sizes: &[usize], rounds: usize, is_real: bool) -> String {
    let mut rig = Rig::new(cache);
    for (tokens, fragmented) in [(sizes[1], false), (sizes[sizes.len() - 1], true)] {
        rig.check(&Request::new(cache, tokens, fragmented, 1));
    }
    let cases =
        [false, true].into_iter().flat_map(|layout| sizes.iter().map(move |&it| (it, layout)));
    let idle = table(&mut rig, cache, &Vec::from_iter(cases), rounds, true);
    let codecs = codec_tables(&mut rig, cache, sizes[sizes.len() - 2], rounds);
    let ((), alone) = driver::beside_busy_stream(|| std::thread::sleep(Duration::from_millis(300)));
    let cases = [(sizes[1], true), (sizes[sizes.len() - 1], true)];
    let (busy, _) = driver::beside_busy_stream(|| table(&mut rig, cache, &cases, rounds, false));
    let mut slowed = String::new();
    for (path, name, _) in PATHS {
        let request = Request::new(cache, cases[1].0, true, 0);
        let copy = || (0..rounds).map(|_| rig.time(path, Way::CopyStage, &request)).count();
        let (_, beside) = driver::beside_busy_stream(copy);
        slowed += &format!(" While the copy stage runs flat out {name}, {beside:.2?}.");
    }
    format!(
        "Milliseconds and GB/s: the median of up to {rounds} interleaved rounds. A whole pull to the host \
         goes on over TCP to the other process's pool on the GPU.\n\n{idle}\n{codecs}\n\
         ## Beside a busy compute stream\n\nIt runs in the receiver, so a sender over TCP also has to \
         share the GPU with another process.\n\n{busy}\nA compute kernel takes {alone:.2?} alone.{slowed}\n\n{}",
        calibrated::report(is_real, rounds, alone)
    )
}

fn table(
    rig: &mut Rig,
    cache: Cache,
    cases: &[(usize, bool)],
    rounds: usize,
    judged: bool,
) -> String {
    let mut text =
        "| Path | Pages | Tokens | One `cuMemcpy` | A call for each piece | Copy stage | \
                    Its share of one copy | Whole pull |\n|---|---|--:|--:|--:|--:|--:|--:|\n"
            .to_owned();
    for (path, name, target) in PATHS {
        for &(tokens, fragmented) in cases {
            // A pull over TCP crosses the bus both ways, and has its row under the first.
            let ways = &WAYS[..if path == Path::FromHost { 3 } else { 4 }];
            let mut times = vec![Vec::new(); ways.len()];
            for (number, way) in (0..ways.len()).cycle().take((1 + rounds) * ways.len()).enumerate()
            {
                if times[way].iter().sum::<f64>() < MOST_SECONDS {
                    let request =
                        Request::new(cache, tokens, fragmented, number + number / ways.len());
                    times[way].push(rig.time(path, ways[way], &request).as_secs_f64());
                }
            }
            let medians = Vec::from_iter(times.into_iter().map(median));
            let rate = |seconds: f64| (tokens * TOKEN_BYTES) as f64 / seconds / 1e9;
            let cell = |&it: &f64| format!("{:.3} ({:.1})", it * 1e3, rate(it));
            let [plain, per_piece, stage, pull] =
                [0, 1, 2, 3].map(|way| medians.get(way).map(cell).unwrap_or_default());
            let share = medians[0] / medians[2];
            let verdict = if judged && tokens >= 512 && share < target { ", missed" } else { "" };
            let (pages, share) =
                (if fragmented { "fragmented" } else { "contiguous" }, 100.0 * share);
            text += &format!(
                "| {name} | {pages} | {tokens} | {plain} | {per_piece} | {stage} | \
                 {share:.0}%{verdict} | {pull} |\n"
            );
        }
    }
    text
}

fn codec_tables(rig: &mut Rig, cache: Cache, tokens: usize, rounds: usize) -> String {
    let rate = |time: Duration| (tokens * TOKEN_BYTES) as f64 / time.as_secs_f64() / 1e9;
    let verdict = |is_met| if is_met { "" } else { ", missed" };
    let mut text = format!(
        "## Codecs and the checksum\n\nGB/s of bf16, for {tokens} fragmented tokens. A kernel's figure leaves out the bus \
         and the host.\n\n| Codec | Encoding keys | Decoding keys | Encoding values | Decoding values |\n|---|--:|--:|--:|--:|\n"
    );
    for codec in &Codec::UNIFORM[1..] {
        let request = Request::new(cache, tokens, true, 0);
        let times = [Content::Keys, Content::Values]
            .map(|it| rig.codec_kernels(&request, codec, it, 2 * rounds as u32));
        let cell =
            |&it: &Duration| format!(" {:.0}{} |", rate(it), verdict(rate(it) >= KERNEL_TARGET));
        text +=
            &format!("| {codec} |{}\n", String::from_iter(times.as_flattened().iter().map(cell)));
    }
    let over_tcp = Codec::UNIFORM.map(|codec| (Path::ToHost, "TCP", codec));
    let pulls =
        Vec::from_iter(over_tcp.into_iter().chain([(Path::WithinGpu, "CUDA IPC", Codec::Raw)]));
    let mut rates = vec![[Vec::new(), Vec::new()]; pulls.len()];
    for round in 0..=rounds {
        for (index, (path, _, codec)) in pulls.iter().enumerate() {
            for (turn, checksum) in [false, true].into_iter().enumerate() {
                let request = Request::new(cache, tokens, true, round + 2 * index + turn);
                rates[index][turn].push(rate(rig.pull(*path, &request, codec.clone(), checksum)));
            }
        }
    }
    text += "\n| A whole pull over | Codec | GB/s | With the checksum |\n|---|---|--:|--:|\n";
    for ((_, name, codec), [plain, summed]) in
        pulls.iter().zip(rates.into_iter().map(|it| it.map(median)))
    {
        let verdict = verdict(summed >= CHECKSUM_TARGET * plain);
        text += &format!("| {name} | {codec} | {plain:.1} | {summed:.1}{verdict} |\n");
    }
    text
}

/// The first round warms up, and counts only if it is the only one.
fn median(mut values: Vec<f64>) -> f64 {
    if values.len() > 1 {
        values.remove(0);
    }
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
