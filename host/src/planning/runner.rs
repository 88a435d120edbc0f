//! Runs a caller's graph on a board, through the planner, verifier and step engine of a model.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;

use forebay_driver::device::BoardSpec;
use forebay_driver::engine::{BatchEntry, Engine, Machines, SequenceId};
use forebay_os::limits::FreeMemoryLock;
use forebay_planner::graph::{self, PageSetKind};
use forebay_planner::{PlanRequest, Planned};

use super::graph::Graph;
use super::inputs::{Inputs, Signature};
use super::plan_within;
use super::weights::{Located, Weights};
use crate::session::{budget, engine_setup, gpu, kv_type};
use crate::{Error, ExecutionResidency, Options};

const SEQUENCE: SequenceId = SequenceId { model: 0, slot: 0 };

/// A [`Graph`] on a running board. Dropping it stops the board and frees its memory.
///
/// ```
/// use forebay::Options;
/// use forebay::planning::{GraphBuilder, Inputs, Runner, WeightType, Weights};
///
/// let mut graph = GraphBuilder::default();
/// let matrix = graph.weight("matrix", WeightType::F32, [2, 3], 0);
/// let x = graph.input("x", 3);
/// let graph = graph.finish(&x, matrix)?;
///
/// let weights = Weights::default().values(matrix, &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0]);
/// let mut runner = Runner::new(&Options::default(), &graph, &weights, 1)?;
/// let output = runner.step(&Inputs::default().values("x", &[1.0, 0.0, 1.0]))?;
/// assert_eq!(output.results, [4.0, 10.0]);
/// # Ok::<(), forebay::Error>(())
/// ```
pub struct Runner {
    engine: Engine,
    signature: Signature,
    result_columns: usize,
    has_kv_cache: bool,
    /// Open, since the pager may open it again.
    _copies: Option<File>,
}

/// The results of one step, and what it took. Of several chips, the ticks are the slowest one's.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// A row for each row that wanted one, with a column for each row of the graph's head.
    pub results: Vec<f32>,
    /// The step's length on the board's clock. The first step also waits for the pinned weights.
    pub ticks: u64,
    /// The part of that spent waiting for the host's pages.
    pub stalled_ticks: u64,
    /// The part spent waiting for DMA, by the core that waited longest.
    pub dma_wait_ticks: u64,
    /// The same for the matrix engine.
    pub engine_wait_ticks: u64,
    /// Its multiply-adds, in GEMMs and in attention.
    pub multiply_adds: u64,
    /// Those that a matrix engine did.
    pub engine_multiply_adds: u64,
    /// The ticks of each kind of operation, by its name, after [`Runner::start_profile`].
    pub operation_ticks: BTreeMap<&'static str, u64>,
}

impl Runner {
    /// Plans `graph` within `options`, and starts a board. A step has room for `max_results` rows
    /// that want a result, and for [`max_rows`](Self::max_rows) in all.
    ///
    /// Caps that are too small are refused with
    /// [`ErrorKind::DoesNotFit`](crate::ErrorKind::DoesNotFit).
    pub fn new(
        options: &Options,
        graph: &Graph,
        weights: &Weights<'_>,
        max_results: usize,
    ) -> Result<Self, Error> {
        check_options(options, max_results)?;
        let board = options.board_spec()?;
        let Located { mut ir, files, copies } =
            weights.locate(graph, options.spill_dir.as_deref())?;
        graph.check_gemms()?;
        kv_type::set(&mut ir, "the graph", options.kv_type)?;
        // Until the board's memory exists, another run would count it as free.
        let _lock = options.memory.is_none().then(FreeMemoryLock::acquire);
        let (request, planned) = plan(&ir, options, &board, max_results)?;
        let mut setup = engine_setup(options, &board, &files, Machines::default());
        setup.engine_memory = gpu::memory_cap(&ir, options, &board, &request, &planned);
        let is_kv_cache = |kind| matches!(kind, PageSetKind::KvCache { .. });
        Ok(Self {
            engine: Engine::start(planned, setup)?,
            signature: Signature::of(graph),
            result_columns: ir.result.width as usize,
            has_kv_cache: ir.page_sets.iter().any(|set| is_kv_cache(set.kind)),
            _copies: copies,
        })
    }

