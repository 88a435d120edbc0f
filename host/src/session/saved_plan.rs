//! Loads a plan file, and checks it against the checkpoint, the board and the options of this run.

use std::path::Path;

use forebay_driver::device::BoardSpec;
use forebay_os::limits;
use forebay_planner::graph::Preference;
use forebay_planner::plan_file::{self, Origin, PlanFileErrorKind};
use forebay_planner::{PlanRequest, Planned};
use forebay_shared::plan::{Fingerprint, Plan};
use forebay_shared::verify;

use super::model::Model;
use super::options::Options;
use super::preference::{self, Routing};
use super::{budget, mtp};
use crate::error::Error;

pub(super) fn restore(
    path: &Path,
    model: &Model,
    options: &Options,
    board: &BoardSpec,
) -> Result<(PlanRequest, Planned), Error> {
    let refuse = |reason: PlanFileErrorKind| Error::from(reason.at(path));
    let (plan, origin) = plan_file::read(path)?;
    let origin = origin.ok_or_else(|| refuse(PlanFileErrorKind::NoOrigin))?;
    let checkpoint = model.checkpoint().fingerprint(origin.checkpoint.weights.is_some())?;
    check_origin(&origin, checkpoint, board).map_err(refuse)?;
    check_choices(&plan, &origin, options).map_err(refuse)?;
    check_routing(&plan, model).map_err(refuse)?;

    let as_planned = Options {
        chips: Some(plan.manifest.chips / options.machines),
        cores: Some(plan.cores_per_chip()),
        memory: Some(origin.memory_bytes),
        ..options.clone()
    };
    let mut request = budget::for_model(model, &as_planned, board)?;
    let mut plan = plan.into_inner();
    // This session may keep more beside the plan than its maker did, such as a whole tokenizer.
    let host = request.host;
    let excess = (host.processes + host.tokenizer).saturating_sub(origin.unplaced_bytes);
    let needs =
        origin.memory_bytes.saturating_add(excess).max(host.processes + host.tokenizer_peak);
    plan.residency.host_bytes = plan.residency.host_bytes.saturating_add(excess);
    check_caps(&plan, needs, host.processes, options, board).map_err(refuse)?;

    request.sequences = plan.max_sequences();
    request.outputs = plan.max_outputs();
    request.memory = needs;
    request.residency = Some(plan.residency.mode);
    let plan = verify::plan(plan).map_err(|error| refuse(error.into()))?;
    let with_head = mtp::graphs_of_saved(path, &plan, model, options)?;
    let workloads =
        with_head.as_ref().map_or(vec![model.workload()], |it| mtp::workloads(model, it));
    let planned = forebay_planner::adopt(&workloads, plan, origin.context);
    Ok((request, planned.ok_or_else(|| refuse(PlanFileErrorKind::OtherProgram))?))
}

fn check_origin(
    origin: &Origin,
    checkpoint: Fingerprint,
    board: &BoardSpec,
) -> Result<(), PlanFileErrorKind> {
    if origin.checkpoint != checkpoint {
        let what =
            if origin.checkpoint.headers == checkpoint.headers { "weights" } else { "tensors" };
        return Err(PlanFileErrorKind::OtherCheckpoint { model: origin.model.clone(), what });
    }
    if origin.board != board.name() {
        return Err(PlanFileErrorKind::OtherBoard {
            made_for: origin.board.clone(),
            board: board.name(),
        });
    }
    Ok(())
}

/// Each option that was given must agree with the plan.
fn check_choices(plan: &Plan, origin: &Origin, options: &Options) -> Result<(), PlanFileErrorKind> {
    fn same<T: PartialEq + ToString>(
        flag: &'static str,
        given: Option<T>,
        made_with: T,
    ) -> Result<(), PlanFileErrorKind> {
        match given {
            Some(given) if given != made_with => {
                Err(PlanFileErrorKind::OtherFlag { flag, made_with: made_with.to_string() })
            }
            _ => Ok(()),
        }
    }
    if options.draft.is_some() {
        return Err(PlanFileErrorKind::NoDraft);
    }
    // It changes the answers, so a plan does not choose it.
    if options.kv_type != plan.kv_type() {
        return Err(PlanFileErrorKind::OtherKvType(plan.kv_type()));
    }
    let sequences = plan.max_sequences();
    if options.sequences > sequences {
        return Err(PlanFileErrorKind::FewerSequences(sequences));
    }
    let chips = options.chips.or((options.machines > 1).then_some(1));
    same(
        "--chips",
        chips.map(|chips| chips.saturating_mul(options.machines)),
        plan.manifest.chips,
    )?;
    same("--cores", options.cores, plan.cores_per_chip())?;
    same("--context", options.context, origin.context)?;
    same("--residency", options.residency, plan.residency.mode)
}

/// A plan that changes the answers is followed only where the options ask for the same change.
fn check_routing(plan: &Plan, model: &Model) -> Result<(), PlanFileErrorKind> {
    let flag = "--prefer-cached-experts";
    match preference::of_plan(plan) {
        planned if planned == model.routing().and_then(Routing::preference) => Ok(()),
        None => Err(PlanFileErrorKind::OtherFlag { flag, made_with: "off".to_owned() }),
        Some(Preference { strength, capacity }) => Err(PlanFileErrorKind::OtherRouting(format!(
            "{flag} {strength} --assume-cached-experts {capacity}"
        ))),
    }
}

/// `needs` is the memory for everything, of which `taken` may be in use already.
fn check_caps(
    plan: &Plan,
    needs: u64,
    taken: u64,
    options: &Options,
    board: &BoardSpec,
) -> Result<(), PlanFileErrorKind> {
    let free = limits::free_memory().filter(|_| options.memory.is_none()).map(|free| free + taken);
    let host_cache = plan.chips.iter().map(|chip| chip.pages.host_cache_bytes).sum();
    let tables = plan.chips.iter().map(|chip| forebay_planner::table_bytes(&chip.plan)).max();
    let [sram, hbm] = board.within_banks([None, None]);
    let caps = [
        ("--memory", options.memory, needs),
        ("the free memory", free, needs),
        ("--sram", options.sram, plan.residency.sram_bytes),
        ("--hbm", options.hbm, plan.residency.hbm_bytes),
        ("--host-cache", options.host_cache, host_cache),
        ("the board's sram_bytes", sram, plan.residency.sram_bytes),
        ("the board's hbm_bytes", hbm, plan.residency.hbm_bytes),
        ("the board's table_bytes", board.memory().table_bytes, tables.unwrap_or(0)),
    ];
    caps.into_iter().try_for_each(|(cap, has, needs)| match has {
        Some(has) if has < needs => Err(PlanFileErrorKind::DoesNotFit { cap, needs, has }),
        _ => Ok(()),
    })
}
