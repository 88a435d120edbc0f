//! Chooses the plan that a session follows, and the matrix engine that it is made for.

use forebay_driver::device::BoardSpec;
use forebay_planner::{PlanRequest, Planned};

use super::model::Model;
use super::model_set::ModelSet;
use super::mtp::{self, MtpUse};
use super::options::Options;
use super::{budget, context, gpu, saved_plan, ulimit};
use crate::error::Error;

/// A plan, with the board that it is for.
pub(crate) struct Prepared {
    pub board: BoardSpec,
    pub budget: PlanRequest,
    /// The same without an MTP head, which a smaller budget would leave out.
    #[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "only `forebay plan` reads it"))]
    pub model_budget: PlanRequest,
    pub planned: Planned,
    /// The cap on the weights in each chip's matrix engine.
    pub engine_memory: Option<u64>,
    /// Why `--engine auto` did not take a GPU that it tried.
    pub why_no_gpu: Option<String>,
    pub mtp: MtpUse,
}

/// As [`make_or_restore`], and lets `--engine auto` take a GPU if the weights are there to time it.
/// An MTP head comes last, so that it decides nothing else.
pub(crate) fn prepare(
    model: &Model,
    options: &Options,
    mut board: BoardSpec,
    has_weights: bool,
) -> Result<Prepared, Error> {
    let (mut budget, mut planned) = make_or_restore(model, options, &board)?;
    let picked =
        if has_weights { gpu::pick(model, options, &board, &budget, &planned) } else { Ok(None) };
    let mut why_no_gpu = picked.as_ref().err().cloned();
    if let Ok(Some(gpu)) = picked {
        let with_gpu = board.clone().with_gpu(gpu);
        let same_budget = options.clone().memory(budget.memory);
        match make_or_restore(model, &same_budget, &with_gpu) {
            Ok(beside_driver) => {
                (budget, planned) = beside_driver;
                board = with_gpu;
            }
            Err(_) => why_no_gpu = Some("the model does not fit beside its driver".into()),
        }
    }
    let model_budget = budget.clone();
    let mtp = mtp::add_head(model, options, &board, &mut budget, &mut planned);
    let engine_memory =
        gpu::memory_cap(&model.description().graph, options, &board, &budget, &planned);
    Ok(Prepared { board, budget, model_budget, planned, engine_memory, why_no_gpu, mtp })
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
    context::grown(options, model.description().max_positions, |context| {
        make(model, options, board, PlanRequest { context, ..budget.clone() })
    })
}

fn make(
    model: &Model,
    options: &Options,
    board: &BoardSpec,
    mut budget: PlanRequest,
) -> Result<(PlanRequest, Planned), Error> {
    // Each round lowers a cap, until the plan fits or the planner refuses.
    loop {
        let planned = ModelSet::new(model, options).plan(&budget)?;
        match ulimit::tighter_caps(&budget, &planned).filter(|_| board.is_native()) {
            Some(tighter) => budget = tighter,
            None => return Ok((budget, planned)),
        }
    }
}
