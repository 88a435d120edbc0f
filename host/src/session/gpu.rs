//! A GPU's place in a session: its memory in the budget, and whether `--engine auto` takes one.
//!
//! `auto` asks the cheap questions first, so a run that cannot gain never loads the Vulkan loader.

use std::time::{Duration, Instant};

use forebay_driver::device::{BoardSpec, EngineChoice, Gpu, GpuKind};
use forebay_driver::engine::{BatchEntry, Engine, SequenceId, Setup};
use forebay_planner::graph::{Builder, Graph, Input, LookupKey, PageSetKind};
use forebay_planner::{OptionalCapacity, PlanRequest, Planned, StepWork, Workload};
use forebay_shared::plan::ProgramId;
use forebay_shared::program::{Op, Rows};
use forebay_shared::size::MIB;

use super::model::Model;
use super::options::Options;

/// No GPU is allowed less of the host's RAM for its driver.
const MIN_DRIVER_BYTES: u64 = 256 * MIB;
/// A driver may push weights out of memory only if it takes less than this part of the budget.
const MAX_BUDGET_SHARE: u64 = 16;
/// A prefill chunk with fewer multiply-adds is done on the cores before a GPU has started.
const MIN_MULTIPLY_ADDS: u64 = 50_000_000_000;
/// The rows of the measurement, and its GEMMs.
const TRIAL_ROWS: u32 = 256;
const TRIAL_GEMMS: usize = 4;
/// The GPU must take at most this part of the cores' time, so that noise does not choose.
const MAX_TIME_RATIO: f64 = 0.75;

/// The GPU that `--engine auto` takes for a run that the cores would do by `planned`. An error
/// says why it passes over one that it has tried.
pub(super) fn pick(
    model: &Model,
    options: &Options,
    board: &BoardSpec,
    budget: &PlanRequest,
    planned: &Planned,
) -> Result<Option<Gpu>, String> {
    // Ranks that measured apart could disagree, and a saved plan has no room set aside.
    let may_choose = *board.engine() == EngineChoice::Auto
        && board.is_native()
        && budget.chips == 1
        && options.plan.is_none();
    let spare = spare_bytes(budget, planned);
    let room = spare.max(budget.memory / MAX_BUDGET_SHARE);
    if !may_choose || room < MIN_DRIVER_BYTES || chunk_work(planned) < MIN_MULTIPLY_ADDS {
        return Ok(None);
    }
    let usable = |gpu: &Gpu| gpu.kind != GpuKind::Software && gpu.host_bytes <= room;
    let gpus = Gpu::all().map_err(|error| error.to_string())?;
    let Some(gpu) = gpus.into_iter().filter(usable).min_by_key(|gpu| gpu.kind) else {
        return Ok(None);
    };

    let own_memory =
        if gpu.shares_host_memory() { spare.saturating_sub(gpu.host_bytes) } else { u64::MAX };
    let memory = own_memory.min(gpu.capabilities.memory_bytes);
    let memory = memory.min(options.engine_memory.unwrap_or(u64::MAX));
    // The trial pins its weight only if the run would pin all of them.
    let pinned_bytes = if planned.traffic.total() <= memory { memory } else { 0 };
    let failed = |cause: String| format!("the trial of {} failed: {cause}", gpu.name);
    let trial = Trial::new(model, budget, planned.chunk);
    let trial = trial.ok_or_else(|| failed("it could not be planned".into()))?;
    let on_cores = trial.time(board, options.staged, 0).map_err(failed)?;
    let with_gpu = board.clone().with_gpu(gpu.clone());
    let on_gpu = trial.time(&with_gpu, options.staged, pinned_bytes).map_err(failed)?;
    let ratio = on_gpu.div_duration_f64(on_cores);
    if ratio > MAX_TIME_RATIO {
        return Err(format!("{} took {ratio:.2} times the cores' time", gpu.name));
    }
    Ok(Some(gpu))
}

/// What the budget sets aside on each chip for weights that a GPU keeps in the host's RAM.
pub(super) fn reserved_bytes(graph: &Graph, options: &Options, board: &BoardSpec) -> u64 {
    let weights: u64 = graph.weights.iter().map(|it| it.bytes()).sum();
    let cap = options.engine_memory.filter(|_| board.gpu().is_some_and(Gpu::shares_host_memory));
    cap.map_or(0, |cap| cap.min(weights))
}

/// The cap on each chip's pinned weights. A GPU that shares the host's RAM gets what was set aside
/// for it, or else what the plan leaves of the budget.
pub(crate) fn memory_cap(
    graph: &Graph,
    options: &Options,
    board: &BoardSpec,
    budget: &PlanRequest,
    planned: &Planned,
) -> Option<u64> {
    let chips = u64::from(budget.chips / budget.machines);
    match (board.gpu(), options.engine_memory) {
        (Some(gpu), Some(_)) if gpu.shares_host_memory() => {
            Some(reserved_bytes(graph, options, board))
        }
        (Some(gpu), None) if gpu.shares_host_memory() => {
            Some(spare_bytes(budget, planned).min(gpu.capabilities.memory_bytes) / chips)
        }
        (Some(gpu), None) => Some(gpu.default_pinned_bytes(chips as usize)),
        (_, cap) => cap,
    }
}

