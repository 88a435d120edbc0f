//! Gives `cargo xtask bench pack` the planner's own packer, as it is built for users.

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io};

use super::print_json;
use crate::Error;
use crate::planner::{Block, pack_within};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// A JSON list of `[start, end, bytes]`
    blocks: PathBuf,
    /// The height at which to stop
    goal: u64,
    seconds: u64,
}

/// Prints the list of offsets.
pub(super) fn run(args: &Args) -> Result<(), Error> {
    let read = || {
        let blocks: Vec<(u32, u32, u32)> = serde_json::from_slice(&fs::read(&args.blocks)?)?;
        let block = |(start, end, bytes): (u32, u32, u32)| {
            let block = (start < end).then_some(Block { life: start..end, bytes: bytes.into() });
            block.ok_or(io::Error::other("a block has no life"))
        };
        blocks.into_iter().map(block).collect::<io::Result<Vec<_>>>()
    };
    let (blocks, started) = (read().map_err(Error::file("read", &args.blocks))?, Instant::now());
    let has_time = || started.elapsed() < Duration::from_secs(args.seconds);
    print_json(&pack_within(&blocks, args.goal, has_time).offsets.into())
}
