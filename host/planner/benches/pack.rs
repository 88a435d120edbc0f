//! Runs the planner's buffer packer for `cargo xtask bench pack`, built as it is for users.
//!
//! `pack BLOCKS GOAL SECONDS` reads a JSON list of `[start, end, bytes]`, searches until the height is
//! at most `GOAL` or the time is up, and prints the list of offsets.

use std::error::Error;
use std::time::{Duration, Instant};
use std::{env, fs};

use forebay_planner::{Block, pack_within};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [path, goal, seconds] = &arguments[..] else {
        eprintln!("skipped: run this through `cargo xtask bench pack`");
        return Ok(());
    };
    let block = |(start, end, bytes): (u32, u32, u32)| {
        let block = (start < end).then_some(Block { live_range: start..end, bytes: bytes.into() });
        block.ok_or("a block has an empty live range")
    };
    let listed: Vec<_> = serde_json::from_slice(&fs::read(path)?)?;
    let blocks = listed.into_iter().map(block).collect::<Result<Vec<_>, _>>()?;
    let deadline = Instant::now() + Duration::from_secs(seconds.parse()?);
    let packing = pack_within(&blocks, goal.parse()?, || Instant::now() < deadline);
    println!("{}", serde_json::to_string(&packing.offsets)?);
    Ok(())
}
