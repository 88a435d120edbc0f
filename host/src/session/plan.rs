//! Chooses the plan that a session follows, and the matrix engine that it is made for.

use forebay_driver::device::BoardSpec;
use forebay_planner::{PlanRequest, Planned};

use super::model::Model;
use super::model_set::ModelSet;
use super::options::Options;
use super::{budget, gpu, saved_plan};
use crate::error::Error;

/// A plan, with the board that it is for.
pub(crate) struct Prepared {
    pub board: BoardSpec,
    pub budget: PlanRequest,
    pub planned: Planned,
    /// The cap on the weights in each chip's matrix engine.
    pub engine_memory: Option<u64>,
}

/// As [`make_or_restore`], and lets `--engine auto` take a GPU if the weights are there to time it.
pub(crate) fn prepare(
    model: &Model,
    options: &Options,
    mut board: BoardSpec,
    has_weights: bool,
) -> Result<Prepared, Error> {
    let (mut budget, mut planned) = make_or_restore(model, options, &board)?;
    if has_weights && let Some(gpu) = gpu::pick(model, options, &board, &budget, &planned) {
        let with_gpu = board.clone().with_gpu(gpu);
        let same_budget = options.clone().memory(budget.memory);
        // What does not fit beside the GPU's driver stays on the cores.
        if let Ok(beside_driver) = make_or_restore(model, &same_budget, &with_gpu) {
            (budget, planned) = beside_driver;
            board = with_gpu;
        }
    }
    let engine_memory = gpu::memory_cap(model, options, &board, &budget, &planned);
    Ok(Prepared { board, budget, planned, engine_memory })
}

/// The saved plan that the options name, or else a new one, with the budget that it is made within.
pub(crate) fn make_or_restore(
    model: &Model,
    options: &Options,
    board: &BoardSpec,
) -> Result<(PlanRequest, Planned), Error> {
    if let Some(path) = &options.plan {
        return saved_plan::restore(path, model, options, board);
    }
    let budget = budget::for_model(model, options, board)?;
    let planned = ModelSet::new(model, options).plan(&budget)?;
    Ok((budget, planned))
}
