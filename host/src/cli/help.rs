//! Orders the help of the commands that take a model: what to ask and in how much memory come first,
//! and the board last.
//!
//! `-h` also leaves out the flags that are marked `hide_short_help`; `--help` has all.

use clap::Command;

/// These come after every other heading, in this order.
const LAST_HEADINGS: [&str; 8] =
    ["Memory", "Answer", "Batch", "Prefix cache", "Speculation", "Board", "Routing", "Measuring"];

pub(super) fn everyday_flags_first(command: Command) -> Command {
    command.mut_subcommands(|verb| LAST_HEADINGS.into_iter().fold(verb, move_to_end))
}

/// clap lists headings in the order of their first flags, and moves a flag that it edits to the end.
fn move_to_end(verb: Command, heading: &str) -> Command {
    let flags = verb.get_arguments().filter(|flag| flag.get_help_heading() == Some(heading));
    let ids: Vec<_> = flags.map(|flag| flag.get_id().clone()).collect();
    ids.iter().fold(verb, |verb, id| verb.mut_arg(id, |flag| flag))
}
