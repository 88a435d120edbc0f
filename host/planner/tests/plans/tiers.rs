//! What gets the fast tiers when they are scarce.

use forebay_planner::graph::{Epilogue, Function, Graph};
use forebay_planner::{PlanRequest, plan};
use forebay_shared::plan::{ExecutionResidency, Placement, Plan, Role, Tier};
use forebay_shared::size::{KIB, MIB};
use forebay_shared::weight::WeightType;

use super::graphs::TestGraph;
use super::{request, workload};

fn plan_of(graph: &Graph, request: PlanRequest) -> Plan {
    plan(&[workload(graph)], &request).unwrap().plan.into_inner()
}

fn bytes_where(plan: &Plan, wanted: impl Fn(&Placement) -> bool) -> u64 {
    plan.residency.placements().filter(|part| wanted(part)).map(|part| part.bytes).sum()
}

/// Layers of 256 KiB of weights each.
fn stack(layers: u32) -> Graph {
    let mut test_graph = TestGraph::default();
    let mut hidden = test_graph.embed(256);
    for _ in 0..layers {
        hidden = test_graph.linear("hidden", hidden, WeightType::F32, 256);
        hidden = test_graph.attend(hidden, None);
    }
    test_graph.finish(hidden)
}

#[test]
fn a_model_that_fits_in_sram_stays_there() {
    // Scratch of the usual size would leave a quarter of the 2 MiB.
    let plan = plan_of(&stack(3), request());
    assert_eq!((plan.residency.hbm_bytes, plan.residency.off_chip.len()), (0, 0));
    assert_eq!(plan.residency.on_chip(0).count(), plan.residency.placements().count());
}

#[test]
fn a_chip_without_hbm_streams_through_sram() {
    let tight =
        PlanRequest { sram: Some(512 * KIB), hbm: Some(0), host_cache: Some(0), ..request() };
    let plan = plan_of(&stack(16), tight);
    assert_eq!(
        (plan.residency.mode, plan.residency.hbm_bytes),
        (ExecutionResidency::DenseDiskStream, 0)
    );
    assert!(
        bytes_where(&plan, |part| part.role == Role::Weight && part.tier == Tier::Disk) > 4 * MIB
    );
}

#[test]
fn the_reserve_is_what_the_larger_program_takes() {
    let plan = plan_of(&stack(16), PlanRequest { sram: Some(16 * MIB), ..request() });
    let [decode, prefill] = [0, 1].map(|program| plan.memory[program].peak_memory_bytes);
    let scratch = 2 * u64::from(plan.chips[0].plan.scratch_bytes);
    assert!(decode < prefill);
    assert_eq!(plan.residency.reserve[0].sram_bytes, scratch + prefill);
}

#[test]
fn state_that_moves_most_gets_the_fastest_tier() {
    let mut test_graph = TestGraph::default();
    let hidden = test_graph.embed(256);
    test_graph.builder.scope("local");
    let hidden = test_graph.attend(hidden, Some(32));
    test_graph.builder.scope("global");
    let hidden = test_graph.attend(hidden, None);
    test_graph.convolve(hidden);
    // Too large for SRAM, so that the whole model cannot move there.
    test_graph.linear("unused", hidden, WeightType::F32, 1024);
    let graph = test_graph.finish(hidden);

    // The global cache takes 256 KiB, and the local one 4 pages of 4 KiB.
    let scarce =
        PlanRequest { sram: Some(MIB), context: Some(2048), longest_prompt: Some(1), ..request() };
    let plan = plan_of(&graph, scarce);
    let [local, global, recurrent] = ["local.kv", "global.kv", "global.convolution"].map(|name| {
        let tensor = plan.names.find(name).unwrap();
        bytes_where(&plan, |part| part.tensor == tensor && part.tier == Tier::Sram)
    });
    assert_eq!(local, 16 << 10, "its pages are reused, so they stay in the window");
    assert!((1..256 << 10).contains(&global) && recurrent > 0, "{global} and {recurrent} bytes");
}

#[test]
fn the_intermediate_that_is_used_least_is_the_one_spilled() {
    let mut test_graph = TestGraph::default();
    let idle = test_graph.embed(1024);
    let busy = test_graph.builder.copy("busy", idle);
    (0..8).for_each(|_| test_graph.builder.activate(busy, Function::SILU));
    test_graph.builder.combine(busy, Epilogue::ADD, idle, 1.0);
    // Too large for SRAM, so that the whole model cannot move there.
    test_graph.linear("unused", busy.columns(0, 512), WeightType::F32, 512);
    let graph = test_graph.finish(busy);

    // Scratch leaves 256 KiB, and each of the two takes 192.
    let plan = plan_of(
        &graph,
        PlanRequest { sram: Some(MIB), hbm: Some(64 * MIB), longest_prompt: Some(48), ..request() },
    );
    let tier = |program, name| plan.residency.tier_of(program, plan.names.find(name).unwrap());
    assert_eq!([tier(1, "busy"), tier(1, "hidden")], [Some(Tier::Sram), Some(Tier::Hbm)]);
    assert_eq!(tier(0, "hidden"), Some(Tier::Sram));
}
