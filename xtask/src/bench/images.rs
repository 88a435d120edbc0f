//! The bytes of each board's firmware: as its description has it, and with only what a Llama needs.

use std::process::Command;

use anyhow::Result;

use super::figures::{Figures, Section};
use super::{process, table};
use crate::board::{Board, Role};
use crate::workspace;

/// Its `[image]` lists what Llama in Q8_0 needs.
const SMALL_BOARD: &str = "riscv32-small";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Names or description files [default: every board of the checkout]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    boards: Vec<String>,
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    let named = args.boards.iter().map(|name| Board::find(name)).collect::<Result<Vec<_>>>()?;
    let boards = if named.is_empty() { Board::all()? } else { named };
    let llama = Board::find(SMALL_BOARD)?.description.image;
    let mut rows = Vec::new();
    for mut board in boards {
        eprintln!("{}", board.name());
        let described = board.description.image;
        // The board's own image comes last, so that its next build finds it done.
        let mut bytes_with = |image| {
            board.description.image = image;
            board.compile(Role::Firmware).map(|firmware| firmware.raw.len().to_string())
        };
        let for_llama = bytes_with(llama)?;
        let as_described = bytes_with(described)?;
        let target = format!("`{}`", board.description.build.target);
        rows.push([format!("`{}`", board.name()), target, as_described, for_llama]);
    }
    let rustc = process::run(Command::new("rustc").arg("-V").current_dir(workspace::root()))?;
    let rustc: Vec<_> = rustc.check()?.stdout.split_whitespace().take(2).collect();
    let header = ["board", "target", "as described", "for Llama in Q8_0"];
    let table = table::markdown(header, rows.into_iter());
    figures.record(Section::Images, &format!("Bytes, by {}:\n\n{table}", rustc.join(" ")))
}
