//! How much of its matrix engine's and its memory's peak a board reaches, on the FFN of SmolLM2-135M.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use forebay_shared::description::Rate;
use forebay_shared::weight::WeightType;

use super::figures::{Figures, Section};
use super::{program, table};
use crate::board::BoardFlag;
use crate::host::HostFlag;
use crate::test::Rig;

/// The rows and columns of the gate or up projection, and of the down projection.
const MATRICES: [[usize; 2]; 2] = [[1536, 576], [576, 1536]];
const ROWS: [usize; 2] = [32, 1];
/// The cores get this part of a matrix's rows, since all of them would take a simulator an hour.
const CORES_PART: usize = 16;
/// Of the engine's peak with many rows, and of the memory's with one.
const TARGET: f64 = 0.85;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    board: BoardFlag,
    #[command(flatten)]
    host: HostFlag,
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    let board = args.board.open()?;
    let rates = board.description.rates.and_then(|rates| {
        let clock = rates.cycles_per_second.map(Rate::get);
        Some((clock, rates.engine_multiply_adds_per_cycle?.get(), rates.hbm_bytes_per_cycle?.get()))
    });
    let (clock, engine_peak, memory_peak) = rates.with_context(|| {
        let keys = "`engine_multiply_adds_per_cycle` and `hbm_bytes_per_cycle`";
        format!("{} needs {keys} in its [rates]", board.file.display())
    })?;
    let cycles_per_tick = clock.map_or(1.0, |it| it / board.description.ticks_per_second as f64);
    // The host's speed is in no figure.
    let program = program::build("cycles", "dev")?;
    let rig = Rig::new(&board, &args.host)?;
    rig.install(None)?;
    let cycles = |engine: &str, ty: WeightType, shape: [usize; 3]| -> Result<f64> {
        eprintln!("{ty} {shape:?}, --engine {engine}");
        let mut command = Command::new(&program);
        command.arg(&board.file).arg(rig.flash().unwrap_or_default()).args([engine, ty.name()]);
        let output = command.args(shape.map(|side| side.to_string())).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?.trim().parse::<f64>()? * cycles_per_tick)
    };

    let mut lines = Vec::new();
    let mut misses = 0;
    for (ty, matrices) in [(WeightType::Q8_0, &MATRICES[..]), (WeightType::Q4_0, &MATRICES[..1])] {
        for (&[n, k], m) in matrices.iter().flat_map(|matrix| ROWS.map(|m| (matrix, m))) {
            let taken = cycles("board", ty, [m, n, k])?;
            let engine = (m * n * k) as f64 / engine_peak / taken;
            let memory = (n * ty.row_bytes(k)) as f64 / memory_peak / taken;
            let is_target = ty == WeightType::Q8_0;
            misses += usize::from(is_target && (if m == 1 { memory } else { engine }) < TARGET);
            let speed_up = if is_target && [n, k] == MATRICES[0] {
                let on_cores = cycles("cpu", ty, [m, n / CORES_PART, k])? * CORES_PART as f64;
                format!("{:.0}x", on_cores / taken)
            } else {
                String::new()
            };
            let [engine, memory] = [engine, memory].map(|share| format!("{:.1}%", 100.0 * share));
            let matrix = format!("{ty}, {n} x {k}");
            lines.push([matrix, m.to_string(), format!("{taken:.0}"), engine, memory, speed_up]);
        }
    }
    let header = ["matrix", "rows", "cycles", "engine busy", "memory busy", "over the cores"];
    let table = table::markdown(header, lines.into_iter());
    figures.record(Section::Cycles, &format!("Cycles of `{}`:\n\n{table}", board.name()))?;
    ensure!(misses == 0, "{misses} of the Q8_0 rows are under {:.0}%", 100.0 * TARGET);
    Ok(())
}
