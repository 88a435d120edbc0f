//! The planner's packer on public allocation problems, in the format of Google's MiniMalloc.
//!
//! Each answer is checked here, by code that the packer does not share.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::figures::{Figures, Section};
use super::{probe, process, table};

/// How far over its capacity a packing may be.
const MAX_EXCESS_PERCENT: f64 = 10.0;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A folder of NAME.CAPACITY.csv files with the columns lower, upper and size
    folder: PathBuf,
    /// The time for each problem
    #[arg(long, default_value_t = 10)]
    seconds: u32,
}

/// It lives from the first number up to the second, and takes the third.
type Buffer = [u64; 3];

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    let entries = fs::read_dir(&args.folder)
        .with_context(|| format!("cannot read {}", args.folder.display()))?;
    let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "csv"));
    files.sort();
    ensure!(!files.is_empty(), "{} has no .csv file", args.folder.display());
    let binary = probe::build_bench("forebay-planner", "pack")?;

    let mut rows = Vec::new();
    let mut excesses = Vec::new();
    for file in &files {
        let (capacity, buffers) = read(file).with_context(|| file.display().to_string())?;
        let input = tempfile::NamedTempFile::new()?;
        fs::write(&input, serde_json::to_vec(&buffers)?)?;
        let mut command = Command::new(&binary);
        command.arg(input.path()).args([capacity.to_string(), args.seconds.to_string()]);
        let finished = process::run(&mut command)?;
        let height = height(&buffers, &finished.json::<Vec<u64>>()?)?;
        let excess = 100.0 * (height as f64 / capacity as f64 - 1.0);
        excesses.push(excess);
        rows.push([
            file.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            buffers.len().to_string(),
            height.to_string(),
            format!("{excess:+.1}%"),
            format!("{:.2}", finished.seconds),
        ]);
    }
    let header = ["problem", "buffers", "height", "against the capacity", "seconds"];
    let table = table::markdown(header, rows.into_iter());
    let within = |percent: f64| excesses.iter().filter(|&&excess| excess <= percent).count();
    let caption = format!("{} of {} fit their capacity", within(0.0), files.len());
    figures.record(Section::Pack, &format!("{caption}:\n\n{table}"))?;
    ensure!(
        within(MAX_EXCESS_PERCENT) == files.len(),
        "some are more than {MAX_EXCESS_PERCENT}% over"
    );
    Ok(())
}

fn read(file: &Path) -> Result<(u64, Vec<Buffer>)> {
    let capacity =
        file.file_stem().and_then(|stem| stem.to_str()?.rsplit('.').next()?.parse().ok());
    let capacity = capacity.context("its name gives no capacity, as A.1048576.csv does")?;
    let text = fs::read_to_string(file)?;
    let mut lines = (1..)
        .zip(text.trim_start_matches('\u{feff}').lines())
        .filter(|(_, line)| !line.trim().is_empty());
    let header = lines.next().context("it is empty")?.1;
    let mut columns = [0; 3];
    for (column, name) in columns.iter_mut().zip(["lower", "upper", "size"]) {
        let found = header.split(',').position(|title| title.trim() == name);
        *column = found.with_context(|| format!("its first line has no column `{name}`"))?;
    }
    let buffer = |(number, line): (usize, &str)| {
        let cells: Vec<_> = line.split(',').collect();
        let cells = Some(cells).filter(|cells| cells.len() == header.split(',').count());
        let [lower, upper, size] = columns.map(|at| cells.as_ref()?[at].trim().parse::<u32>().ok());
        let buffer = (|| Some([lower?, upper?, size?].map(u64::from)))().filter(|it| it[0] < it[1]);
        buffer.with_context(|| format!("line {number} is not a life and a size in whole numbers"))
    };
    Ok((capacity, lines.map(buffer).collect::<Result<_>>()?))
}

/// Fails if two buffers that live at once overlap.
fn height(buffers: &[Buffer], offsets: &[u64]) -> Result<u64> {
    ensure!(offsets.len() == buffers.len(), "the packer left buffers out");
    let placed: Vec<_> = buffers.iter().zip(offsets).collect();
    for (a, &(&[lower, upper, size], &offset)) in placed.iter().enumerate() {
        for (b, &(other, &other_offset)) in placed[..a].iter().enumerate() {
            let meet = lower < other[1] && other[0] < upper;
            let overlap = offset.max(other_offset) < (offset + size).min(other_offset + other[2]);
            ensure!(!(meet && overlap), "the packer overlapped buffers {b} and {a}");
        }
    }
    Ok(placed.iter().map(|(buffer, offset)| *offset + buffer[2]).max().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overlap_counts_only_while_both_buffers_live() {
        assert_eq!(height(&[[0, 2, 8], [2, 3, 4]], &[0, 7]).unwrap(), 11);
        assert!(height(&[[0, 2, 8], [1, 3, 4]], &[0, 7]).is_err());
    }
}
