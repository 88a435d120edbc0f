//! Adds the checkpoint's multi-token-prediction (MTP) head to a plan, or says why not.
//!
//! The model is planned alone first. The head then gets in only with the same context and residency,
//! so it neither changes an answer nor raises the smallest budget.

use std::path::Path;

use forebay_driver::device::BoardSpec;
use forebay_driver::engine::check_image;
use forebay_models::{MtpGraphs, describe_mtp};
use forebay_planner::graph::Graph;
use forebay_planner::{OptionalCapacity, PlanRequest, Planned, Workload};
use forebay_shared::plan::{ExecutionResidency, Plan, ProgramId};
use forebay_shared::program::Op;
use forebay_shared::size::{MIB, Size};

use super::model::Model;
use super::options::Options;
use super::preference::Routing;
use super::speculation::MAX_DRAFT_TOKENS;
use super::{context, kv_type, ulimit};
use crate::error::Error;
use crate::scheduler::MAX_MTP_TOKENS;

/// For each tensor: its weight in a second graph of the model.
const TENSOR_BYTES: u64 = 64;

/// What has become of a checkpoint's head.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum MtpUse {
    /// It has none.
    Absent,
    Used,
    /// For this reason.
    Unused(String),
}

impl MtpUse {
    pub fn unused(model: &Model, reason: &str) -> Self {
        if model.description().has_mtp_head {
            Self::Unused(reason.to_owned())
        } else {
            Self::Absent
        }
    }

    pub fn why_unused(&self) -> Option<&str> {
        if let Self::Unused(reason) = self { Some(reason) } else { None }
    }
}

/// Replaces the model's plan and its budget with those that have the head too, if it may be used.
pub(super) fn add_head(
    model: &Model,
    options: &Options,
    board: &BoardSpec,
    budget: &mut PlanRequest,
    planned: &mut Planned,
) -> MtpUse {
    if !model.description().has_mtp_head {
        return MtpUse::Absent;
    }
    if let Some(reason) = objection(model, options, planned) {
        return MtpUse::unused(model, reason);
    }
    if options.plan.is_none() {
        match plan_with_head(model, options, board, budget, planned) {
            Ok(with_head) => (*budget, *planned) = with_head,
            Err(reason) => return MtpUse::Unused(reason),
        }
    }
    MtpUse::Used
}

/// The graphs that a saved plan was made of, if it has a head.
pub(super) fn graphs_of_saved(
    path: &Path,
    plan: &Plan,
    model: &Model,
    options: &Options,
) -> Result<Option<MtpGraphs>, Error> {
    if !has_head(plan) {
        return Ok(None);
    }
    if options.machines > 1 {
        return Err(Error::usage(format!(
            "{} has an MTP head, which MPI ranks cannot share\nmake it again with --no-mtp",
            path.display()
        )));
    }
    graphs(model)
}

/// The head lies in the model's own files, which is how the planner tells it from a draft model.
pub(super) fn workloads<'a>(model: &'a Model, graphs: &'a MtpGraphs) -> Vec<Workload<'a>> {
    let target = Workload { graph: &graphs.target, ..model.workload() };
    vec![target, Workload { graph: &graphs.head, is_draft: true, ..target }]
}

fn has_head(plan: &Plan) -> bool {
    plan.chips.iter().any(|chip| chip.plan.programs.len() > ProgramId::all(1).len())
}

fn objection(model: &Model, options: &Options, planned: &Planned) -> Option<&'static str> {
    let prefers_experts = model.routing().and_then(Routing::preference).is_some();
    let objections = [
        (!options.mtp, "--no-mtp turns it off"),
        (options.draft.is_some(), "--draft takes its place"),
        (!options.speculation, "--no-speculation turns it off"),
        (options.machines > 1, "its inputs do not reach other MPI ranks"),
        // The last layer would route every row, and so would prefer cached experts too.
        (prefers_experts, "with --prefer-cached-experts it would change the answers"),
        (options.plan.is_some() && !has_head(&planned.plan), "the saved plan has none"),
    ];
    objections.into_iter().find(|(holds, _)| *holds).map(|(_, reason)| reason)
}

