//! Builds, flashes, tests and benchmarks Forebay. Each subcommand has a module of its own.

mod artifacts;
mod bench;
mod board;
mod build;
mod cgroup;
mod clients;
mod cross;
mod debug;
mod dist;
mod flash;
mod fuzz;
mod host;
mod install;
mod lint;
#[cfg(test)]
mod manual;
mod packages;
mod path_remap;
mod process;
mod rates;
mod schemas;
mod server;
mod shaders;
mod size;
mod stages;
mod synth;
mod test;
mod tiers;
mod toolchain;
mod vulkan;
mod workspace;

use clap::Parser;

/// Builds, flashes, tests and benchmarks Forebay.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Verb {
    /// Build a board's firmware as ELF, raw and flash images
    Build(build::Args),
    /// Put a firmware on a board, keeping the old one until the new one has booted
    Flash(flash::Args),
    /// Show what a firmware takes of flash, RAM, SRAM and stack
    Size(size::Args),
    /// Measure the rates of a board's cores, for the `[rates]` of its description
    Rates(rates::Args),
    /// Run a command on an emulated board that waits for gdb
    Debug(debug::Args),
    /// Show what a board's Verilog takes of an FPGA
    Synth(synth::Args),
    /// Install what the tests need, and run them all
    Test(test::Args),
    /// Run the openai, anthropic and LangChain packages against the server
    Clients(clients::Args),
    /// Check a real model's answers to JSON schemas with an independent validator
    Schemas(schemas::Args),
    /// Fuzz the parsers of GGUF, plans, flash images, programs and ring messages
    Fuzz(fuzz::Args),
    /// Run rustfmt, clippy on every feature set, board and system, and the lint of the boards' RTL
    Lint(lint::Args),
    /// Compile the Vulkan engine's shaders to the SPIR-V that is committed
    Shaders,
    /// Make the archives of a release in target/dist
    Dist(dist::Args),
    /// Run `cargo package` on every crate that is published
    Package(packages::Args),
    /// Measure Forebay beside its peers and this machine's limits, for docs/figures.md
    Bench(bench::Args),
}

fn main() -> anyhow::Result<()> {
    match Verb::try_parse().unwrap_or_else(|error| error.exit()) {
        Verb::Build(args) => build::run(&args),
        Verb::Flash(args) => flash::run(&args),
        Verb::Size(args) => size::run(&args),
        Verb::Rates(args) => rates::run(&args),
        Verb::Debug(args) => debug::run(&args),
        Verb::Synth(args) => synth::run(&args),
        Verb::Test(args) => test::run(&args),
        Verb::Clients(args) => clients::run(&args),
        Verb::Schemas(args) => schemas::run(&args),
        Verb::Fuzz(args) => fuzz::run(&args),
        Verb::Lint(args) => lint::run(&args),
        Verb::Shaders => shaders::run(),
        Verb::Dist(args) => dist::run(&args),
        Verb::Package(args) => packages::run(&args),
        Verb::Bench(args) => bench::run(&args),
    }
}