    /// Runs the graph once. In attention its rows follow those of the steps before.
    ///
    /// Inputs that the graph or the plan cannot take are refused with
    /// [`ErrorKind::Usage`](crate::ErrorKind::Usage), and change nothing.
    pub fn step(&mut self, inputs: &Inputs<'_>) -> Result<Output, Error> {
        let rows = self.signature.rows(inputs)?;
        let wanted = inputs.results.unwrap_or(rows);
        self.check_room(rows, wanted)?;
        let values = self.signature.inputs.iter().filter_map(|input| inputs.get(&input.name));
        let values = Vec::from_iter(values).concat().into();
        let unused_tokens = vec![0; rows];
        let tokens = inputs.tokens.unwrap_or(&unused_tokens);
        let before = self.engine.totals();
        self.engine.step_with_inputs(&[BatchEntry::new(SEQUENCE, tokens, wanted)], values)?;

        let mut results = vec![0.0; wanted * self.result_columns];
        for (index, row) in results.chunks_exact_mut(self.result_columns).enumerate() {
            self.engine.read_result(index, row);
        }
        if !self.has_kv_cache {
            self.reset();
        }
        let after = self.engine.totals();
        let report = self.engine.last_step();
        let costs = self.engine.take_profile().unwrap_or_default().by_operation();
        Ok(Output {
            results,
            ticks: report.ticks,
            stalled_ticks: report.stalled_ticks,
            dma_wait_ticks: report.dma_wait_ticks,
            engine_wait_ticks: report.engine_wait_ticks,
            multiply_adds: after.multiply_adds - before.multiply_adds,
            engine_multiply_adds: after.engine_multiply_adds - before.engine_multiply_adds,
            operation_ticks: costs.into_iter().map(|(name, cost)| (name, cost.ticks)).collect(),
        })
    }

    /// Times each operation of the steps that follow, which lengthens them a little.
    pub fn start_profile(&mut self) {
        self.engine.start_profile();
    }

    /// Empties the KV cache, so that the next step starts a new sequence.
    pub fn reset(&mut self) {
        self.engine.roll_back(SEQUENCE, 0);
    }

    /// The most rows in a step: [`Options::chunk`], or what the budget allows, but no fewer than
    /// may want a result.
    pub fn max_rows(&self) -> usize {
        self.context().min(self.engine.planned().chunk as usize)
    }

    /// The most rows that the KV cache holds.
    pub fn context(&self) -> usize {
        self.engine.planned().context as usize
    }

    /// Whether the weights are resident on the chip, or stream from host RAM or from the disk.
    pub fn residency(&self) -> ExecutionResidency {
        self.engine.planned().plan.residency.mode
    }

    /// The rate of the board's clock.
    pub fn ticks_per_second(&self) -> u64 {
        self.engine.descriptor().ticks_per_second
    }

    fn check_room(&self, rows: usize, wanted: usize) -> Result<(), Error> {
        let max_rows = self.max_rows();
        let max_results = self.engine.planned().plan.max_outputs() as usize;
        let held = self.engine.tokens(SEQUENCE).len();
        let context = self.context();
        Err(Error::usage(if rows > max_rows {
            format!("the step has {rows} rows, and the plan has room for {max_rows}\nsplit it")
        } else if wanted > rows {
            format!("the step wants {wanted} results of only {rows} rows")
        } else if wanted > max_results {
            format!(
                "the step wants {wanted} results, and the plan has room for {max_results}\nask for fewer, or start with a larger max_results"
            )
        } else if held + rows > context {
            format!(
                "{rows} rows after {held} do not fit in a context of {context}\nreset the runner, or start with a larger context"
            )
        } else {
            return Ok(());
        }))
    }
}

fn check_options(options: &Options, max_results: usize) -> Result<(), Error> {
    let fault = match options {
        Options { plan: Some(_), .. } => "a saved plan is for a model\nleave `plan` out".to_owned(),
        Options { draft: Some(_), .. } => {
            "a graph has no draft model\nleave `draft` out".to_owned()
        }
        Options { prefer_cached_experts: Some(_), .. } => {
            "a graph has no experts to prefer\nleave `prefer_cached_experts` out".to_owned()
        }
        &Options { context: Some(context), .. }
            if (1..max_results).contains(&(context as usize)) =>
        {
            format!("{max_results} results do not fit in a context of {context}\nraise it")
        }
        _ => return Ok(()),
    };
    Err(Error::usage(fault))
}

fn plan(
    ir: &graph::Graph,
    options: &Options,
    board: &BoardSpec,
    max_results: usize,
) -> Result<(PlanRequest, Planned), Error> {
    let mut request = budget::for_rows(options, board, max_results)?;
    request.host.processes = budget::boards_bytes(ir, options, board, &request);
    let mut planned = plan_within(ir, &request)?;
    // The default context follows the budget, and must still hold one step.
    if planned.context < request.outputs {
        request.context = Some(request.outputs);
        planned = plan_within(ir, &request)?;
    }
    Ok((request, planned))
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut runner = f.debug_struct("Runner");
        runner.field("max_rows", &self.max_rows()).field("context", &self.context());
        runner.finish_non_exhaustive()
    }
}
