//! `kvferry bench`.

mod access;
mod load;

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{ArgGroup, ValueEnum};
use kvferry_files::write_json;
use kvferry_fleet::bench::{
    self, ClientOutcome, Codebook, Listener, Load, Placement, Sender, Servers, Sweep, Transport,
};
use kvferry_host::MIB;
use kvferry_results::transfer::TransferResult;

use self::access::AccessArgs;
use self::load::LoadArgs;
use crate::failure::Failure;
use crate::progress::Progress;
use crate::{destinations, output, second_process};

const AFTER_HELP: &str = "\
Between two processes of this host:
  kvferry bench --transport tcp --tokens 16,512,8192 --out transfer.json

Under load, from eight processes:
  kvferry bench --senders 8 --rate 50 --requests 1000 --tokens 16:0.7,512:0.3 --out load.json

A request log's own arrivals:
  kvferry bench --trace requests.jsonl --bytes-per-token 4096 --out load.json

Between two hosts, with the same KVFERRY_SECRET in the environment of both:
  sender$    kvferry bench --listen 0.0.0.0:7400
  receiver$  kvferry bench --connect sender:7400 --out transfer.json

Through running vLLM or SGLang servers:
  kvferry bench --prefill localhost:8100 --decode localhost:8200 --out transfer.json";

/// On a CPU the calibrated codec would take minutes over the larger default sizes.
const MOST_CALIBRATED_TOKENS: u32 = 4096;

/// What servers decide for themselves.
const ENGINE_FLAGS: [&str; 14] = [
    "two_hosts",
    "model",
    "bytes_per_token",
    "transport",
    "layout",
    "beside",
    "private_memory",
    "checksum",
    "codec",
    "codebook",
    "gpu",
    "connections",
    "pool_mib",
    "tls_cert",
];

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP, group = ArgGroup::new("two_hosts").args(["listen", "connect"]))]
pub(crate) struct Args {
    /// Where to write the timings
    #[arg(long, value_name = "FILE.json", required_unless_present_any = ["listen", "serve_parent"])]
    out: Option<PathBuf>,
    #[command(flatten)]
    sweep: SweepArgs,
    /// The codebook of the calibrated codec, from `kvferry calibrate`. A listener needs it too
    #[arg(long, value_name = "FILE")]
    codebook: Option<PathBuf>,
    /// Pull from a `bench --listen`. Addresses of several of its NICs, with commas, add up.
    /// A load takes the flag once for each listener
    #[arg(long, value_name = "HOST:PORT", value_parser = addresses, help_heading = "Two hosts")]
    connect: Vec<String>,
    /// Be the sender for one client after another. Port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", value_parser = address, help_heading = "Two hosts")]
    #[arg(conflicts_with_all = ["out", "SweepArgs", "TrafficArgs", "senders"])]
    listen: Option<String>,
    /// The largest pool that a client can make a listener allocate
    #[arg(long, value_name = "MIB", default_value_t = 16384, help_heading = "Two hosts")]
    #[arg(conflicts_with = "out", value_parser = clap::value_parser!(u32).range(1..))]
    max_pool_mib: u32,
    /// Drive this prefill server; a load takes several. $VLLM_API_KEY is sent if it is set
    #[arg(long, value_name = "URL", requires = "decode", help_heading = "Through servers")]
    #[arg(conflicts_with_all = ENGINE_FLAGS)]
    prefill: Vec<String>,
    /// And this decode server. Both run kvferry, or both vLLM's NixlConnector
    #[arg(long, value_name = "URL", requires = "prefill", help_heading = "Through servers")]
    decode: Option<String>,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    access: AccessArgs,
    /// Be the second process of a local sweep.
    #[arg(long, hide = true)]
    serve_parent: bool,
}

