//! `cargo xtask size`: what a firmware takes of its board's flash, RAM, SRAM and stacks.

use anyhow::{Context, Result};
use forebay_shared::device::Layout;
use serde::Deserialize;

use crate::board::{BoardFlag, Program};
use crate::build;
use crate::host::HostFlag;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    board: BoardFlag,
    /// Do not run `forebay selftest`, which measures the stacks and SRAM
    #[arg(long)]
    no_run: bool,
    #[command(flatten)]
    host: HostFlag,
}

/// A part of the report of `forebay selftest --json`.
#[derive(Deserialize)]
struct Measured {
    stack_bytes: u64,
    peak_sram_bytes: u64,
    sram_bytes: u64,
}

pub fn run(args: &Args) -> Result<()> {
    let board = args.board.open()?;
    let built = build::build(&board)?;
    let description = &board.description;
    let firmware = &built.firmware;
    let memory = description.memory;
    let flash_bytes = |program: &Program| program.raw.len() as u64;
    println!("{:<28}{:>10}{:>10}", board.name(), "bytes", "of");
    match description.flash.as_ref().zip(built.bootloader.as_ref()) {
        Some((flash, bootloader)) => {
            row("flash: bootloader", flash_bytes(bootloader), Some(flash.bootloader_bytes.into()));
            row(
                "flash: firmware, each slot",
                flash_bytes(firmware),
                Some(flash.map().room().into()),
            );
        }
        None => match description.rom {
            Some(rom) => row("flash, executed in place", flash_bytes(firmware), Some(rom.bytes)),
            None => row("image, loaded into RAM", flash_bytes(firmware), None),
        },
    }
    let part =
        |name: &str, section| row(&format!("  {name}"), firmware.section_bytes(section), None);
    let code = || [("code", ".text"), ("constants", ".rodata")].map(|(name, it)| part(name, it));
    if description.rom.is_some() {
        code();
    }
    row("RAM", firmware.bytes_within(memory.firmware.range()), Some(memory.firmware.bytes));
    if description.rom.is_none() {
        code();
    }
    part("data", ".data");
    part("zeroed data", ".bss");
    part("stacks and guards", ".stacks");
    row("control block", control_bytes(), None);
    if args.no_run {
        return Ok(());
    }

    let mut selftest = args.host.command(&board.file, "selftest");
    if board.is_emulated() {
        board.install_simulator(&built.bootable)?;
        selftest.arg("--flash").arg(&built.bootable);
    }
    let report = selftest.arg("--json").stderr(std::process::Stdio::inherit()).output()?.stdout;
    let measured: Measured = serde_json::from_slice(&report)
        .context("the selftest did not measure the board; --no-run does without it")?;
    row("SRAM, peak of the selftest", measured.peak_sram_bytes, Some(measured.sram_bytes));
    row("stack, peak of the selftest", measured.stack_bytes, Some(memory.stack_bytes));
    Ok(())
}

fn row(name: &str, bytes: u64, room: Option<u64>) {
    let share = room.map(|room| format!("{room:>10}{:>5}%", 100 * bytes / room.max(1)));
    println!("{name:<28}{bytes:>10}{}", share.unwrap_or_default());
}

/// What shared memory holds beside the tables and the banks.
pub fn control_bytes() -> u64 {
    Layout::packed(0, 0, 0).tables.offset
}
