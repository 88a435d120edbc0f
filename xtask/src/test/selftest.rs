//! `forebay selftest` on a board, and on the other CPUs that its firmware must serve.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::rig::Rig;
use crate::host::HostFlag;
use crate::process;
use crate::stages::Stages;

/// The minimum factor by which vector kernels must cut the instructions of a GEMM.
pub const MIN_SAVING: f64 = 4.0;

/// Other CPUs for each emulator, and the kernels that a firmware must choose on them.
const OTHER_CPUS: [(&str, &str, &str); 5] = [
    ("qemu-system-riscv64", "rv64,v=true,vlen=128,vext_spec=v1.0", "rvv"),
    ("qemu-system-riscv64", "rv64,v=true,vlen=1024,vext_spec=v1.0,rvv_ta_all_1s=true", "rvv"),
    ("qemu-system-riscv64", "rv64", "scalar"),
    ("qemu-system-aarch64", "neoverse-n1", "neon-dot"),
    ("qemu-system-aarch64", "cortex-a53", "neon"),
];

/// Those that a native board can have, as `FOREBAY_ISA` names them.
const NATIVE_ISAS: [&str; 8] =
    ["scalar", "avx2", "avx512", "avx512-vnni", "avx512-bf16", "neon", "neon-dot", "neon-bf16"];

/// The kernels' own tests also run just the instruction sets that pass here.
pub fn on_each_native_isa(stages: &mut Stages, host: &HostFlag) {
    for isa in NATIVE_ISAS {
        let name = format!("native: the {isa} kernels");
        let mut selftest = host.verb("selftest");
        match process::run(selftest.arg("--engine=cpu").env("FOREBAY_ISA", isa)) {
            Ok(refusal) if refusal.stderr.contains("not an instruction set that this CPU has") => {
                stages.skip(&name, "this CPU lacks them");
            }
            finished => _ = stages.run(&name, || finished?.check().map(drop)),
        }
    }
}

pub fn passes(rig: &Rig) -> Result<()> {
    process::run_aloud(&mut rig.command("selftest"), process::DEADLINE)
}

pub fn other_cpus<'a>(rig: &'a Rig) -> impl Iterator<Item = (&'static str, &'static str)> + 'a {
    let program = rig.board.description.qemu.as_ref().map(|qemu| qemu.program.as_str());
    let cpus = OTHER_CPUS.into_iter().filter(move |(emulator, ..)| Some(*emulator) == program);
    cpus.map(|(_, cpu, kernels)| (cpu, kernels))
}

pub fn passes_on_other_cpus(rig: &Rig) -> Result<()> {
    for (cpu, kernels) in other_cpus(rig) {
        let report = report(&mut rig.with_arguments("selftest", &["-cpu", cpu])?)?;
        ensure!(report["kernels"] == kernels, "-cpu {cpu} got {} kernels", report["kernels"]);
        ensure!(passed_on_engine(&report) == 0, "-cpu {cpu} got a matrix engine");
        eprintln!("-cpu {cpu}: passed with {kernels} kernels");
    }
    Ok(())
}

/// With `-icount shift=0`, a nanosecond on the board's clock is one instruction.
pub fn vectors_save_instructions(rig: &Rig) -> Result<()> {
    let count = |isa: &str| {
        let mut selftest = rig.with_arguments("selftest", &["-icount", "shift=0"])?;
        let report = report(selftest.args(["--cores=1", "--only=gemm"]).env("FOREBAY_ISA", isa))?;
        let seconds = report["checks"][0]["kernel_seconds"].as_f64().context("no time came")?;
        Ok::<_, anyhow::Error>((
            report["kernels"].as_str().unwrap_or_default().to_owned(),
            1e9 * seconds,
        ))
    };
    let (_, scalar) = count("scalar")?;
    let others = other_cpus(rig).map(|(_, kernels)| kernels).filter(|&it| it != "scalar");
    let counts: BTreeMap<_, _> = others.chain([""]).map(count).collect::<Result<_>>()?;
    for (kernels, vector) in counts {
        let saving = scalar / vector;
        eprintln!("{kernels}: {vector:.0} instructions, {saving:.1} times fewer than {scalar:.0}");
        ensure!(vector > 0.0 && saving >= MIN_SAVING, "{kernels} must save {MIN_SAVING} times");
    }
    Ok(())
}

pub fn report(selftest: &mut Command) -> Result<Value> {
    process::run(selftest.arg("--json"))?.json()
}

/// A report's checks that passed.
pub fn passed(report: &Value) -> impl Iterator<Item = &Value> {
    report["checks"].as_array().into_iter().flatten().filter(|check| check["result"] == "ok")
}

/// How many weight types passed on the matrix engine.
pub fn passed_on_engine(report: &Value) -> usize {
    let names = passed(report).filter_map(|check| check["name"].as_str());
    names.filter(|name| name.starts_with("engine")).count()
}
