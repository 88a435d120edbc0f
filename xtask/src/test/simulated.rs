//! A board in a simulator of its own. That is slow, so it runs one quantized model and no floats.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::answer::Answer;
use super::rig::Rig;
use super::tiny::Tiny;
use crate::rates::Trial;

/// The reference SoC, and the least share of a run's multiply-adds that its matrix engine must take.
const SOC: &str = "fpga-soc";
const MIN_ENGINE_SHARE: f64 = 0.8;

/// How far a prediction may be from the measured cycles.
const MAX_PREDICTION_ERROR: f64 = 0.15;

pub fn has_test_bench(rig: &Rig) -> bool {
    rig.board.description.simulator.as_ref().is_some_and(|it| !it.test_command.is_empty())
}

pub fn test_bench_passes(rig: &Rig) -> Result<()> {
    let simulator = rig.board.description.simulator.as_ref().context("no [simulator]")?;
    eprint!("{}", rig.board.run_simulator_command(&simulator.test_command)?);
    Ok(())
}

/// With the weights in the board's memory, and streamed from the disk.
pub fn a_quantized_model_gives_the_scalar_bits(rig: &Rig) -> Result<()> {
    let tiny = Tiny::open("qwen3-q8_0")?;
    let model = tiny.folder.join("model.gguf");
    let scalar = |mut run: Command, flags: &[&str]| {
        run.env("FOREBAY_ISA", "scalar");
        tiny.answer(run, &model, flags)
    };
    let native = scalar(rig.host.command("native", "run"), &["--engine=cpu"])?;
    ensure!(native.kernels == "scalar", "the native board ran {} kernels", native.kernels);

    let has_hbm = rig.board.description.banks.is_some_and(|banks| banks.hbm_bytes > 0);
    let squeeze = if has_hbm { "--hbm=128KiB" } else { "--sram=192KiB" };
    let resident = ["--residency=fully-resident"];
    let streamed = ["--residency=dense-disk-stream", "--host-cache=0", squeeze];
    for (flags, streams) in [(&resident[..], false), (&streamed, true)] {
        let answer = scalar(rig.command("run"), flags)?;
        let Answer { residency, engine, engine_share, pinned_bytes, weight_bytes, .. } = &answer;
        eprintln!("{residency}: {:.0}% of the multiply-adds on {engine}", 100.0 * engine_share);
        ensure!(!streams || pinned_bytes < weight_bytes, "{flags:?} streamed nothing");
        ensure!(answer.has_the_bits_of(&native), "{flags:?} gives other logits than native");
        ensure!(
            rig.board.name() != SOC || *engine_share >= MIN_ENGINE_SHARE,
            "the matrix engine must take {MIN_ENGINE_SHARE} of them"
        );
    }
    Ok(())
}

/// A simulator counts cycles exactly, however busy this machine is.
pub fn cycles_are_as_predicted(rig: &Rig) -> Result<()> {
    let model = &Tiny::open("qwen3-q8_0")?.folder.join("model.gguf");
    // With more SRAM the weights would stay there, and the DMA engine idle.
    let trial = Trial { model, tokens: 20, flags: &["--sram=120KiB"] };
    let measured = trial.measured(rig.command("run"))?;
    let predicted = trial.predicted(rig.command("plan"))?;
    for (step, (measured, predicted)) in
        ["prefill", "decode"].iter().zip(measured.iter().zip(predicted))
    {
        let error = predicted.total / measured.total - 1.0;
        eprintln!("{step}: {} cycles, predicted {:+.1}%", measured.total, 100.0 * error);
        ensure!(
            error.abs() <= MAX_PREDICTION_ERROR,
            "the prediction for {step} is off\nmeasured {:?}\npredicted {:?}\nif the firmware has become faster, `cargo xtask rates` gives new [rates]",
            measured.operations,
            predicted.operations
        );
    }
    Ok(())
}
