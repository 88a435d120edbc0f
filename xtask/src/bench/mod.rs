//! The benchmarks. `docs/benchmarks.md` and `docs/kernels.md` give their method.

mod budgets;
mod chips;
mod cores;
mod cycles;
mod disk;
mod engine;
mod experts;
mod flags;
mod forebay;
mod giant;
mod headline;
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

#[derive(Debug, clap::Subcommand)]
pub enum Bench {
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
    pub fn run(&self) -> anyhow::Result<()> {
        match self {
            Self::Headline(args) => headline::run(args),
            Self::Moe(args) => moe::run(args),
            Self::Resident(args) => resident::run(args),
            Self::Kernels(args) => kernels::run(args),
            Self::Engine(args) => engine::run(args),
            Self::Cycles(args) => cycles::run(args),
            Self::Perplexity(args) => perplexity::run(args),
            Self::Stream(args) => stream::run(args),
            Self::Budgets(args) => budgets::run(args),
            Self::Experts(args) => experts::run(args),
            Self::Chips(args) => chips::run(args),
            Self::Cores(args) => cores::run(args),
            Self::Speculation(args) => serving::speculation::run(args),
            Self::Batch(args) => serving::batch::run(args),
            Self::Serve(args) => serving::serve::run(args),
            Self::Schema(args) => serving::schema::run(args),
            Self::Pack(args) => pack::run(args),
            Self::Plan(args) => plan::run(args),
            Self::Giant(args) => giant::run(args),
            Self::Scaling(args) => scaling::run(args),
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
