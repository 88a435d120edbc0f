//! A plan as JSON, with each tensor's name in place of its number.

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

pub(super) fn report(report: &Report<'_>) -> Value {
    let Report { model, board, request, planned, asked, engine, smallest_memory, forecast } =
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
    for part in [first, plan(&planned.plan)] {
        if let (Value::Object(whole), Value::Object(part)) = (&mut whole, part) {
            whole.extend(part);
        }
    }
    whole
}

pub(super) fn plan(plan: &Plan) -> Value {
    let residency = &plan.residency;
    let parts =
        |parts: &[Placement]| parts.iter().map(|part| placement(plan, part)).collect::<Value>();
    let mut whole = json!({"residency": {
        "mode": residency.mode,
        "sram_bytes": residency.sram_bytes,
        "hbm_bytes": residency.hbm_bytes,
        "host_bytes": residency.host_bytes,
        "reserve": residency.reserve,
    }});
    // Assigned, because `json!` would copy them.
    whole["residency"]["placed"] = parts(&residency.placed);
    whole["residency"]["off_chip"] = parts(&residency.off_chip);
    whole["residency"]["in_sram"] = parts(&residency.in_sram);
    whole["kv_type"] = json!(plan.kv_type().name());
    let image = ImageContents::of(plan);
    whole["image"] =
        json!({"weight_types": image.weight_type_names(), "operations": image.operation_names()});
    whole["manifest"] = manifest(plan, &plan.manifest);
    let largest = plan.memory.iter().max_by_key(|program| program.peak_memory_bytes);
    whole["memory"] = largest.map_or(Value::Null, |program| memory(plan, program));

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
    whole["chips"] = chips.collect();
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

fn memory(plan: &Plan, program: &MemoryPlan) -> Value {
    let mut whole = json!(program);
    for (index, buffer) in program.buffers.iter().enumerate() {
        whole["buffers"][index]["name"] = tensor_name(plan, buffer.name).into();
    }
    whole
}

fn placement(plan: &Plan, part: &Placement) -> Value {
    let mut whole = json!(part);
    whole["tensor"] = tensor_name(plan, part.tensor).into();
    whole["programs"] = (0..u32::BITS).filter(|bit| part.programs >> bit & 1 == 1).collect();
    whole
}

fn manifest(plan: &Plan, manifest: &TpManifest) -> Value {
    let mut whole = json!(manifest);
    whole["chip_of"] =
        manifest.chip_of.iter().map(|(&id, &chip)| (tensor_name(plan, id), chip)).collect();
    for (index, slice) in manifest.slices.iter().enumerate() {
        whole["slices"][index]["tensor"] = tensor_name(plan, slice.tensor).into();
        whole["slices"][index]["source"] = tensor_name(plan, slice.source).into();
    }
    for (index, collective) in manifest.collectives.iter().enumerate() {
        whole["collectives"][index]["result"] = tensor_name(plan, collective.result).into();
        whole["collectives"][index]["partials"] =
            collective.partials.iter().map(|&id| tensor_name(plan, id)).collect();
    }
    whole
}
