//! Builds, flashes, tests and benchmarks Forebay. Each verb has a module of its own.

mod bench;

use clap::Parser;

/// Builds, flashes, tests and benchmarks Forebay.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Verb {
    /// Measure Forebay beside its peers and this machine's limits
    #[command(subcommand)]
    Bench(bench::Bench),
}

fn main() -> anyhow::Result<()> {
    match Verb::try_parse().unwrap_or_else(|error| error.exit()) {
        Verb::Bench(bench) => bench.run(),
    }
}
