//! A plan as JSON, with each tensor's name in place of its number.

use std::collections::BTreeMap;

use forebay_planner::{Block, TokenCost, lower_bound};
use forebay_shared::description::ImageContents;
use forebay_shared::plan::{MemoryPlan, Placement, Plan, Tier, TpManifest};
use serde_json::{Value, json};

use super::board::BoardReport;
use super::cycles::Cycles;
use super::engine::PlannedEngine;
use super::report::{Report, tensor_name};
use super::speed::Machine;
use super::table::Usage;
use crate::cli::engine::add_json;
use crate::cli::json_object::JsonObject;

pub(super) fn report<'a>(report: &Report<'a>) -> JsonObject<'a> {
    let Report { model, board, request, planned, asked, engine, smallest_memory, forecast, .. } =
        report;
    let moved = |TokenCost { banks: [sram, hbm], host, disk, .. }| json!({"sram": sram, "hbm": hbm, "host": host, "disk": disk});
    let cycles = |at: usize| {
        let Cycles { total, by_operation, .. } = &forecast.cycles.as_ref()?[at];
        let operations = by_operation.iter().map(|(&name, cycles)| (name, cycles.round() as u64));
        Some(json!({"total": total.round() as u64, "operations": operations.collect::<Value>()}))
    };
    let rated = if let Machine::Rated(board) = &forecast.machine { Some(board) } else { None };
    let prefill = rated.zip(forecast.cycles.as_ref()).map(|(board, [.., prefill])| {
        let tokens = planned.chunk.min(planned.context);
        json!({
            "tokens": tokens,
            "predicted_cycles": cycles(2),
            "predicted_tokens_per_second": f64::from(tokens) * board.cycles_per_second / prefill.total,
            "bound_by": prefill.bound_by,
        })
    });
    let [first, full] = [0, 1].map(|at| {
        let speed = forecast.speeds.map(|speeds| speeds[at]);
        json!({
            "bytes_per_token": moved(forecast.costs[at]),
            "operations_per_token": forecast.costs[at].operations,
            "collective_bytes_per_token": forecast.costs[at].exchanged,
            "predicted_tokens_per_second": speed.map(|speed| speed.tokens_per_second),
            "predicted_cycles": cycles(at),
            "bound_by": speed.map(|speed| speed.bound_by),
        })
    });
    let cores =
        if let Machine::Native { cores, .. } = forecast.machine { Some(cores) } else { None };
    let mut whole = json!({
        "model": model,
        "board": board,
        "memory_bytes": request.memory,
        "smallest_memory_bytes": smallest_memory,
        "context": planned.context,
        "chunk": planned.chunk,
        "context_full": full,
        "prefill": prefill,
        "cycles_per_second": rated.map(|board| board.cycles_per_second),
        "board_memory": asked.as_ref().map(BoardReport::json),
        "assumptions": report.assumptions(),
        "cores_bytes_per_second": cores,
        "disk_bytes_per_second": forecast.machine.disk(),
    });
    match engine {
        PlannedEngine::Engine { report, share, .. } => add_json(&mut whole, Some(report), *share),
        _ => add_json(&mut whole, None, 0.0),
    }
    if matches!(engine, PlannedEngine::Unknown) {
        whole["engine"] = Value::Null;
        whole["engine_share"] = Value::Null;
    }
    let mut object = plan(&planned.plan);
    object.extend(whole);
    object.extend(first);
    object
}

pub(super) fn plan(plan: &Plan) -> JsonObject<'_> {
    let image = ImageContents::of(plan);
    let mut whole = JsonObject::from(json!({
        "kv_type": plan.kv_type().name(),
        "image": {"weight_types": image.weight_type_names(), "operations": image.operation_names()},
    }));
    whole.set_object("residency", residency(plan));
    whole.set_object("manifest", manifest(plan));
    match plan.memory.iter().max_by_key(|program| program.peak_memory_bytes) {
        Some(largest) => whole.set_object("memory", memory(plan, largest)),
        None => whole.set("memory", Value::Null),
    }

    let mut programs = plan.memory.iter();
    let chips = plan.chips.iter().map(|chip| {
        let programs = chip.plan.programs.iter().zip(&mut programs).map(|(header, program)| {
            json!({
                "step_rows": header.step_rows,
                "max_live_tensors": program.max_live_tensors,
                "peak_memory_bytes": program.peak_memory_bytes,
                "lower_bound_bytes": program.lower_bound_bytes,
                "live_bytes": {"sram": max_live(program, Tier::Sram), "hbm": max_live(program, Tier::Hbm)},
            })
        });
        json!({"cores": chip.plan.cores, "bytes": usage(&Usage::of(chip)), "programs": programs.collect::<Value>()})
    });
    whole.set("chips", chips.collect::<Value>());
    whole
}

