//! `forebay completions`: a script that lets a shell complete verbs and flags.

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Verb, print};
use crate::Error;

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  forebay completions bash > ~/.local/share/bash-completion/completions/forebay
  forebay completions fish > ~/.config/fish/completions/forebay.fish
  source <(forebay completions zsh)")]
pub(super) struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub(super) fn run(args: &Args) -> Result<(), Error> {
    // The generator would also offer the hidden verbs.
    let all = Verb::command();
    let shown = all.get_subcommands().filter(|verb| !verb.is_hide_set()).cloned();
    let mut command =
        clap::Command::new("forebay").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "forebay", &mut script);
    print(String::from_utf8_lossy(&script))
}
