//! The benchmarks. `docs/benchmarks.md` gives their method.

mod budgets;
mod cgroup;
mod disk;
mod forebay;
mod peers;
mod resident;
mod samples;
mod stream;
mod table;
mod tuned;

use crate::process;

#[derive(Debug, clap::Subcommand)]
pub enum Bench {
    /// Decode and prompt speed beside llama.cpp, with all the weights in memory
    Resident(resident::Args),
    /// Decode speed under a memory cap, beside llama.cpp, accelerate and the disk's limit
    Stream(stream::Args),
    /// Run budgets from the smallest up, each in a cgroup of that size
    Budgets(budgets::Args),
}

impl Bench {
    pub fn run(&self) -> anyhow::Result<()> {
        match self {
            Self::Resident(args) => resident::run(args),
            Self::Stream(args) => stream::run(args),
            Self::Budgets(args) => budgets::run(args),
        }
    }
}
