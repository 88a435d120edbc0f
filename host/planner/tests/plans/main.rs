//! The planner against the verifier, and against what it promises about tiers.

mod engines;
mod graphs;
mod mutations;
mod tiers;

use std::fs;
use std::path::Path;

use forebay_checkpoint::Checkpoint;
use forebay_planner::graph::Graph;
use forebay_planner::*;
use forebay_shared::plan::{MemoryPlan, Plan, Slice, Tier};
use forebay_shared::size::MIB;
use forebay_shared::verify;

use self::graphs::{Rng, random_graph, random_request, random_training_graph};
use self::mutations::{MUTATIONS, Mutation, TRAINING_MUTATIONS};

const RANDOM_GRAPHS: u64 = 1000;

fn request() -> PlanRequest {
    PlanRequest {
        memory: 256 * MIB,
        sram: None,
        hbm: None,
        host_cache: None,
        residency: None,
        cores: 2,
        context: Some(64),
        longest_sequence: None,
        longest_prompt: None,
        sequences: 1,
        outputs: 1,
        optional: Default::default(),
        chips: 1,
        machines: 1,
        board: Default::default(),
        host: HostShare::default(),
    }
}

fn workload(graph: &Graph) -> Workload<'_> {
    Workload { graph, first_file: 0, max_positions: 4096, is_draft: false }
}

/// Raises each cap that the planner names to the size that it names. There are five caps.
fn plan_as_advised(graph: &Graph, request: &mut PlanRequest) -> Planned {
    for _ in 0..6 {
        match plan(&[workload(graph)], request) {
            Ok(planned) => return planned,
            Err(PlanError::DoesNotFit(shortfall)) => match shortfall.limit {
                Limit::Memory => request.memory = shortfall.smallest,
                Limit::Sram => request.sram = Some(shortfall.smallest),
                Limit::Hbm => request.hbm = Some(shortfall.smallest),
                Limit::HostCache => request.host_cache = Some(shortfall.smallest),
                Limit::Tables => request.board.table_bytes = Some(shortfall.smallest),
            },
            Err(error) => panic!("{error}\n{request:?}"),
        }
    }
    panic!("the advice leads nowhere: {request:?}");
}

fn assert_within_caps(plan: &Plan, request: &PlanRequest) {
    let residency = &plan.residency;
    let host_cache = plan.chips.iter().map(|chip| chip.pages.host_cache_bytes).sum();
    let taken = [residency.sram_bytes, residency.hbm_bytes, host_cache];
    for (taken, cap) in taken.into_iter().zip([request.sram, request.hbm, request.host_cache]) {
        assert!(taken <= cap.unwrap_or(u64::MAX), "{request:?}");
    }
    let banks: u64 =
        plan.chips.iter().flat_map(|chip| chip.plan.banks).map(|bank| bank.bytes).sum();
    let in_ram = if request.board.has_own_banks { 0 } else { banks };
    assert!(in_ram + residency.host_bytes <= request.memory, "{request:?}");
    for chip in &plan.chips {
        let room = request.board.table_bytes.unwrap_or(u64::MAX);
        assert!(forebay_planner::table_bytes(&chip.plan) <= room, "{request:?}");
    }
}

fn assert_places_everything(graph: &Graph, plan: &Plan, request: &PlanRequest) {
    assert_within_caps(plan, request);
    let residency = &plan.residency;
    if request.chips > 1 {
        let has_tier = |slice: &Slice| residency.tier_of(0, slice.tensor).is_some();
        return assert!(plan.manifest.slices.iter().all(has_tier));
    }
    let values = graph.values.iter().map(|value| &value.name);
    let others =
        graph.weights.iter().map(|it| &it.name).chain(graph.page_sets.iter().map(|it| &it.name));
    for name in values.chain(others) {
        let tiers = [0, 1].map(|program| residency.tier_of(program, plan.names.find(name)?));
        assert!(!tiers.contains(&None), "{name} has no tier");
        assert!(request.hbm != Some(0) || !tiers.contains(&Some(Tier::Hbm)), "{name} is in HBM");
    }
}

/// Plans a graph in a random budget, then breaks the plan in every way. Counts the ways that
/// applied.
fn try_to_break(graph: &Graph, rng: &mut Rng, applied: &mut [u32]) {
    let mut request = random_request(rng);
    let plan = plan_as_advised(graph, &mut request).plan.into_inner();
    assert_places_everything(graph, &plan, &request);
    apply_each(MUTATIONS, &plan, &request, rng, applied);
}

fn apply_each(
    mutations: &[Mutation],
    plan: &Plan,
    request: &PlanRequest,
    rng: &mut Rng,
    applied: &mut [u32],
) {
    for (mutation, applied) in mutations.iter().zip(applied) {
        let mut broken = plan.clone();
        if (mutation.apply)(&mut broken, rng).is_none() {
            continue;
        }
        *applied += 1;
        let chip = &broken.chips[0];
        let on_chip =
            mutation.shows_on_chip.then(|| verify::chip(chip.plan.clone(), &chip.words[..]).err());
        for error in on_chip.into_iter().chain([verify::plan(broken).err()]) {
            assert!(
                error.is_some_and(mutation.is_caught_by),
                "{}: {error:?}\n{request:?}",
                mutation.name
            );
        }
    }
}

fn assert_each_applied(mutations: &[Mutation], applied: &[u32], times: u32) {
    for (mutation, &applied) in mutations.iter().zip(applied) {
        assert!(applied >= times, "{} applied only {applied} times", mutation.name);
    }
}