#[derive(Debug, clap::Args)]
struct SweepArgs {
    /// Take the cache's shape from a name on the Hugging Face hub, a folder or a config.json
    #[arg(long, value_name = "M")]
    model: Option<String>,
    /// How that model's keys and values are stored: auto (as its checkpoint asks), bf16, fp8, fp8_e5m2 or fp8_plain
    #[arg(long, value_name = "TYPE", default_value = "auto", requires = "model")]
    #[arg(conflicts_with_all = ["bytes_per_token", "prefill"])]
    cache_dtype: bench::CacheDtype,
    /// Or make a shape of this size [default: 98304]
    #[arg(long, value_name = "N", conflicts_with = "model")]
    bytes_per_token: Option<u64>,
    /// What carries the bytes
    #[arg(long, value_enum, ignore_case = true, default_value = "tcp")]
    transport: TransportFlag,
    /// Request sizes, in order [default: 16, then 512 doubling to 131072, as far as memory allows].
    /// With --rate a mix, which may give shares, as in 512:0.7,4096:0.3 [default: 16,512,2048]
    #[arg(long, value_name = "N,N,...", value_delimiter = ',')]
    tokens: Vec<String>,
    /// Where a request's pages lie in the pools
    #[arg(long, value_enum, ignore_case = true, default_value = "contiguous")]
    layout: LayoutFlag,
    /// Requests of each size. Every one is reported, the first too
    #[arg(long, value_name = "N", default_value_t = bench::DEFAULT_REPEAT)]
    repeat: u32,
    /// Idle this long between requests
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "0")]
    gap: Duration,
    /// Keep a second request of this size running meanwhile
    #[arg(long, value_name = "TOKENS", value_parser = token_count)]
    beside: Option<u32>,
    /// With shm: keep the sender's pool private, and read it with process_vm_readv
    #[arg(long)]
    private_memory: bool,
    /// Time the engine's end-to-end checksum too
    #[arg(long)]
    checksum: bool,
    #[arg(long, value_name = "NAME", default_value = "raw", help = format!("With tcp or ucx: {}", kvferry_transfer::Codec::choices(None, "--codebook")))]
    codec: String,
    /// Keep both pools on the GPU with this ordinal; shm then means CUDA IPC
    #[arg(long, value_name = "N", conflicts_with = "private_memory")]
    gpu: Option<u16>,
    /// TCP connections for large requests [default: the engine's]
    #[arg(long, value_name = "N")]
    connections: Option<usize>,
    /// The least memory that requests rotate through on each side, so that their pages are cold
    #[arg(long, value_name = "MIB", default_value_t = bench::DEFAULT_POOL_MIB)]
    pool_mib: u32,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum TransportFlag {
    /// TCP, even within one host
    Tcp,
    /// Shared memory, within one host
    Shm,
    /// One-sided reads through UCX: RDMA where there is a card
    Ucx,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum LayoutFlag {
    /// In ascending order
    Contiguous,
    /// Shuffled, and differently on each side
    Fragmented,
}

impl SweepArgs {
    fn sweep(&self, load: Option<Load>, codebook: Option<Codebook>) -> Result<Sweep, Failure> {
        let transport = match (self.transport, self.private_memory) {
            (TransportFlag::Tcp, false) => Transport::Tcp,
            (TransportFlag::Shm, false) => Transport::Shm,
            (TransportFlag::Shm, true) => Transport::PrivateMemory,
            (TransportFlag::Ucx, false) => Transport::Ucx,
            (_, true) => {
                return Err(Failure::usage("--private-memory needs --transport shm"));
            }
        };
        let shape = match (&self.model, self.bytes_per_token) {
            (Some(model), _) => bench::model_shape(model, self.cache_dtype)?,
            (None, Some(bytes)) => bench::shape_of_size(bytes).map_err(failure)?.into(),
            (None, None) => {
                codebook.as_ref().map_or(bench::DEFAULT_SHAPE.into(), bench::codebook_shape)
            }
        };
        let mut sweep = Sweep::new(shape, transport);
        sweep.model.clone_from(&self.model);
        sweep.placement = match self.layout {
            LayoutFlag::Contiguous => Placement::Contiguous,
            LayoutFlag::Fragmented => Placement::Fragmented,
        };
        if load.is_none() && !self.tokens.is_empty() {
            let count = |text: &String| {
                let hint = if text.contains(':') { "; shares need --rate" } else { "" };
                token_count(text)
                    .map_err(|why| Failure::usage(format_args!("--tokens {text:?}: {why}{hint}")))
            };
            sweep.tokens = self.tokens.iter().map(count).collect::<Result<_, _>>()?;
        }
        (sweep.load, sweep.codebook) = (load, codebook);
        sweep.repeat = self.repeat;
        sweep.gap = self.gap;
        sweep.beside = self.beside;
        sweep.checksum = self.checksum;
        sweep.connections = self.connections;
        sweep.pool_mib = self.pool_mib;
        sweep.codec.clone_from(&self.codec);
        sweep.gpu = self.gpu;
        Ok(sweep)
    }
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    let Some(out) = &args.out else { return serve(args) };
    let inputs = [&args.load.traffic.trace, &args.codebook].into_iter().flatten().cloned();
    destinations::check(&[out], &Vec::from_iter(inputs.chain(args.access.files())))?;
    let load = args.load.load(&args.sweep.tokens, args.connect.len() + args.prefill.len())?;
    let mut sweep =
        args.sweep.sweep(load, args.codebook.as_ref().map(Codebook::open).transpose()?)?;
    let api_key = args.decode.as_ref().map(|_| super::doctor::api_key()).transpose()?.flatten();
    let find = |decode| Servers::find(&args.prefill, decode, api_key.as_deref());
    let servers = args.decode.as_deref().map(find).transpose()?;
    let by_default = args.sweep.tokens.is_empty() && sweep.load.is_none();
    let note = by_default.then(|| trim(&mut sweep, servers.as_ref(), args)).flatten();
    note.iter().for_each(|note| output::tell(format_args!("note: {note}")));
    let mut result = match servers {
        Some(servers) => with_bar(|progress| servers.run(&sweep, progress)),
        None => run_sweep(&sweep, &args.connect, &args.access, args.codebook.as_deref()),
    }?;
    result.notes.extend(note);
    output::print_after(write_json(out, &result), kvferry_report::transfer_text(&result))
}

/// Drops the default sizes that cannot run here, and says which.
fn trim(sweep: &mut Sweep, servers: Option<&Servers>, args: &Args) -> Option<String> {
    let (dropped, want) = match servers {
        None if sweep.codebook.is_some() => {
            let quick = sweep.tokens.partition_point(|&it| it <= MOST_CALIBRATED_TOKENS);
            let slow = sweep.tokens.split_off(quick);
            let large = sweep.drop_sizes_that_do_not_fit(args.connect.is_empty());
            if large.is_empty() { (slow, "time") } else { (large, "memory") }
        }
        None => (sweep.drop_sizes_that_do_not_fit(args.connect.is_empty()), "memory"),
        Some(servers) => {
            let fitting =
                sweep.tokens.partition_point(|&it| u64::from(it) <= servers.most_tokens());
            (sweep.tokens.split_off(fitting.max(1)), "context")
        }
    };
    dropped.first().map(|first| {
        format!("Sizes from {first} tokens up were left out because they need too much {want}.")
    })
}

/// Runs a sweep between this process and a second one.
pub(super) fn run_locally(sweep: &Sweep) -> Result<TransferResult, Failure> {
    run_sweep(sweep, &[], &AccessArgs::default(), None)
}

fn run_sweep(
    sweep: &Sweep,
    listeners: &[String],
    flags: &AccessArgs,
    codebook: Option<&Path>,
) -> Result<TransferResult, Failure> {
    let access = flags.load(!listeners.is_empty())?;
    if access.tls.is_some() && sweep.transport != Transport::Tcp {
        return Err(Failure::usage("TLS does not cover shared memory or UCX; use --transport tcp"));
    }
    let process = |_| {
        let mut command = second_process::command("bench")?;
        command.args(flags.tls_flags());
        command.args(codebook.iter().flat_map(|path| ["--codebook".as_ref(), path.as_os_str()]));
        Ok(Sender::Process(command.into()))
    };
    let senders = match listeners {
        // One too many is enough to be refused.
        [] => (0..sweep.senders().min(bench::MAX_SENDERS + 1)).map(process).collect(),
        _ => Ok::<_, Failure>(listeners.iter().cloned().map(Sender::Listener).collect()),
    }?;
    with_bar(|progress| bench::run(sweep, senders, access, progress))
}

fn with_bar(
    sweep: impl FnOnce(&dyn Fn(f64)) -> Result<TransferResult, bench::Error>,
) -> Result<TransferResult, Failure> {
    let progress = Progress::new("Transferring");
    progress.set(0.0);
    sweep(&|share| progress.set(share)).map_err(failure)
}

fn serve(args: &Args) -> Result<(), Failure> {
    let access = args.access.load(args.listen.is_some())?;
    let codebook = args.codebook.as_ref().map(Codebook::open).transpose()?;
    let Some(address) = &args.listen else { return Ok(bench::serve_parent(access, codebook)?) };
    let listener = Listener::bind(address, access, u64::from(args.max_pool_mib) * MIB, codebook);
    let listener = listener.map_err(|error| match error {
        bench::Error::Unguarded => Failure::usage(format_args!(
            "listening on {address} lets other hosts in: set KVFERRY_SECRET, or pass \
             --secret-file, the --tls flags or --allow-unauthenticated"
        )),
        other => other.into(),
    })?;
    output::print(format_args!("listening on {}\n", listener.address()))?;
    listener.serve(|ClientOutcome { client, outcome }| match outcome {
        Ok(()) => output::tell(format_args!("{client}: served")),
        Err(error) => output::tell(format_args!("{client}: {error}")),
    })
}

fn failure(error: bench::Error) -> Failure {
    match error {
        bench::Error::Invalid(message) => Failure::usage(message),
        other => other.into(),
    }
}

fn token_count(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().map_err(|_| "expected a whole number of tokens, such as 512")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("expected a number of seconds, such as 0.5")
}

fn address(text: &str) -> Result<String, &'static str> {
    match text.trim().rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
            Ok(text.trim().into())
        }
        _ => Err("expected a host and a port, such as 127.0.0.1:7400 or [::1]:7400"),
    }
}

fn addresses(text: &str) -> Result<String, &'static str> {
    Ok(text.split(',').map(address).collect::<Result<Vec<_>, _>>()?.join(","))
}
