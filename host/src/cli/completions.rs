//! `forebay completions`: a script that lets a shell complete subcommands and flags.

use clap_complete::Shell;

use super::console::print;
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

pub(super) fn run(args: &Args, mut command: clap::Command) -> Result<(), Error> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "forebay", &mut script);
    print(String::from_utf8_lossy(&script))
}
