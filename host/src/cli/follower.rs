//! `forebay run` on an MPI rank other than 0: it receives rank 0's plan, verifies it, and runs its
//! own tensor-parallel shards.

use forebay_driver::engine::{self, Machines};
use forebay_shared::plan::Plan;
use forebay_shared::verify;

use crate::session::model_set::ModelSet;
use crate::session::preference::{self, Routing};
use crate::session::{engine_setup, kv_type};
use crate::{Error, Model, Options};

/// Returns when rank 0 is done.
pub(super) fn run(model: &Model, options: &Options, mut machines: Machines) -> Result<(), Error> {
    let Some(broadcast) = machines.receive_plan()? else { return Ok(()) };
    let plan = Plan::decode(&broadcast.plan).ok().and_then(|plan| verify::plan(plan).ok());
    // Rank 0 has sized the model of the expert cache, by its own memory.
    let routing = plan.as_ref().and_then(|plan| preference::of_plan(plan)).map(Routing::Preferring);
    let model = &routing.map_or_else(|| model.clone(), |routing| model.with_routing(routing));
    let kv_typed = kv_type::apply(model, options);
    let (model, options) = &kv_typed.inspect_err(|error| machines.abort(error))?;
    let models = ModelSet::new(model, options);
    let prepare = || {
        let board = options.board_spec()?;
        let is_same = broadcast.checkpoints == models.fingerprints()?;
        if let Some(ty) = plan.as_ref().map(|plan| plan.kv_type())
            && ty != options.kv_type
        {
            return Err(Error::usage(format!(
                "rank 0 has --kv-type {ty}\ngive every rank the same"
            )));
        }
        let adopt = |plan| forebay_planner::adopt(&models.workloads(), plan, broadcast.context);
        let planned = plan.filter(|_| is_same).and_then(adopt).ok_or_else(|| {
            Error::usage(format!(
                "{} is another checkpoint here than on rank 0\ngive every rank the same files",
                model.name()
            ))
        })?;
        Ok::<_, Error>((board, planned))
    };
    let (board, planned) = prepare().inspect_err(|error| machines.abort(error))?;
    drop(broadcast);
    let files = models.files();
    let setup = engine_setup(options, &board, &files, machines);
    Ok(engine::run_follower(planned, setup)?)
}
