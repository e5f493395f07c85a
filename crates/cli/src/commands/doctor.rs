//! `kvferry doctor`.

use kvferry_fleet::doctor::{Check, diagnose};
use kvferry_report::printable;

use crate::failure::Failure;
use crate::output;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<(), Failure> {
    let diagnosis = diagnose();
    if args.json {
        return output::print(kvferry_report::json_text(&diagnosis));
    }
    let mut lines = Vec::new();
    for Check { name, found, fix } in &diagnosis.checks {
        lines.push(format!("{name:18}{}", printable(found)));
        lines.extend(fix.iter().map(|fix| format!("{:18}-> {}", "", printable(fix))));
    }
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
