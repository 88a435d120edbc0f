//! How long `forebay plan` takes on very large models, in how much memory, and how tightly it packs.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::figures::{Figures, Section};
use super::forebay::BinaryFlag;
use super::table::{self, MIB, mebibytes};
use super::{process, stand_ins};
use crate::cgroup::Cgroups;
use crate::workspace;

const MAX_SECONDS: f64 = 2.0;
const MAX_BYTES: u64 = 256 * MIB;
const MAX_EXCESS_PERCENT: f64 = 2.0;
/// One that streams nearly everything, and one that holds the whole model.
const BUDGETS: [&str; 2] = ["16GiB", "1TiB"];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// More models to plan
    models: Vec<PathBuf>,
    /// Write the stand-ins here, and keep them
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    #[command(flatten)]
    binary: BinaryFlag,
}

#[derive(Deserialize)]
struct Report {
    model: String,
    smallest_memory_bytes: u64,
    chips: Vec<Chip>,
}

#[derive(Deserialize)]
struct Chip {
    programs: Vec<Program>,
}

#[derive(Deserialize)]
struct Program {
    peak_memory_bytes: f64,
    lower_bound_bytes: f64,
    /// The lower bound of each tier.
    live_bytes: HashMap<String, f64>,
}

pub fn run(args: &Args, figures: &Figures) -> Result<()> {
    let binary = args.binary.prepare()?;
    let cgroups = Cgroups::open()?;
    fs::create_dir_all(workspace::target())?;
    let scratch = tempfile::tempdir_in(workspace::target())?;
    let mut models = Vec::new();
    for (name, config) in stand_ins::configs() {
        let folder = args.keep.as_deref().unwrap_or(scratch.path()).join(name);
        eprintln!("{name}: {} parameters", stand_ins::write(&folder, &config)?);
        models.push(folder);
    }

    let mut rows = Vec::new();
    let mut misses = 0;
    for (model, budget) in
        models.iter().chain(&args.models).flat_map(|model| BUDGETS.map(|it| (model, it)))
    {
        let cgroup = cgroups.limited_to(4 * MAX_BYTES)?;
        let mut command = Command::new(&binary);
        command.arg("plan").arg(model).args(["--json", "--memory", budget]);
        let finished = process::run(&mut cgroup.enclose(&command))?;
        let report = finished.json::<Report>()?;
        let peak = cgroup.peak_bytes()?;
        let excess_over = |bound: fn(&Program) -> f64| {
            let programs = report.chips.iter().flat_map(|chip| &chip.programs);
            100.0 * programs.map(|it| it.peak_memory_bytes / bound(it) - 1.0).fold(0.0, f64::max)
        };
        let excess = excess_over(|program| program.live_bytes.values().sum());
        let as_one_memory = excess_over(|program| program.lower_bound_bytes);
        misses += usize::from(
            finished.seconds > MAX_SECONDS || peak > MAX_BYTES || excess > MAX_EXCESS_PERCENT,
        );
        rows.push([
            report.model,
            budget.to_owned(),
            format!("{:.2}", finished.seconds),
            format!("{:.0}", mebibytes(peak)),
            format!("{excess:.2}%"),
            format!("{as_one_memory:.2}%"),
            (report.smallest_memory_bytes / MIB).to_string(),
        ]);
    }
    let header = [
        "model",
        "--memory",
        "seconds",
        "peak MiB",
        "buffers over their tiers' bounds",
        "over the bound of one memory",
        "smallest budget, MiB",
    ];
    figures.record(Section::Plan, &table::markdown(header, rows.into_iter()))?;
    ensure!(
        misses == 0,
        "{misses} plans took more than {MAX_SECONDS} s, {} MiB or {MAX_EXCESS_PERCENT}%",
        MAX_BYTES / MIB
    );
    Ok(())
}