fn residency(plan: &Plan) -> JsonObject<'_> {
    let residency = &plan.residency;
    let mut whole = JsonObject::from(json!({
        "mode": residency.mode,
        "sram_bytes": residency.sram_bytes,
        "hbm_bytes": residency.hbm_bytes,
        "host_bytes": residency.host_bytes,
        "reserve": residency.reserve,
    }));
    for (name, parts) in [
        ("placed", &residency.placed),
        ("off_chip", &residency.off_chip),
        ("in_sram", &residency.in_sram),
    ] {
        whole.set_list(name, parts.iter().map(|part| placement(plan, part)));
    }
    whole
}

fn usage(usage: &Usage) -> Value {
    let by_tier = |[sram, hbm, host, disk]: [u64; 4]| json!({"sram": sram, "hbm": hbm, "host": host, "disk": disk});
    json!({
        "weights": by_tier(usage.weights),
        "expert_cache": by_tier(usage.expert_cache),
        "kv_cache_and_recurrent_state": by_tier(usage.state),
        "buffers": by_tier(usage.buffers),
        "scratch": by_tier(usage.scratch),
        "frames_and_padding": by_tier(usage.frames),
        "total": by_tier(usage.total),
        // A deprecated alias.
        "carried_state": by_tier(usage.state),
    })
}

/// The lower bound of one tier, given the buffers that it holds.
fn max_live(program: &MemoryPlan, tier: Tier) -> u64 {
    let buffers = program.buffers.iter().filter(|buffer| buffer.tier == tier);
    let blocks = buffers
        .map(|it| Block { live_range: it.first_op..it.last_op.saturating_add(1), bytes: it.bytes });
    lower_bound(&blocks.collect::<Vec<_>>()).1
}

fn memory<'a>(plan: &'a Plan, program: &'a MemoryPlan) -> JsonObject<'a> {
    let mut whole = JsonObject::from(json!({
        "max_live_tensors": program.max_live_tensors,
        "peak_memory_bytes": program.peak_memory_bytes,
        "lower_bound_bytes": program.lower_bound_bytes,
    }));
    whole.set("reuse_opportunities", &program.reuse_opportunities);
    let buffers = program.buffers.iter().map(|buffer| {
        let mut named = json!(buffer);
        named["name"] = tensor_name(plan, buffer.name).into();
        named
    });
    whole.set_list("buffers", buffers);
    whole
}

fn placement(plan: &Plan, part: &Placement) -> Value {
    let mut whole = json!(part);
    whole["tensor"] = tensor_name(plan, part.tensor).into();
    whole["programs"] = (0..u32::BITS).filter(|bit| part.programs >> bit & 1 == 1).collect();
    whole
}

fn manifest(plan: &Plan) -> JsonObject<'_> {
    let TpManifest { chips, chip_of, slices, collectives, .. } = &plan.manifest;
    let chip_of = chip_of.iter().map(|(&id, chip)| (tensor_name(plan, id), chip));
    let slices = slices.iter().map(|slice| {
        let mut named = json!(slice);
        named["tensor"] = tensor_name(plan, slice.tensor).into();
        named["source"] = tensor_name(plan, slice.source).into();
        named
    });
    let collectives = collectives.iter().map(|collective| {
        let mut named = json!(collective);
        named["result"] = tensor_name(plan, collective.result).into();
        named["partials"] = collective.partials.iter().map(|&id| tensor_name(plan, id)).collect();
        named
    });
    let mut whole = JsonObject::default();
    whole.set("chips", chips);
    whole.set("chip_of", BTreeMap::from_iter(chip_of));
    whole.set_list("slices", slices);
    whole.set_list("collectives", collectives);
    whole
}
