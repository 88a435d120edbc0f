//! `cargo xtask synth`: what a board's Verilog takes of a Xilinx 7-series FPGA, by Yosys.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::board::{Board, BoardFlag};
use crate::{install, process};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    board: BoardFlag,
    /// Only this module
    #[arg(long, value_name = "NAME")]
    module: Option<String>,
}

#[derive(Debug, Default, PartialEq, Eq)]
struct Resources {
    logic_luts: u64,
    /// Those that are distributed RAM or shift registers.
    memory_luts: u64,
    flip_flops: u64,
    dsps: u64,
    /// Of 18 Kib.
    block_rams: u64,
}

pub fn run(args: &Args) -> Result<()> {
    let board = args.board.open()?;
    let synthesis = board.description.synthesis.as_ref();
    let synthesis = synthesis
        .with_context(|| format!("{} has no [synthesis] to name its Verilog", board.name()))?;
    install::programs(&[("yosys", "yosys")])?;
    let modules = args.module.as_ref().map_or(&synthesis.modules[..], std::slice::from_ref);
    println!("| module | LUTs as logic | LUTs as RAM | flip-flops | DSP48E1 | RAMB18 |");
    println!("|---|---|---|---|---|---|");
    for module in modules {
        let cells = synthesize(&board, &board.folder().join(&synthesis.folder), module);
        let resources = cells.and_then(|cells| Resources::of(&cells));
        let Resources { logic_luts, memory_luts, flip_flops, dsps, block_rams } =
            resources.with_context(|| format!("cannot synthesize the module `{module}`"))?;
        println!(
            "| `{module}` | {logic_luts} | {memory_luts} | {flip_flops} | {dsps} | {block_rams} |"
        );
    }
    Ok(())
}

/// The count of each type of cell. Yosys's log stays among the board's files.
fn synthesize(board: &Board, folder: &Path, module: &str) -> Result<BTreeMap<String, u64>> {
    let is_name = module.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    ensure!(is_name, "its name takes letters, digits and underscores");
    let entries = fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()));
    let mut files: Vec<_> = entries?.flatten().map(|entry| entry.path()).collect();
    files.retain(|file| file.extension().is_some_and(|kind| kind == "v"));
    files.sort();

    let out = board.output("synthesis");
    fs::create_dir_all(&out)?;
    // A module's ports are wires on the chip, so they get no pads.
    let script = format!(
        "synth_xilinx -family xc7 -flatten -noiopad -noclkbuf -top {module}; check -assert; \
         tee -q -o {module}.json stat -json"
    );
    let mut yosys = Command::new("yosys");
    yosys.args(["-q", "-l", &format!("{module}.log"), "-f", "verilog -sv -defer", "-p", &script]);
    process::run(yosys.args(files).current_dir(&out))?.check()?;
    let report: Value = serde_json::from_slice(&fs::read(out.join(format!("{module}.json")))?)?;
    Ok(serde_json::from_value(report["design"]["num_cells_by_type"].clone())?)
}

impl Resources {
    /// Fails on a cell that it does not know, such as a latch, so that none goes uncounted.
    fn of(cells: &BTreeMap<String, u64>) -> Result<Self> {
        let mut sum = Self::default();
        for (cell, count) in cells {
            let (resource, each) = match cell.as_str() {
                "INV" | "LUT1" | "LUT2" | "LUT3" | "LUT4" | "LUT5" | "LUT6" => {
                    (&mut sum.logic_luts, 1)
                }
                "SRL16E" | "SRLC32E" | "RAM32X1S" | "RAM64X1S" => (&mut sum.memory_luts, 1),
                "RAM32X1D" | "RAM64X1D" | "RAM128X1S" => (&mut sum.memory_luts, 2),
                "RAM32M" | "RAM64M" | "RAM128X1D" | "RAM256X1S" => (&mut sum.memory_luts, 4),
                "FDRE" | "FDSE" | "FDCE" | "FDPE" => (&mut sum.flip_flops, 1),
                "DSP48E1" => (&mut sum.dsps, 1),
                "RAMB18E1" => (&mut sum.block_rams, 1),
                "RAMB36E1" => (&mut sum.block_rams, 2),
                // Every slice has these beside its LUTs. The last is a note, and no hardware.
                "CARRY4" | "MUXF7" | "MUXF8" | "$scopeinfo" => continue,
                _ => anyhow::bail!("it has {count} cells of the unexpected type {cell}"),
            };
            *resource += each * count;
        }
        Ok(sum)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_count_by_their_size_and_a_latch_is_refused() {
        let of = |cells: &[(&str, u64)]| {
            Resources::of(&cells.iter().map(|&(cell, count)| (cell.to_owned(), count)).collect())
        };
        let cells = [("LUT2", 3), ("LUT6", 4), ("RAM32M", 2), ("RAMB36E1", 3), ("CARRY4", 9)];
        let expected =
            Resources { logic_luts: 7, memory_luts: 8, block_rams: 6, ..Resources::default() };
        assert_eq!(of(&cells).unwrap(), expected);
        assert!(of(&[("LDCE", 1)]).is_err());
    }
}
