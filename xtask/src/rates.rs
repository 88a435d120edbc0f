//! `cargo xtask rates`: measures the rates of a board's cores, which no data sheet gives.
//!
//! It profiles a small made-up Llama on the board. Each rate is then the one with which
//! `forebay plan` gives the measured cycles of the operations that depend on it most.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::bench::random_gguf::{self, Sizes, Weights};
use crate::board::{Board, BoardFlag};
use crate::host::HostFlag;
use crate::process;

/// Like no real model and no fixture, so that predictions for those are a check of the rates.
const MODEL: Sizes = Sizes { layers: 1, hidden: 256, feed_forward: 448, vocabulary: 128 };
/// For GEMMs on the cores, for which a simulator would take minutes with the other.
const TINY: Sizes = Sizes { layers: 1, hidden: 64, feed_forward: 192, vocabulary: 64 };
/// The rates depend on each other a little.
const ROUNDS: usize = 6;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    board: BoardFlag,
    /// The flash file of an emulated board [default: the one that `flash` writes]
    #[arg(long, value_name = "FILE")]
    flash: Option<PathBuf>,
    #[command(flatten)]
    host: HostFlag,
}

/// A key of `[rates]`, and the cycles that it is found from.
struct Unknown {
    key: &'static str,
    trial: usize,
    phase: usize,
    operations: &'static [&'static str],
}

/// The trials: as the planner likes, in so little SRAM that GEMMs have many tiles, and with no engine.
const PLAIN: usize = 0;
const SMALL_TILES: usize = 1;
const ON_CORES: usize = 2;

const PREFILL: usize = 0;
const DECODE: usize = 1;

const UNKNOWNS: [Unknown; 6] = [
    Unknown::new("core_flops_per_cycle", PLAIN, PREFILL, &["Pack", "Rope"]),
    Unknown::new("core_multiply_adds_per_cycle", PLAIN, PREFILL, &["Attention"]),
    Unknown::new("core_quantized_multiply_adds_per_cycle", ON_CORES, PREFILL, &["MatMul"]),
    Unknown::new("operation_cycles", PLAIN, DECODE, &["Pack", "Rope", "Select"]),
    Unknown::new("tile_cycles", SMALL_TILES, DECODE, &["MatMul"]),
    Unknown::new("gemm_cycles", PLAIN, DECODE, &["MatMul"]),
];

impl Unknown {
    const fn new(
        key: &'static str,
        trial: usize,
        phase: usize,
        operations: &'static [&'static str],
    ) -> Self {
        Self { key, trial, phase, operations }
    }

    fn cycles(&self, steps: &[Cycles; 2]) -> f64 {
        self.operations.iter().filter_map(|&name| steps[self.phase].operations.get(name)).sum()
    }

    /// Its value, if one of what it counts takes `cycles`. Rates get three digits.
    fn value(&self, cycles: f64) -> toml::Value {
        if self.key.ends_with("_cycles") {
            return (cycles.round() as i64).into();
        }
        let rate = cycles.max(1e-9).recip();
        format!("{rate:.2e}").parse::<f64>().unwrap_or(rate).into()
    }
}

/// A prompt of one chunk, and one more token. The same flags give `run` and `plan` the same plan.
pub struct Trial<'a> {
    pub model: &'a Path,
    pub tokens: u32,
    pub flags: &'a [&'a str],
}

/// Those of one step.
pub struct Cycles {
    pub total: f64,
    pub operations: BTreeMap<String, f64>,
}

impl Trial<'_> {
    /// The prefill step and the decode step, as `forebay run` profiles them.
    pub fn measured(&self, mut run: Command) -> Result<[Cycles; 2]> {
        let tokens: Vec<_> = (1..=self.tokens).map(|token| token.to_string()).collect();
        run.args(["--profile", "--ignore-eos", "-n", "2", "--tokens", &tokens.join(",")]);
        let report = self.report(run)?;
        let step = |phase: &Value| {
            let rows = phase["operations"].as_array()?.iter();
            let rows =
                rows.map(|row| Some((row["name"].as_str()?.into(), row["cycles"].as_f64()?)));
            let operations = rows.collect::<Option<_>>()?;
            let total = phase["total"]["cycles"].as_f64()?;
            (phase["steps"] == 1).then_some(Cycles { total, operations })
        };
        let [prefill, decode] = ["prefill", "decode"].map(|phase| step(&report["profile"][phase]));
        let steps = prefill.zip(decode).map(Into::into);
        steps
            .with_context(|| format!("the board has no room for a chunk of {} tokens", self.tokens))
    }

    /// The same steps, as `forebay plan` predicts them.
    pub fn predicted(&self, plan: Command) -> Result<[Cycles; 2]> {
        let report = self.report(plan)?;
        let step = |key: &str| {
            let cycles = &report[key]["predicted_cycles"];
            let operations = serde_json::from_value(cycles["operations"].clone()).ok()?;
            Some(Cycles { total: cycles["total"].as_f64()?, operations })
        };
        step("prefill").zip(step("context_full")).map(Into::into).context("no prediction came")
    }

    fn report(&self, mut command: Command) -> Result<Value> {
        command.arg(self.model).args(["--json", "--no-speculation", "--memory=1GiB"]);
        command.arg(format!("--chunk={}", self.tokens));
        command.arg(format!("--context={}", self.tokens + 2));
        command.args(self.flags);
        process::run(&mut command)?.json()
    }
}

