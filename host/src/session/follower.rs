//! A machine that runs its share of another's plan.

use forebay_driver::engine::{self, Machines, PlanBroadcast};
use forebay_planner::{self, Planned};
use forebay_shared::plan::{Fingerprint, Plan};
use forebay_shared::verify;

use super::{Model, Options};
use crate::error::Error;

pub(super) fn plan_broadcast(
    model: &Model,
    options: &Options,
    planned: &Planned,
) -> Result<PlanBroadcast, Error> {
    let checkpoints = fingerprints(model, options)?;
    Ok(PlanBroadcast { plan: planned.plan.encode(), context: planned.context, checkpoints })
}

/// Returns when the leader is done.
pub(crate) fn run_follower(
    model: &Model,
    options: &Options,
    mut machines: Machines,
) -> Result<(), Error> {
    let Some(plan_broadcast) = machines.receive_plan()? else { return Ok(()) };
    let prepare = || {
        let board = options.board_spec()?;
        let is_same = plan_broadcast.checkpoints == fingerprints(model, options)?;
        let plan = Plan::decode(&plan_broadcast.plan).ok().and_then(|plan| verify::plan(plan).ok());
        let adopt =
            |plan| forebay_planner::adopt(&model.workloads(options), plan, plan_broadcast.context);
        let planned = plan.filter(|_| is_same).and_then(adopt).ok_or_else(|| {
            Error::usage(format!(
                "{} is another checkpoint here than on rank 0\ngive every rank the same files",
                model.name()
            ))
        })?;
        Ok::<_, Error>((board, planned))
    };
    let (board, planned) = prepare().inspect_err(|error| machines.abort(error))?;
    drop(plan_broadcast);
    let files = model.files(options);
    let setup = super::setup(options, &board, &files, machines);
    Ok(engine::run_follower(planned, setup)?)
}

fn fingerprints(model: &Model, options: &Options) -> Result<Vec<Fingerprint>, Error> {
    model.with_draft(options).map(|model| Ok(model.checkpoint().fingerprint(true)?)).collect()
}
