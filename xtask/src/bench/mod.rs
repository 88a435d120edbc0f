//! The benchmarks. `docs/benchmarks.md` gives their method, and they write `docs/figures.md`.

mod budgets;
mod chips;
mod cores;
mod cycles;
mod disk;
mod engine;
mod experts;
mod figures;
mod flags;
mod forebay;
mod giant;
mod headline;
mod images;
mod kernels;
mod moe;
mod pack;
mod peers;
mod perplexity;
mod plan;
mod probe;
mod program;
pub mod random_gguf;
mod resident;
mod samples;
mod scaling;
mod serving;
pub mod stand_ins;
mod stream;
mod table;
mod tuned;

use crate::process;
use figures::Figures;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only print the tables, and leave docs/figures.md as it is
    #[arg(long, global = true)]
    no_record: bool,
    #[command(subcommand)]
    bench: Bench,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let figures =
        if args.no_record { Figures::print_only() } else { Figures::open(figures::page())? };
    args.bench.run(&figures)
}

#[derive(Debug, clap::Subcommand)]
enum Bench {
    /// 4-bit models in half of their size, on this disk and a slower one, beside both llama.cpps
    Headline(headline::Args),
    /// A mixture of experts under a cap: its limit, --prefer-cached-experts and --kv-type
    Moe(moe::Args),
    /// Decode and prompt speed beside llama.cpp, with all the weights in memory
    Resident(resident::Args),
    /// The machine's roofline, and GEMM and GEMV beside a BLAS and llama.cpp
    Kernels(kernels::Args),
    /// Prompt speed on a GPU, beside the cores and llama.cpp's Vulkan build
    Engine(engine::Args),
    /// How busy a board keeps its matrix engine and its memory, and its speed-up over the cores
    Cycles(cycles::Args),
    /// The bytes of each board's firmware
    Images(images::Args),
    /// Perplexity beside llama.cpp, on the same text and GGUF files
    Perplexity(perplexity::Args),
    /// Decode speed under a memory cap, beside llama.cpp, accelerate and the disk's limit
    Stream(stream::Args),
    /// Run budgets from the smallest up, each in a cgroup of that size
    Budgets(budgets::Args),
    /// Grouped GEMM and an MoE layer, forward and backward, beside PyTorch
    Experts(experts::Args),
    /// Several chips of one core beside one chip with all those cores
    Chips(chips::Args),
    /// The speed-up of a decode step on many cores, counted from the executor's tiles
    Cores(cores::Args),
    /// Speculative decoding under a cap: none, n-gram and a draft model, beside llama.cpp
    Speculation(serving::speculation::Args),
    /// A batch of eight sequences against one, under a cap
    Batch(serving::batch::Args),
    /// The server under a cap, with the official client and then under load
    Serve(serving::serve::Args),
    /// Decode speed with a JSON schema against without, on resident weights
    Schema(serving::schema::Args),
    /// Pack a folder of allocation problems with the planner's packer
    Pack(pack::Args),
    /// Time `forebay plan` on sparse files with the shapes of very large models
    Plan(plan::Args),
    /// Start and decode a sparse stand-in for 400 GB in 300 shards, under 2 GiB and 256 descriptors
    Giant(giant::Args),
    /// Time and memory at ten times the usual prompt, output and number of tensors
    Scaling(scaling::Args),
}

impl Bench {
    fn run(&self, figures: &Figures) -> anyhow::Result<()> {
        match self {
            Self::Headline(args) => headline::run(args, figures),
            Self::Moe(args) => moe::run(args, figures),
            Self::Resident(args) => resident::run(args, figures),
            Self::Kernels(args) => kernels::run(args, figures),
            Self::Engine(args) => engine::run(args, figures),
            Self::Cycles(args) => cycles::run(args, figures),
            Self::Images(args) => images::run(args, figures),
            Self::Perplexity(args) => perplexity::run(args, figures),
            Self::Stream(args) => stream::run(args, figures),
            Self::Budgets(args) => budgets::run(args, figures),
            Self::Experts(args) => experts::run(args, figures),
            Self::Chips(args) => chips::run(args, figures),
            Self::Cores(args) => cores::run(args, figures),
            Self::Speculation(args) => serving::speculation::run(args, figures),
            Self::Batch(args) => serving::batch::run(args, figures),
            Self::Serve(args) => serving::serve::run(args, figures),
            Self::Schema(args) => serving::schema::run(args, figures),
            Self::Pack(args) => pack::run(args, figures),
            Self::Plan(args) => plan::run(args, figures),
            Self::Giant(args) => giant::run(args, figures),
            Self::Scaling(args) => scaling::run(args, figures),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::{Command, Subcommand};

    use super::Bench;

    #[test]
    fn shared_flags_keep_their_names_in_every_benchmark() {
        for line in [
            "bench batch --cap 64 --rounds 1 --threads 1",
            "bench speculation --cap 64 --rounds 1",
            "bench serve --cap 64",
            "bench stream --rounds 1",
            "bench headline --rounds 1 --threads 1 --disk-limit 500",
            "bench moe --text file --rounds 1 --threads 1 --disk-limit 500",
            "bench kernels --threads 1",
            "bench engine --rounds 1 --threads 1 --forebay binary",
            "bench giant --forebay binary",
        ] {
            let command = Bench::augment_subcommands(Command::new("bench"));
            command.try_get_matches_from(line.split(' ')).expect(line);
        }
    }
}
