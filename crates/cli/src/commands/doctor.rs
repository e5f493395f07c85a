//! `kvferry doctor`.

use kvferry_fleet::doctor::{Check, diagnose, diagnose_pair};
use kvferry_report::printable;

use crate::failure::Failure;
use crate::output;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Check this running prefill server, and not the host. $VLLM_API_KEY is sent if it is set
    #[arg(long, value_name = "URL", requires = "decode")]
    prefill: Option<String>,
    /// And this decode server. It exits with 1 if the pair is not fit for traffic
    #[arg(long, value_name = "URL", requires = "prefill")]
    decode: Option<String>,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    if let (Some(prefill), Some(decode)) = (&args.prefill, &args.decode) {
        return check_pair(prefill, decode, args.json);
    }
    let diagnosis = diagnose();
    if args.json {
        return output::print(kvferry_report::json_text(&diagnosis));
    }
    let mut lines = lines_of(&diagnosis.checks);
    lines.push("\nWith a peer like this host, the engine would choose:".into());
    lines.extend(
        diagnosis.choices.iter().map(|(peer, transport)| format!("  {peer:28}{transport}")),
    );
    lines.push("\nEach transport that is faster than tcp needs:".into());
    lines.extend(
        diagnosis.conditions.iter().map(|(transport, needs)| format!("  {transport:10}{needs}")),
    );
    output::print(lines.join("\n") + "\n")
}

fn check_pair(prefill: &str, decode: &str, json: bool) -> Result<(), Failure> {
    let diagnosis = diagnose_pair(prefill, decode, api_key()?.as_deref())?;
    let text = || lines_of(&diagnosis.checks).join("\n") + "\n";
    output::print(if json { kvferry_report::json_text(&diagnosis) } else { text() })?;
    if diagnosis.fit { Ok(()) } else { Err(Failure::new("this pair is not fit for traffic")) }
}

fn lines_of(checks: &[Check]) -> Vec<String> {
    let mut lines = Vec::new();
    for Check { name, found, fix } in checks {
        lines.push(format!("{name:18}{}", printable(found)));
        lines.extend(fix.iter().map(|fix| format!("{:18}-> {}", "", printable(fix))));
    }
    lines
}

/// For the servers of either framework.
pub(super) fn api_key() -> Result<Option<String>, Failure> {
    std::env::var_os("VLLM_API_KEY").map(|it| it.into_string()).transpose().map_err(|_| {
        Failure::usage("the variable VLLM_API_KEY is not valid text; correct it or unset it")
    })
}
