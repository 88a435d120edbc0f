//! The matrix engine that a run would use, and what the plan would give it.

use forebay_driver::device::{BoardSpec, Device, EngineChoice};
use forebay_driver::engine::{EngineError, Machines};
use forebay_planner::{EngineRequest, Planned};
use forebay_shared::device::{EngineCapabilities, GemmLayout, WeightTypes};

use super::board::BoardReport;
use crate::cli::engine::EngineReport;
use crate::session::engine_setup;
use crate::{Error, Options};

pub(super) enum PlannedEngine {
    Cores,
    /// The board could not be asked, and its description states no rate of an engine.
    Unknown,
    Engine {
        report: Box<EngineReport>,
        request: Box<EngineRequest>,
        /// Of the multiply-adds of a full prefill chunk.
        share: f64,
    },
}

impl PlannedEngine {
    /// `asked` is that of any board but the native one.
    pub fn on(
        board: &BoardSpec,
        asked: Option<&BoardReport>,
        options: &Options,
        planned: &Planned,
    ) -> Result<Self, Error> {
        let rates = board.description().and_then(|file| file.rates);
        let engine = match (asked.map(|it| &it.answer), rates) {
            _ if *board.engine() == EngineChoice::Cpu => None,
            (None, _) => match (board.gpu(), board.engine()) {
                (Some(gpu), _) => Some(gpu.capabilities),
                (None, EngineChoice::Auto) => None,
                (None, _) => Device::idle(board, 1, 0, 0)?.matrix_engine().copied(),
            },
            (Some(Ok(answer)), _) => answer.engine,
            (Some(Err(_)), Some(rates)) => rates.engine_multiply_adds_per_cycle.map(|_| assumed()),
            (Some(Err(_)), None) => return Ok(Self::Unknown),
        };
        let setup = engine_setup(options, board, &[], Machines::default());
        let Some(request) = engine.map(|engine| setup.engine_request(engine)) else {
            return Ok(Self::Cores);
        };
        let (plan, assignment) = forebay_planner::assign(planned.plan.clone(), Some(&request))
            .map_err(EngineError::Unsound)?;
        Ok(assignment.map_or(Self::Cores, |assignment| Self::Engine {
            report: Box::new(EngineReport { assignment, gpu: board.gpu().cloned() }),
            request: Box::new(request),
            share: forebay_planner::predicted_engine_share(&plan, request.engine.min_rows),
        }))
    }

    pub fn request(&self) -> Option<EngineRequest> {
        if let Self::Engine { request, .. } = self { Some(**request) } else { None }
    }
}

/// An engine that takes every GEMM, and that every core can drive.
fn assumed() -> EngineCapabilities {
    let mut engine = EngineCapabilities::new("assumed");
    engine.queues = u32::MAX;
    GemmLayout::ALL.iter().fold(engine, |engine, &it| engine.with_types(it, WeightTypes::ALL))
}
