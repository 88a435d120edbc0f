//! The `forebay` command: parses the command line, runs a subcommand, and turns an error into an
//! exit status. Each subcommand has a module; the others hold the flags and output that they share.

mod answer_flags;
mod answer_text;
mod batch;
mod bench;
mod bottleneck;
mod chat;
mod completions;
mod console;
mod constraints;
mod devices;
mod engine;
mod firmware;
mod flags;
mod follower;
pub mod fuzzing;
mod help;
mod hub;
mod inspect;
mod json_object;
mod mtp;
mod output;
mod perplexity;
mod plan;
mod prefix_cache_flags;
mod probe;
mod profile;
mod progress;
mod prompt;
mod prompt_file;
mod routing;
mod run;
mod run_flags;
mod sampling_flags;
mod selftest;
mod serve;
mod server_log;
mod stdin;
mod summary;
mod system_prompt;
mod text_file;
mod text_room;
mod ulimit;
mod update;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use forebay_driver::device::serve_if_board_process;
use forebay_driver::engine::EngineError;
use forebay_os::ranks::Ranks;

use crate::error::{Cause, Error, ErrorKind};

/// An exit status.
const DOES_NOT_FIT: u8 = 3;

/// Runs language models that do not fit in memory.
#[derive(Debug, Parser)]
#[command(name = "forebay", version, max_term_width = 100)]
#[command(after_help = "Examples:
  forebay run HuggingFaceTB/SmolLM2-135M-Instruct --memory 192MiB -p \"Why is the sky blue?\"
  forebay chat HuggingFaceTB/SmolLM2-360M-Instruct --memory 256MiB
  forebay help serve")]
enum Verb {
    /// Generate text
    Run(run_flags::RunFlags),
    /// Hold a conversation in the terminal
    Chat(chat::Args),
    /// Serve OpenAI's and Anthropic's APIs over HTTP
    Serve(serve::Args),
    /// Say where every byte would live and how fast it would go, without running
    Plan(plan::Args),
    /// Describe a checkpoint, a plan file or a firmware image
    Inspect(inspect::Args),
    /// List the models in the hub cache
    List(hub::ListArgs),
    /// Download a model, and repair its damaged files
    #[command(after_help = "Example:\n  forebay pull HuggingFaceTB/SmolLM2-135M-Instruct")]
    Pull(hub::Args),
    /// Check a downloaded model against its hashes
    #[command(after_help = "Example:\n  forebay verify HuggingFaceTB/SmolLM2-135M-Instruct")]
    Verify(hub::Args),
    /// Remove a model from the hub cache
    #[command(after_help = "Example:\n  forebay rm HuggingFaceTB/SmolLM2-135M-Instruct")]
    Rm(hub::Args),
    /// List the boards, and what each can do
    Devices(devices::Args),
    /// Check a board against reference results
    Selftest(selftest::Args),
    /// Have a running board write a new firmware to its flash
    Update(update::Args),
    /// Measure prefill and decode speed beside this machine's limits
    Bench(bench::Args),
    /// Measure how well a model predicts a text
    Perplexity(perplexity::Args),
    /// Print a shell's completion script
    Completions(completions::Args),
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    forebay_os::ulimit::end_in_order_at_limits(DOES_NOT_FIT.into());
    forebay_os::linkage::use_built_in_name_services();
    if let Some(outcome) = serve_if_board_process() {
        return outcome.map_or_else(|error| fail(&error.into()), |()| ExitCode::SUCCESS);
    }
    let matches = help::everyday_flags_first(Verb::command()).get_matches();
    let verb = Verb::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    drop(matches);
    let outcome = match verb {
        Verb::Chat(_) | Verb::Serve(_) | Verb::Bench(_) if Ranks::are_several() => Err(
            Error::usage("only `forebay run` works under mpirun\nstart this command without it"),
        ),
        Verb::Run(args) => run::run(&args),
        Verb::Chat(args) => chat::run(&args),
        Verb::Serve(args) => serve::run(&args),
        Verb::Completions(args) => completions::run(&args, Verb::command()),
        Verb::Plan(args) => plan::run(&args),
        Verb::Inspect(args) => inspect::run(&args),
        Verb::List(args) => hub::list(&args),
        Verb::Pull(args) => hub::pull(&args),
        Verb::Verify(args) => return hub::verify(&args).unwrap_or_else(|error| fail(&error)),
        Verb::Rm(args) => hub::remove(&args),
        Verb::Devices(args) => devices::run(&args),
        Verb::Selftest(args) => return selftest::run(&args).unwrap_or_else(|error| fail(&error)),
        Verb::Update(args) => update::run(&args),
        Verb::Bench(args) => bench::run(&args),
        Verb::Perplexity(args) => perplexity::run(&args),
    };
    outcome.map_or_else(|error| fail(&error), |()| ExitCode::SUCCESS)
}

fn fail(error: &Error) -> ExitCode {
    match error.cause() {
        // As under `| head`: the reader has all that it wanted.
        Cause::File { source, .. } if source.kind() == io::ErrorKind::BrokenPipe => {
            return ExitCode::SUCCESS;
        }
        Cause::Engine(EngineError::Stopped(signal)) => return ExitCode::from(128 + *signal as u8),
        _ => {}
    }
    console::note_error(format_args!("{error}{}", ulimit::advice(error)));
    ExitCode::from(match error.kind() {
        ErrorKind::Failed => 1,
        ErrorKind::Usage => 2,
        ErrorKind::DoesNotFit => DOES_NOT_FIT,
    })
}

#[cfg(test)]
mod manual;

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn every_command_line_in_the_manual_parses() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let programs = ["forebay", "./forebay", "cargo run --release --"];
        manual::assert_command_lines_parse(&root, &programs, &Verb::command());
    }
}