/// What a plan leaves of one machine's budget, less the kernel's page tables.
fn spare_bytes(budget: &PlanRequest, planned: &Planned) -> u64 {
    let residency = &planned.plan.residency;
    let chips = u64::from(budget.chips / budget.machines);
    let used = chips * (residency.sram_bytes + residency.hbm_bytes) + residency.host_bytes;
    budget.memory.saturating_sub(used + budget.memory / 64)
}

fn chunk_work(planned: &Planned) -> u64 {
    let program = planned.plan.chips[0].program(ProgramId::prefill(0).index());
    StepWork::of(&program).multiply_adds(planned.chunk, 1, std::iter::empty())
}

/// A few GEMMs by the model's own largest layer, which run through a whole board.
struct Trial<'a> {
    model: &'a Model,
    planned: Planned,
}

impl<'a> Trial<'a> {
    fn new(model: &'a Model, budget: &PlanRequest, chunk: u32) -> Option<Self> {
        let rows = chunk.min(TRIAL_ROWS);
        let graph = trial_graph(&model.description().graph)?;
        let workload = Workload { graph: &graph, max_positions: rows, ..model.workload() };
        let request = PlanRequest {
            context: Some(rows),
            longest_prompt: Some(rows),
            sequences: 1,
            outputs: 1,
            optional: OptionalCapacity::default(),
            ..budget.clone()
        };
        Some(Self { model, planned: forebay_planner::plan(&[workload], &request).ok()? })
    }

    /// The time of the second of two steps. The first loads the weights and compiles shaders.
    fn time(&self, board: &BoardSpec, staged: bool, pinned_bytes: u64) -> Result<Duration, String> {
        let mut setup = Setup::on_board(board, staged, self.model.checkpoint().files());
        setup.engine_memory = Some(pinned_bytes);
        let mut engine =
            Engine::start(self.planned.clone(), setup).map_err(|error| error.to_string())?;
        let sequence = SequenceId { model: 0, slot: 0 };
        let tokens = vec![0; self.planned.chunk as usize];
        let mut step = || {
            engine.roll_back(sequence, 0);
            let start = Instant::now();
            let outcome = engine.step(&[BatchEntry::new(sequence, &tokens, 1)]);
            outcome.map(|_| start.elapsed()).map_err(|error| error.to_string())
        };
        step()?;
        let time = step()?;
        let has_used_gpu = engine.totals().engine_multiply_adds > 0;
        (has_used_gpu == board.gpu().is_some()).then_some(time).ok_or("it took no GEMM".into())
    }
}

/// Multiplies token embeddings by the largest dense weight of a layer that takes them.
fn trial_graph(model: &Graph) -> Option<Graph> {
    let table = model.page_sets.iter().find_map(|set| match set.kind {
        PageSetKind::Lookup { table, key: LookupKey::Token, .. } => {
            model.weights.get(table.index())
        }
        _ => None,
    })?;
    let layers = model.ops.iter().filter_map(|op| match op {
        Op::MatMul(op) if model.values[op.out.buffer.index()].rows == Rows::STEP => {
            model.weights.get(op.weight.index())
        }
        _ => None,
    });
    let weight = layers.filter(|it| it.columns == table.columns).max_by_key(|it| it.rows)?;

    let mut builder = Builder::default();
    let table = builder.weight(table.clone());
    let weight = builder.weight(weight.clone());
    let hidden = builder.embed(table, 1.0);
    let mut out = hidden;
    for _ in 0..TRIAL_GEMMS {
        out = builder.linear("out", &mut Input::new(hidden), weight, 1.0);
    }
    let result = builder.select_outputs(out);
    Some(builder.finish(result))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::budget;

    fn assert_trials_run(engine: &str) {
        for name in ["llama/model.gguf", "qwen3-q8_0/model.gguf", "granite-moe/model.gguf"] {
            let path = format!("{}/tests/fixtures/models/{name}", env!("CARGO_MANIFEST_DIR"));
            let model = Model::open(path).unwrap();
            let options = Options::default().memory(1024 * MIB).cores(1).engine(engine);
            let board = options.board_spec().unwrap();
            let budget = budget::for_model(&model, &options, &board).unwrap();
            let trial = Trial::new(&model, &budget, 48).expect(name);
            assert_eq!(trial.planned.chunk, 48);
            trial.time(&board, false, 0).expect(name);
        }
    }

    #[test]
    fn the_trial_of_a_dense_and_of_an_moe_model_runs_on_the_cores() {
        assert_trials_run("cpu");
    }

    #[test]
    #[cfg(feature = "vulkan")]
    #[ignore = "needs lavapipe; `cargo xtask test` installs it and runs this"]
    fn the_trial_runs_on_a_gpu() {
        assert_trials_run("vulkan");
    }
}
