//! The host for Arm Linux, with the full NEON kernels, under qemu-user: on CPUs of three generations,
//! and with pages of each size.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::selftest::report;
use crate::cross::{ARM_LINUX, ARM_QEMU, Toolchain};
use crate::stages::Stages;
use crate::{install, process, workspace};

/// Where the cross compiler's packages put the C library.
const SYSROOT: &str = "/usr/aarch64-linux-gnu";

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Tests {
    /// Those that CI runs
    Chosen,
    /// Also the rest of the `suite`, and all cases of the kernels' tests on every CPU
    All,
}

struct Machine {
    cpu: &'static str,
    /// Those that the board must choose.
    kernels: &'static str,
    page_bytes: u64,
}

/// With dotprod, i8mm and bf16. SVE and pointer authentication would only slow the emulator.
const NEWEST: Machine =
    Machine { cpu: "max,sve=off,sme=off,pauth=off", kernels: "neon-bf16", page_bytes: 4 << 10 };
const MACHINES: [Machine; 3] = [
    NEWEST,
    Machine { cpu: "neoverse-n1", kernels: "neon-dot", page_bytes: 16 << 10 },
    Machine { cpu: "cortex-a53", kernels: "neon", page_bytes: 64 << 10 },
];

/// Tests of the suite that map, read and spill, for every machine.
const ON_EACH: [&str; 3] =
    ["page_size::", "command_line::every_reader", "command_line::the_budget"];

/// For the newest: kernels against transformers, and the host's threads, files and sockets.
const ON_NEWEST: [&str; 8] = [
    "kernels::",
    "families::the_first_positions",
    "same_bits::quantized",
    "weight_types::int4",
    "experts::a_step_reads",
    "training::gradients_match",
    "talk::serve::reasoning_content",
    "survival::a_killed_board",
];

const NO_ULIMIT: &str = "under qemu-user the limit holds the emulator, and not the program";

/// Tests that cannot work under qemu-user, and why.
const SKIPPED: [(&str, &str); 5] = [
    ("corruption::", NO_ULIMIT),
    ("ulimits::", NO_ULIMIT),
    ("output_files::a_report_on_many_tensors", NO_ULIMIT),
    ("talk::batch::a_long_batch_is_checked", NO_ULIMIT),
    ("plans::measured_peaks", "the host's memory in /proc is the emulator's"),
];

pub fn test(stages: &mut Stages, tests: Tests) {
    let install = || {
        install::programs(&[(ARM_QEMU, "qemu-user")])?;
        Toolchain::install(ARM_LINUX)
    };
    let Some(toolchain) = &stages.prepare("Arm Linux: install", install) else { return };
    if !stages.run("Arm Linux: build", || build(toolchain)) {
        return;
    }
    for machine in &MACHINES {
        let is_newest = machine.cpu == NEWEST.cpu;
        let name = |what: &str| format!("Arm Linux, {}: {what}", machine.kernels);
        stages.run(&name("selftest"), || machine.passes_selftest());
        if is_newest || tests == Tests::All {
            let divisor = if tests == Tests::All { "1" } else { "6" };
            let mut kernels = machine.cargo_test(toolchain, "kernels");
            stages.command(&name("the kernels"), kernels.env("FOREBAY_FEWER_CASES", divisor));
        }

        let with_pages = name(&format!("the host with pages of {} KiB", machine.page_bytes >> 10));
        if machine.reported_page_bytes().is_ok_and(|bytes| bytes != machine.page_bytes) {
            stages.skip(&with_pages, "this version of qemu-user cannot change the page size");
            continue;
        }
        let mut suite = machine.cargo_test(toolchain, "suite");
        match (is_newest, tests) {
            (true, Tests::All) => {
                for (test, reason) in SKIPPED {
                    stages.skip(&name(test), reason);
                    suite.args(["--skip", test]);
                }
            }
            (true, Tests::Chosen) => _ = suite.args(ON_EACH).args(ON_NEWEST),
            (false, _) => {
                stages
                    .run(&name("the budget grows with the pages"), || machine.needs_more_memory());
                suite.args(ON_EACH);
            }
        }
        stages.command(&with_pages, &mut suite);
    }
}

