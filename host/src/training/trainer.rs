//! Plans a training graph, starts the engine on it, and copies arrays to and from the device.

use bytemuck::Pod;
use forebay_driver::device::BoardSpec;
use forebay_driver::engine::{Engine, Machines, MoeExpertStrategy, PhaseInput};
use forebay_planner::graph::Graph;
use forebay_planner::{Limit, PlanError, PlanRequest, Workload};
use forebay_shared::device::GemmLayout;
use forebay_shared::plan::ProgramId;
use forebay_shared::program::{ExpertKernel, ExpertSet, View, WeightId};
use forebay_shared::size::{MIB, Size};
use forebay_shared::weight::WeightType;

use super::element::Element;
use crate::error::Cause;
use crate::session::{budget, engine_setup};
use crate::{Error, Options};

/// Which of the two expert strategies a phase runs under.
#[derive(Clone, Copy, Debug)]
pub(super) enum Direction {
    Forward,
    Backward,
}

/// The rows of one call, and the experts that they are routed to.
#[derive(Clone, Copy, Debug)]
pub(super) struct RoutedRows {
    pub rows: usize,
    pub experts: ExpertSet,
}

impl RoutedRows {
    /// For a phase that multiplies by no expert.
    pub fn unrouted(rows: usize) -> Self {
        Self { rows, experts: ExpertSet::default() }
    }
}

pub(super) struct Trainer {
    pub engine: Engine,
    /// For each [`Direction`]. They are chosen once, at the start.
    pub kernels: [ExpertKernel; 2],
}

impl Trainer {
    /// Starts a board for `graph`, whose experts are of type `ty`.
    pub fn start(
        options: &Options,
        graph: &Graph,
        ty: WeightType,
        max_rows: usize,
    ) -> Result<Self, Error> {
        let board = options.board_spec()?;
        let request = plan_request(options, &board, max_rows)?;
        let workload = Workload { graph, first_file: 0, max_positions: 1, is_draft: false };
        let planned = forebay_planner::plan(&[workload], &request)
            .map_err(|error| explain(error, request.outputs))?;
        let setup = engine_setup(options, &board, &[], Machines::default());
        let engine = Engine::start(planned, setup)?;
        let kernel = |strategy: MoeExpertStrategy, layout| {
            strategy.kernel(engine.device(), &[layout], [ty].into_iter())
        };
        let forward = kernel(options.expert_strategy, GemmLayout::Nt)?;
        let backward = kernel(options.expert_backward_strategy, GemmLayout::Nn)?;
        Ok(Self { engine, kernels: [forward, backward] })
    }

    pub fn check_rows(&self, rows: usize) -> Result<(), Error> {
        let max = self.engine.planned().plan.max_outputs() as usize;
        let too_many = || {
            Error::usage(format!(
                "the input has {rows} rows, and the board has room for {max}\nsplit it, or make room for more"
            ))
        };
        (rows <= max).then_some(()).ok_or_else(too_many)
    }

    pub fn run(
        &mut self,
        phase: ProgramId,
        direction: Direction,
        routed: RoutedRows,
    ) -> Result<(), Error> {
        let kernel = self.kernels[direction as usize];
        let input = PhaseInput::new(routed.rows as u32, routed.experts, kernel);
        Ok(self.engine.run_phase(phase, input)?)
    }

    /// Fills the first rows of a host value, which lies in the same place in every phase.
    pub fn write<T: Element>(&self, view: View, values: &[T]) {
        let mut wide = vec![0.0; view.width as usize];
        let rows = self.engine.value_rows(ProgramId::phase(0), view);
        for (row, values) in rows.zip(values.chunks_exact(wide.len())) {
            T::widen(values, &mut wide);
            row.copy_in(bytemuck::cast_slice(&wide));
        }
    }

    /// The first rows of an output of `phase`, which has just run.
    pub fn read<T: Element>(&self, phase: ProgramId, view: View, rows: usize) -> Vec<T> {
        let mut wide = vec![0.0; view.width as usize];
        let mut values = vec![T::zeroed(); rows * wide.len()];
        let rows = self.engine.value_rows(phase, view);
        for (row, values) in rows.zip(values.chunks_exact_mut(wide.len())) {
            row.copy_out(&mut wide);
            T::narrow(&wide, values);
        }
        values
    }

    pub fn write_weight<T: Pod>(&mut self, id: WeightId, values: &[T]) -> Result<(), Error> {
        let mut rest: &[u8] = bytemuck::cast_slice(values);
        for page in self.engine.weight_pages(id) {
            self.engine.write_state(page, &rest[..page.bytes])?;
            rest = &rest[page.bytes..];
        }
        Ok(())
    }

    pub fn zero_weight(&mut self, id: WeightId) -> Result<(), Error> {
        for page in self.engine.weight_pages(id) {
            self.engine.write_state(page, &vec![0; page.bytes])?;
        }
        Ok(())
    }

    pub fn read_weight<T: Pod>(&mut self, id: WeightId) -> Result<Vec<T>, Error> {
        let pages = self.engine.weight_pages(id);
        let mut values =
            vec![T::zeroed(); pages.iter().map(|page| page.bytes / size_of::<T>()).sum()];
        let mut rest: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        for page in pages {
            self.engine.read_state_into(page, &mut rest[..page.bytes])?;
            rest = &mut rest[page.bytes..];
        }
        Ok(values)
    }
}

/// Training takes the board, the cores and the caps from `options`. The rest are about models.
fn plan_request(
    options: &Options,
    board: &BoardSpec,
    max_rows: usize,
) -> Result<PlanRequest, Error> {
    let memory = options.memory.or_else(forebay_os::limits::free_memory);
    let options = Options {
        memory: Some(memory.unwrap_or(u64::MAX)),
        chips: None,
        residency: None,
        context: Some(1),
        chunk: None,
        ..options.clone()
    };
    let mut request = budget::for_rows(&options, board, max_rows)?;
    request.sram.get_or_insert(u64::from(request.cores) * MIB);
    Ok(request)
}

/// The planner's own messages name the flags of a command, which a caller of the library has not.
fn explain(error: PlanError, rows: u32) -> Error {
    match error {
        PlanError::DoesNotFit(shortfall) => {
            let tier = match shortfall.limit {
                Limit::Memory => "memory",
                Limit::Sram => "SRAM",
                Limit::Hbm => "HBM",
                Limit::HostCache => "host cache",
                Limit::Tables => "tables",
            };
            Cause::TooSmall {
                rows,
                tier,
                given: Size(shortfall.given),
                needs: Size(shortfall.smallest),
            }
            .into()
        }
        PlanError::TooLarge => {
            Error::usage("the board cannot number so many pages\ngive fewer or smaller experts")
        }
        error => Error::usage(format!("the board cannot run these shapes: {error}")),
    }
}