pub fn run(args: &Args) -> Result<()> {
    let board = args.board.open()?;
    let clock = board.description.rates.and_then(|rates| rates.cycles_per_second);
    let ticks_per_second = board.description.ticks_per_second as f64;
    let cycles_per_tick = clock.map_or(1.0, |clock| clock.get() / ticks_per_second);
    let has_engine = board.description.build.features.iter().any(|it| it == "matrix-engine");
    let engine_rate = board.description.rates.and_then(|it| it.engine_multiply_adds_per_cycle);
    ensure!(
        !has_engine || engine_rate.is_some(),
        "first give {} the [rates] of its data sheet, with `engine_multiply_adds_per_cycle` and any `core_flops_per_cycle`",
        board.name()
    );
    let folder = tempfile::tempdir()?;
    let mut draft = Draft::of(&board, folder.path().join("board.toml"))?;
    let [model, tiny] = &["model.gguf", "tiny.gguf"].map(|name| folder.path().join(name));
    random_gguf::write_sized(model, &MODEL, Weights::Q8)?;
    random_gguf::write_sized(tiny, &TINY, Weights::Q8)?;
    let trials = [
        Trial { model, tokens: 16, flags: &[] },
        Trial { model, tokens: 1, flags: &["--sram=32KiB", "--cores=1"] },
        Trial { model: tiny, tokens: 2, flags: &["--engine=cpu"] },
    ];
    let measure = |trial: &Trial| {
        let mut run = args.host.command(&board.file, "run");
        run.args(args.flash.iter().flat_map(|flash| ["--flash".as_ref(), flash.as_os_str()]));
        trial.measured(run)
    };
    let measured = trials.iter().map(measure).collect::<Result<Vec<_>>>()?;

    // The cycles of one flop, one multiply-add, and so on. A prediction is piecewise linear in each.
    let mut costs = [1_f64; UNKNOWNS.len()];
    for (index, unknown) in (0..ROUNDS).flat_map(|_| UNKNOWNS.iter().enumerate()) {
        let trial = unknown.trial;
        let mut predict = |costs: [f64; _]| {
            draft.write(costs)?;
            let plan = args.host.command(&draft.file, "plan");
            anyhow::Ok(unknown.cycles(&trials[trial].predicted(plan)?))
        };
        let step = if unknown.key.ends_with("_cycles") { 100.0 } else { costs[index].max(1e-3) };
        let mut higher = costs;
        higher[index] += step;
        let now = predict(costs)?;
        let slope = (predict(higher)? - now) / step;
        ensure!(slope > 0.0, "`{}` has no effect on this board", unknown.key);
        let wanted = cycles_per_tick * unknown.cycles(&measured[trial]);
        costs[index] = (costs[index] + (wanted - now) / slope).max(0.0);
    }
    draft.write(costs)?;
    let predicted = trials[PLAIN].predicted(args.host.command(&draft.file, "plan"))?;
    for (phase, name) in [(PREFILL, "prefill"), (DECODE, "decode")] {
        for (operation, ticks) in &measured[PLAIN][phase].operations {
            let cycles = cycles_per_tick * ticks;
            let error = predicted[phase].operations.get(operation).unwrap_or(&0.0) / cycles - 1.0;
            eprintln!(
                "{name:9}{operation:11}{cycles:12.0} cycles, predicted {:+.0}%",
                100.0 * error
            );
        }
    }
    for (unknown, cost) in UNKNOWNS.iter().zip(costs) {
        println!("{} = {}", unknown.key, unknown.value(cost));
    }
    Ok(())
}

/// A copy of the description with nothing to start, so that `plan` boots nothing.
struct Draft {
    keys: toml::Table,
    file: PathBuf,
}

impl Draft {
    fn of(board: &Board, file: PathBuf) -> Result<Self> {
        ensure!(board.description.banks.is_some(), "{} has no [banks]", board.name());
        let text = fs::read_to_string(&board.file)?;
        let mut keys: toml::Table = text.trim_start_matches('\u{feff}').parse()?;
        keys.retain(|key, _| !["qemu", "simulator", "hardware"].contains(&key));
        keys.entry("rates").or_insert(toml::Table::new().into());
        Ok(Self { keys, file })
    }

    fn write(&mut self, costs: [f64; UNKNOWNS.len()]) -> Result<()> {
        let rates = self.keys["rates"].as_table_mut().context("[rates] is no table")?;
        rates.extend(UNKNOWNS.iter().zip(costs).map(|(it, cost)| (it.key.into(), it.value(cost))));
        Ok(fs::write(&self.file, self.keys.to_string())?)
    }
}