/// Also fails on a filter that matches no test, which would pass in silence.
fn build(toolchain: &Toolchain) -> Result<()> {
    let mut cargo = cargo_test(toolchain);
    process::run_aloud(
        cargo.args(["--no-run", "--test=suite", "--test=kernels"]),
        process::DEADLINE,
    )?;
    let listed = process::run(NEWEST.cargo_test(toolchain, "suite").arg("--list"))?;
    let names = &listed.check()?.stdout;
    for filter in ON_EACH.into_iter().chain(ON_NEWEST).chain(SKIPPED.map(|(test, _)| test)) {
        ensure!(names.contains(filter), "no test of the suite has `{filter}` in its name");
    }
    Ok(())
}

/// Of the whole workspace, so that it shares the macros and build scripts of the other stages.
fn cargo_test(toolchain: &Toolchain) -> Command {
    let mut cargo = workspace::cargo();
    cargo.args(["test", "--quiet", "--locked", "--workspace"]);
    cargo.args(["--config", &format!("target.{ARM_LINUX}.runner='{ARM_QEMU}'")]);
    toolchain.configure(&mut cargo);
    cargo
}

fn program() -> PathBuf {
    workspace::target().join(ARM_LINUX).join("debug/forebay")
}

impl Machine {
    /// In the environment, so that the emulators of the host and of its board inherit it all.
    fn emulate(&self, mut command: Command) -> Command {
        command.env("QEMU_CPU", self.cpu).env("QEMU_PAGESIZE", self.page_bytes.to_string());
        command.env("QEMU_LD_PREFIX", SYSROOT).env("FOREBAY_RUNNER", ARM_QEMU);
        command.env_remove("FOREBAY_ISA");
        command
    }

    /// Further arguments go to the tests.
    fn cargo_test(&self, toolchain: &Toolchain, binary: &str) -> Command {
        let mut cargo = self.emulate(cargo_test(toolchain));
        cargo.args(["--test", binary, "--"]);
        cargo
    }

    fn forebay(&self, verb: &str) -> Command {
        let mut command = self.emulate(Command::new(ARM_QEMU));
        command.arg(program()).arg(verb);
        command
    }

    /// What the dynamic loader is told.
    fn reported_page_bytes(&self) -> Result<u64> {
        let finished =
            process::run(self.forebay("--version").env("QEMU_SET_ENV", "LD_SHOW_AUXV=1"))?;
        let line = finished.stdout.lines().find_map(|line| line.strip_prefix("AT_PAGESZ:"));
        Ok(line.context("the loader named no page size")?.trim().parse()?)
    }

    /// On the right kernels, and with every weight type.
    fn passes_selftest(&self) -> Result<()> {
        let report = report(self.forebay("selftest").args(["--engine=cpu", "--cores=1"]))?;
        ensure!(
            report["kernels"] == self.kernels,
            "{} got {} kernels",
            self.cpu,
            report["kernels"]
        );
        let passed = super::selftest::passed(&report).filter_map(|check| check["name"].as_str());
        let types = passed.filter(|name| name.starts_with("weights ")).count();
        let all = forebay_shared::weight::WeightType::ALL.len();
        ensure!(types == all, "{types} of {all} weight types passed");
        Ok(())
    }

    fn needs_more_memory(&self) -> Result<()> {
        let model = workspace::root().join("host/tests/fixtures/models/llama");
        let smallest = |machine: &Self| {
            let mut plan = machine.forebay("plan");
            let plan: Value =
                process::run(plan.arg(&model).args(["--cores=1", "--json"]))?.json()?;
            plan["smallest_memory_bytes"].as_u64().context("the plan names no smallest budget")
        };
        let here = smallest(self)?;
        let usual = smallest(&Self { page_bytes: NEWEST.page_bytes, ..*self })?;
        ensure!(here > usual, "it takes {here} bytes, and {usual} with small pages");
        Ok(())
    }
}