fn graphs(model: &Model) -> Result<Option<MtpGraphs>, Error> {
    let Some(mut graphs) = describe_mtp(model.checkpoint())? else { return Ok(None) };
    for graph in [&mut graphs.target, &mut graphs.head] {
        kv_type::set(graph, model.name(), model.kv_type())?;
    }
    Ok(Some(graphs))
}

fn plan_with_head(
    model: &Model,
    options: &Options,
    board: &BoardSpec,
    budget: &PlanRequest,
    alone: &Planned,
) -> Result<(PlanRequest, Planned), String> {
    let graphs = graphs(model).map_err(first_line)?.ok_or("the checkpoint has none")?;
    let pinned = dense_bytes(&graphs.head);
    if pinned > budget.memory / 2 {
        let pinned = Size(pinned);
        return Err(format!("with the LM head it pins {pinned}, over half of the memory"));
    }
    let request = request_with_head(model, budget, alone);
    let planned = forebay_planner::plan(&workloads(model, &graphs), &request);
    let planned = planned.or(Err("it does not fit beside the model"))?;
    if let Some(loss) = loss(alone, &planned, options) {
        return Err(loss.to_owned());
    }
    match board.description() {
        Some(file) => check_image(&board.name(), &file.image, &planned).map_err(first_line)?,
        None if !board.is_native() => return Err("the board's image is not described".to_owned()),
        None if ulimit::tighter_caps(&request, &planned).is_some() => {
            return Err("it does not fit within the ulimits".to_owned());
        }
        None => {}
    }
    Ok((request, planned))
}

/// The second line of an error is advice for a run that has failed.
fn first_line(error: impl ToString) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}

/// The matrices that every step reads.
fn dense_bytes(graph: &Graph) -> u64 {
    let bytes = |op: &Op| match op {
        Op::MatMul(op) => graph.weights[op.weight.index()].bytes(),
        _ => 0,
    };
    graph.ops.iter().map(bytes).sum()
}

/// The head's draft tokens have their rows for certain, also while weights are resident.
fn request_with_head(model: &Model, budget: &PlanRequest, alone: &Planned) -> PlanRequest {
    let draft_rows = budget.sequences.clamp(MAX_MTP_TOKENS as u32, MAX_DRAFT_TOKENS);
    let outputs = budget.outputs.max(budget.sequences + draft_rows);
    let added = outputs - budget.outputs;
    let optional = OptionalCapacity {
        outputs: budget.optional.outputs.saturating_sub(added),
        spare_outputs: budget.optional.spare_outputs.saturating_sub(added),
        ..budget.optional
    };
    let mut host = budget.host;
    host.processes += TENSOR_BYTES * model.checkpoint().tensors().count() as u64;
    PlanRequest { context: Some(alone.context), outputs, optional, host, ..budget.clone() }
}

/// What the model would give up for its head, if that is too much. The cost model can stop the
/// drafting, but it cannot give memory back.
fn loss(alone: &Planned, with_head: &Planned, options: &Options) -> Option<&'static str> {
    let mode = |planned: &Planned| planned.plan.residency.mode;
    let spills = |planned: &Planned| planned.plan.chips.iter().any(|it| it.pages.spill_bytes > 0);
    let starts_to_spill = spills(with_head) && !spills(alone);
    let is_resident = mode(alone) == ExecutionResidency::FullyResident;
    // With its context given, the planner would rather spill a KV cache than stream weights.
    let spills_beside_resident =
        starts_to_spill && mode(with_head) == ExecutionResidency::FullyResident;
    let max_streamed = alone.traffic.on_disk + alone.traffic.on_disk / 4 + MIB;
    let has_short_chunks = with_head.chunk < alone.chunk - alone.chunk / 4;
    let losses = [
        (mode(with_head) > mode(alone), "beside it the model's weights would have to stream"),
        (
            with_head.traffic.on_disk > max_streamed,
            "beside it a step would read over a quarter more",
        ),
        (
            spills_beside_resident || (starts_to_spill && context::lacks_disk(with_head, options)),
            "beside it the KV cache would have to spill",
        ),
        (has_short_chunks && !is_resident, "beside it prefill would read the weights more often"),
    ];
    losses.into_iter().find(|(holds, _)| *holds).map(|(_, loss)| loss)
}