/// The graph of every fixture that has weights of its own.
fn family_graphs() -> Vec<(String, Graph)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models");
    let folders = fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path());
    let files =
        folders.flat_map(|folder| ["model.safetensors", "model.gguf"].map(|it| folder.join(it)));
    let mut files: Vec<_> = files.filter(|file| file.exists()).collect();
    files.sort();
    assert!(files.len() >= 18);
    let describe =
        |file: &Path| forebay_models::describe(&Checkpoint::open(file).unwrap()).unwrap();
    files.iter().map(|file| (file.display().to_string(), describe(file).graph)).collect()
}

#[test]
fn plans_of_random_graphs_are_accepted_until_they_are_broken() {
    let mut applied = [0; MUTATIONS.len()];
    for seed in 0..RANDOM_GRAPHS {
        let mut rng = Rng(seed);
        try_to_break(&random_graph(&mut rng), &mut rng, &mut applied);
    }
    assert_each_applied(MUTATIONS, &applied, 100);
}

#[test]
fn plans_of_every_family_are_accepted_until_they_are_broken() {
    let mut rng = Rng(1);
    let mut applied = [0; MUTATIONS.len()];
    for (_, graph) in family_graphs() {
        (0..3).for_each(|_| try_to_break(&graph, &mut rng, &mut applied));
    }
    assert_each_applied(MUTATIONS, &applied, 10);
}

#[test]
fn plans_of_training_graphs_are_accepted_until_they_are_broken() {
    let mut applied = [0; TRAINING_MUTATIONS.len()];
    for seed in 0..RANDOM_GRAPHS / 2 {
        let rng = &mut Rng(seed);
        let graph = random_training_graph(rng);
        let outputs = rng.pick(&[3, 50]);
        let mut request = PlanRequest { chips: 1, outputs, residency: None, ..random_request(rng) };
        let plan = plan_as_advised(&graph, &mut request).plan.into_inner();
        assert_within_caps(&plan, &request);
        assert_eq!(Plan::decode(&plan.encode()).as_ref(), Ok(&plan));
        apply_each(TRAINING_MUTATIONS, &plan, &request, rng, &mut applied);
    }
    assert_each_applied(TRAINING_MUTATIONS, &applied, 50);
}

#[test]
fn a_training_graph_shares_its_chip_with_nothing() {
    let training = random_training_graph(&mut Rng(1));
    let model = random_graph(&mut Rng(1));
    for outcome in [
        plan(&[workload(&model), workload(&training)], &request()),
        plan(&[workload(&training)], &PlanRequest { chips: 2, ..request() }),
    ] {
        assert!(matches!(outcome, Err(PlanError::PhasesNotAlone)));
    }
}

/// The most bytes that are live at once in some tiers, counted apart from the planner.
fn max_live_bytes(memory: &MemoryPlan, tiers: &[Tier]) -> u64 {
    let buffers = memory.buffers.iter().filter(|buffer| tiers.contains(&buffer.tier));
    let live_at = |op: u32| {
        let live =
            buffers.clone().filter(|buffer| (buffer.first_op..=buffer.last_op).contains(&op));
        live.map(|buffer| buffer.bytes).sum::<u64>()
    };
    buffers.clone().map(|buffer| live_at(buffer.first_op)).max().unwrap_or(0)
}

#[test]
fn every_familys_buffers_come_within_two_percent_of_the_lower_bound() {
    for (name, graph) in family_graphs() {
        for sram in [None, Some(128 << 10)] {
            for memory in
                &plan(&[workload(&graph)], &PlanRequest { sram, ..request() }).unwrap().plan.memory
            {
                let whole = max_live_bytes(memory, &[Tier::Sram, Tier::Hbm]);
                assert_eq!(memory.lower_bound_bytes, whole, "{name}");
                // Where SRAM is scarce, each tier has a peak of its own.
                let apart =
                    max_live_bytes(memory, &[Tier::Sram]) + max_live_bytes(memory, &[Tier::Hbm]);
                let bound = if sram.is_some() { apart } else { whole };
                let peak = memory.peak_memory_bytes;
                assert!(
                    (bound..=bound + bound / 50).contains(&peak),
                    "{name}, {sram:?}: {peak} for {bound}"
                );
            }
        }
    }
}

#[test]
fn a_plan_is_adopted_only_for_its_own_graph_and_context() {
    let graph = random_graph(&mut Rng(7));
    let planned = plan(&[workload(&graph)], &request()).unwrap();
    let adopted = |graph: &Graph, context| adopt(&[workload(graph)], planned.plan.clone(), context);
    let same = adopted(&graph, 64).unwrap();
    assert_eq!((same.chunk, same.traffic), (planned.chunk, planned.traffic));

    let mut moved = graph.clone();
    let mut shorter = graph.clone();
    moved.weights[1].matrices[0].data.offset += 2;
    shorter.ops.remove(graph.ops.len() - 1);
    assert!(
        adopted(&graph, 65).is_none()
            && adopted(&moved, 64).is_none()
            && adopted(&shorter, 64).is_none()
    );
}

#[test]
fn an_ngram_index_is_counted_and_never_raises_the_smallest_budget() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models");
    let checkpoint = Checkpoint::open(&fixtures.join("llama")).unwrap();
    let graph = forebay_models::describe(&checkpoint).unwrap().graph;
    let workloads = [Workload { max_positions: 1 << 20, ..workload(&graph) }];
    let [plain, indexed] = [None, Some(4096)].map(|ngram_index_after| {
        let request = PlanRequest {
            context: Some(304_096),
            residency: Some(forebay_shared::plan::ExecutionResidency::DenseDiskStream),
            optional: OptionalCapacity { outputs: 15, ngram_index_after, ..Default::default() },
            ..request()
        };
        let host_bytes = plan(&workloads, &request).unwrap().plan.residency.host_bytes;
        (host_bytes, smallest_memory(&workloads, &request).unwrap())
    });
    assert_eq!(indexed, (plain.0 + 5 * 300_000, plain.1));
}
