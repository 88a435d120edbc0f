//! Chooses the plan that a session follows.

use forebay_driver::device::BoardSpec;
use forebay_planner::{PlanRequest, Planned};

use super::model::Model;
use super::model_set::ModelSet;
use super::options::Options;
use super::{budget, saved_plan};
use crate::error::Error;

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
