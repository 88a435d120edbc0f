//! The matrix engine that a run would use, and what the plan would give it.

use forebay_driver::device::{BoardSpec, Device, EngineChoice};
use forebay_driver::engine::{EngineError, Machines};
use forebay_planner::Planned;

use crate::cli::engine::EngineReport;
use crate::session::engine_setup;
use crate::{Error, Options};

pub(super) enum PlannedEngine {
    Cores,
    /// The board could not be asked.
    Unknown,
    Engine {
        report: Box<EngineReport>,
        /// Of the multiply-adds of a full prefill chunk.
        share: f64,
    },
}

impl PlannedEngine {
    /// Boots a board that is not native, since only its firmware knows its engine.
    pub fn on(board: &BoardSpec, options: &Options, planned: &Planned) -> Result<Self, Error> {
        let engine = match (board.gpu(), board.engine()) {
            (Some(gpu), _) => Some(gpu.capabilities),
            (None, EngineChoice::Cpu) => None,
            (None, EngineChoice::Auto) if board.is_native() => None,
            (None, choice) => match Device::idle(board, 1, 0, 0) {
                Ok(device) => device.matrix_engine().copied(),
                Err(_) if *choice == EngineChoice::Auto => return Ok(Self::Unknown),
                Err(error) => return Err(error.into()),
            },
        };
        let setup = engine_setup(options, board, &[], Machines::default());
        let Some(request) = engine.map(|engine| setup.engine_request(engine)) else {
            return Ok(Self::Cores);
        };
        let (plan, assignment) = forebay_planner::assign(planned.plan.clone(), Some(&request))
            .map_err(EngineError::Unsound)?;
        Ok(assignment.map_or(Self::Cores, |assignment| Self::Engine {
            report: Box::new(EngineReport { assignment, gpu: board.gpu().cloned() }),
            share: forebay_planner::predicted_engine_share(&plan, request.engine.min_rows),
        }))
    }
}
