//! What the microcontroller among the examples must keep to.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use forebay_shared::size::KIB;
use object::{Object, ObjectSection};

use super::rig::Rig;
use super::selftest::report;
use super::tiny::Tiny;
use crate::board::Program;
use crate::size::control_bytes;
use crate::{build, process};

pub const BOARD: &str = "riscv32-small";

const MAX_FLASH_BYTES: u64 = 128 * KIB;

/// Beside the banks and the tables.
const MAX_RAM_BYTES: u64 = 64 * KIB;

/// Of `stack_bytes`, which leaves room for the paths that the selftest does not take.
const MAX_STACK_PERCENT: u64 = 80;

/// Activations are rounded to 8 bits, and the logits deviate by 1.
const Q8_TOLERANCE: f32 = 0.15;

/// The major opcode of LR, SC and every AMO.
const ATOMIC_OPCODE: u8 = 0b010_1111;
/// That of the M extension, with other arithmetic on registers.
const ARITHMETIC_OPCODE: u8 = 0b011_0011;

fn firmware(rig: &Rig) -> Result<Program> {
    Program::new(fs::read(rig.board.output("firmware.elf"))?)
}

pub fn fits_its_flash(rig: &Rig) -> Result<()> {
    let bytes = firmware(rig)?.raw.len() as u64;
    eprintln!("it takes {bytes} bytes of flash");
    ensure!(bytes <= MAX_FLASH_BYTES, "it may take {MAX_FLASH_BYTES}");
    Ok(())
}

pub fn fits_its_ram(rig: &Rig) -> Result<()> {
    let memory = rig.board.description.memory;
    // The linker keeps it within its region.
    let bytes = memory.firmware.bytes + control_bytes();
    let report = report(&mut rig.command("selftest"))?;
    let stack = report["stack_bytes"].as_u64().context("the stack was not measured")?;
    eprintln!("it has {bytes} bytes of RAM, and used {stack} of {} of stack", memory.stack_bytes);
    ensure!(bytes <= MAX_RAM_BYTES, "it may have {MAX_RAM_BYTES}");
    let share = 100 * stack / memory.stack_bytes;
    ensure!(share <= MAX_STACK_PERCENT, "the selftest may use {MAX_STACK_PERCENT}% of the stack");
    Ok(())
}

/// QEMU traps on those that run. This also sees the paths that no test takes.
pub fn has_no_atomic_instruction(rig: &Rig) -> Result<()> {
    let elf = firmware(rig)?.elf;
    let file = object::File::parse(&*elf)?;
    let counts = count_opcodes(file.section_by_name(".text").context("it has no code")?.data()?);
    ensure!(counts.contains_key(&ARITHMETIC_OPCODE), "this is no RISC-V code");
    let atomics = counts.get(&ATOMIC_OPCODE).copied().unwrap_or(0);
    ensure!(atomics == 0, "it has {atomics} atomic instructions");
    Ok(())
}

/// The major opcodes of the instructions that are not compressed.
fn count_opcodes(mut code: &[u8]) -> BTreeMap<u8, usize> {
    let mut counts = BTreeMap::new();
    while let Some(first) = code.first() {
        let is_compressed = first & 3 != 3;
        if !is_compressed {
            *counts.entry(first & 0x7f).or_default() += 1;
        }
        code = code.get(if is_compressed { 2 } else { 4 }..).unwrap_or_default();
    }
    counts
}

/// Resident, then streamed and staged.
pub fn llama_in_q8_0_matches_transformers(rig: &Rig) -> Result<()> {
    let tiny = Tiny::open("llama-q8_0")?;
    let model = tiny.folder.join("model.gguf");
    let resident = tiny.answer(rig.command("run"), &model, &["--residency=fully-resident"])?;
    let error = tiny.error(&resident.logits)?;
    eprintln!("its logits are within {error} of transformers'");
    ensure!(error <= Q8_TOLERANCE, "they must be within {Q8_TOLERANCE}");
    let flags = ["--residency=dense-disk-stream", "--sram=128KiB", "--staged", "--profile"];
    let streamed = tiny.answer(rig.command("run"), &model, &flags)?;
    ensure!(streamed.pinned_bytes < streamed.weight_bytes, "{flags:?} streamed nothing");
    ensure!(streamed.has_the_bits_of(&resident), "{flags:?} changes the logits");
    Ok(())
}

pub fn refuses_an_update(rig: &Rig) -> Result<()> {
    let output = process::run(rig.command("update").arg(rig.board.output(build::IMAGE)))?;
    let message = output.stderr;
    ensure!(!output.status.success() && message.contains("takes no A/B update"), "{message}");
    Ok(())
}

/// With `-icount shift=10` the board's clock sees about a million instructions a second, while the
/// host waits far less.
pub fn its_timeout_covers_a_tile_at_1_mhz(rig: &Rig) -> Result<()> {
    // The check multiplies 26 rows by 35 x 139 weights. A tile has up to 2^25 multiply-adds.
    const CHECKS_IN_A_TILE: f64 = (1 << 25) as f64 / (26 * 35 * 139) as f64;
    let mut selftest = rig.with_arguments("selftest", &["-icount", "shift=10"])?;
    let report = report(selftest.args(["--only", "weights F32"]))?;
    let timeout = report["timeout_seconds"].as_f64().context("no timeout came")?;
    let check = report["checks"][0]["kernel_seconds"].as_f64().context("no time came")?;
    let tile = check * CHECKS_IN_A_TILE;
    eprintln!("the largest tile of F32 would take {tile:.0} s, and the host waits {timeout} s");
    ensure!((tile..4.0 * tile).contains(&timeout), "it must wait for one tile, and not for four");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_atomic_instruction_is_found_among_compressed_ones() {
        // c.li t1, 1; amoswap.w t2, t1, (t0); lui a0, 0x2f0, whose upper half looks like an atomic.
        let code = [0x05, 0x43, 0xaf, 0xa3, 0x62, 0x08, 0x37, 0x05, 0x2f, 0x00];
        assert_eq!(count_opcodes(&code), BTreeMap::from([(ATOMIC_OPCODE, 1), (0x37, 1)]));
    }
}
