//! Arm SME as the matrix engine of the emulated Arm board.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use forebay_shared::description::BoardFile;
use forebay_shared::device::WeightTypes;
use forebay_shared::weight::{ActivationFormat, WeightType};

use super::answer::Answer;
use super::rig::Rig;
use super::selftest::{passed, passed_on_engine, report};
use super::tiny::Tiny;
use crate::board::Board;
use crate::build;

pub const BOARD: &str = "qemu-aarch64";

/// The minimum factor by which the engine must cut the instructions of the full NEON kernels.
const MIN_SAVING: f64 = 4.0;

/// Fixtures, and the least share of a run's multiply-adds that SME must take. Attention, MLA's
/// per-head GEMMs, decoding and F16 weights stay on the cores. Of `gpt-oss` that leaves the experts.
const QUANTIZED: [(&str, f64); 3] =
    [("qwen3-q8_0", 0.7), ("deepseek-v3-q8_0", 0.35), ("gpt-oss", 0.35)];
const BF16: [(&str, f64); 2] = [("llama", 0.7), ("qwen3-moe-odd-counts", 0.6)];

/// `forebay VERB` with streaming vectors of `bits`, in which NEON instructions trap.
pub fn with_sme(rig: &Rig, verb: &str, bits: u32, more: &[&str]) -> Result<Command> {
    let rate = rig.board.description.ticks_per_second;
    let cpu = format!("max,cntfrq={rate},sme{bits}=on,sme_fa64=off");
    rig.with_arguments(verb, &[&["-cpu", &cpu], more].concat())
}

pub fn passes_at_every_length(rig: &Rig) -> Result<()> {
    // Every quantized type of the image, and BF16.
    let held = rig.board.description.image.weight_types;
    let quantized = WeightTypes::with_format(ActivationFormat::Block32);
    let types = quantized.iter().filter(|&ty| held.contains(ty)).count() + 1;
    for bits in [128, 512, 2048] {
        let report = report(with_sme(rig, "selftest", bits, &[])?.arg("--only=engine"))?;
        let count = passed_on_engine(&report);
        ensure!(count == types, "{count} of {types} weight types passed at {bits} bits");
        eprintln!("{bits} bits: {count} weight types passed");
    }
    Ok(())
}

/// Quantized weights give the cores' bits, and BF16 matches transformers.
pub fn tiny_models_give_the_right_logits(rig: &Rig) -> Result<()> {
    let run = || with_sme(rig, "run", 512, &[]);
    let streamed =
        ["--residency=dense-disk-stream", "--sram=64KiB", "--hbm=128KiB", "--staged", "--cores=2"];
    for (name, min_share) in QUANTIZED {
        let tiny = Tiny::open(name)?;
        let model = tiny.folder.join("model.gguf");
        let cores = tiny.answer(run()?, &model, &["--engine=cpu"])?;
        ensure!(cores.engine_share == 0.0, "--engine cpu used {}", cores.engine);
        for flags in [&[][..], &streamed] {
            let answer = tiny.answer(run()?, &model, flags)?;
            used_sme(name, &answer, min_share)?;
            ensure!(answer.has_the_bits_of(&cores), "SME changes {name}'s logits with {flags:?}");
        }
    }
    for (name, min_share) in BF16 {
        let tiny = Tiny::open(name)?;
        let answer = tiny.answer(run()?, &tiny.folder, &[])?;
        used_sme(name, &answer, min_share)?;
        tiny.check(&answer.logits, &answer.kernels)?;
    }
    Ok(())
}

fn used_sme(name: &str, answer: &Answer, min_share: f64) -> Result<()> {
    let Answer { engine, engine_share, .. } = answer;
    eprintln!("{name}: {:.0}% of the multiply-adds on {engine}", 100.0 * engine_share);
    ensure!(engine == "sme" && *engine_share >= min_share, "SME must take {min_share} of them");
    Ok(())
}

/// Both units run in one image with the full kernels. With `-icount shift=0`, a nanosecond on the
/// board's clock is one instruction.
pub fn saves_instructions(rig: &Rig) -> Result<()> {
    let (board, flash) = build_for_speed(rig)?;
    let rig = Rig::new(&board, rig.host)?;
    fs::copy(flash, rig.flash().context("no flash")?)?;
    let mut selftest = with_sme(&rig, "selftest", 512, &["-icount", "shift=0"])?;
    // These multiply quantized weights as `neon-dot` does.
    let report =
        report(selftest.args(["--cores=1", "--only=timed"]).env("FOREBAY_ISA", "neon-bf16"))?;
    for ty in [WeightType::Q8_0, WeightType::Bf16] {
        let count = |unit: &str| {
            let name = format!("timed {unit} {ty}");
            let check = passed(&report).find(|check| check["name"] == name);
            let seconds = check.and_then(|check| check["kernel_seconds"].as_f64());
            seconds.map(|seconds| 1e9 * seconds).with_context(|| format!("`{name}` gave no time"))
        };
        let neon = count("cores")?;
        let sme = count("engine")?;
        let saving = neon / sme;
        eprintln!("{ty}: {sme:.0} instructions, {saving:.1} times fewer than {neon:.0}");
        ensure!(sme > 0.0 && saving >= MIN_SAVING, "SME must save {MIN_SAVING} times");
    }
    Ok(())
}

/// The same board without `compact` and at opt-level 3, and its flash file.
fn build_for_speed(rig: &Rig) -> Result<(Board, PathBuf)> {
    let settings = &rig.board.description.build;
    let features = settings.features.iter().map(String::as_str).filter(|&it| it != "compact");
    let rustflags = settings.rustflags.iter().map(String::as_str).chain(["-Copt-level=3"]);
    let mut variant: toml::Table = fs::read_to_string(&rig.board.file)?.parse()?;
    variant["name"] = format!("{BOARD}-full").into();
    variant["build"]["features"] = features.collect::<Vec<_>>().into();
    variant["build"]["rustflags"] = rustflags.collect::<Vec<_>>().into();
    let text = variant.to_string();
    let file = rig.folder.path().join("full.toml");
    fs::write(&file, &text)?;

    // A board's package is found from its file, so the build keeps the original one.
    let board = Board { description: BoardFile::parse(&text)?, file: rig.board.file.clone() };
    let flash = build::build(&board)?.bootable;
    Ok((Board { file, ..board }, flash))
}
