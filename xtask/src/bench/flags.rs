//! The counts and sizes that several benchmarks take, with the same meaning and default.

use std::num::NonZeroUsize;
use std::{io, thread};

#[derive(Debug, clap::Args)]
pub struct ThreadsFlag {
    /// Threads for every contestant [default: all CPUs]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
}

impl ThreadsFlag {
    pub fn count(&self) -> io::Result<usize> {
        Ok(self.threads.map_or_else(thread::available_parallelism, Ok)?.get())
    }
}

#[derive(Debug, clap::Args)]
pub struct CapFlag {
    /// The cap, in MiB
    #[arg(id = "cap", long = "cap", value_name = "CAP", default_value_t = 256)]
    pub mib: u64,
}

#[derive(Debug, clap::Args)]
pub struct RoundsFlag {
    /// Rounds of every row
    #[arg(id = "rounds", long = "rounds", value_name = "ROUNDS", default_value_t = 3)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    pub count: u16,
}
