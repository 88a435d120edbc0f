//! Builds, flashes, tests and benchmarks Forebay. Each verb has a module of its own.

use clap::Parser;

/// Builds, flashes, tests and benchmarks Forebay.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Verb {}

fn main() -> anyhow::Result<()> {
    match Verb::try_parse().unwrap_or_else(|error| error.exit()) {}
}
