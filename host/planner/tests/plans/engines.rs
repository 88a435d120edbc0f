//! The assignment of GEMMs to a matrix engine, and the verifier's mutation tests for it.

use forebay_planner::graph::Graph;
use forebay_planner::{EngineRequest, StepWork, assign, plan, predicted_engine_share};
use forebay_shared::device::{EngineCapabilities, GemmLayout, WeightTypes};
use forebay_shared::plan::{ExecutionResidency, PagePlacement, Plan};
use forebay_shared::program::{Op, OpRecord, Rows, Unit};
use forebay_shared::size::KIB;
use forebay_shared::verify::{self, Verified, VerifyError};
use forebay_shared::weight::WeightType;

use super::graphs::{Rng, random_graph, random_request, random_training_graph};
use super::{PlanRequest, family_graphs, plan_as_advised, request, workload};

fn engine(types: WeightTypes) -> EngineCapabilities {
    let mut engine = EngineCapabilities::new("test");
    engine.min_rows = 4;
    engine.memory_bytes = u64::MAX;
    GemmLayout::ALL.iter().fold(engine, |engine, &layout| engine.with_types(layout, types))
}

fn takes_all() -> EngineRequest {
    EngineRequest::new(engine(WeightTypes::ALL), None)
}

fn family(file: &str) -> Graph {
    family_graphs().into_iter().find(|(path, _)| path.ends_with(file)).unwrap().1
}

fn assigned(graph: &Graph, request: &PlanRequest, engine: &EngineRequest) -> Verified<Plan> {
    assign(plan(&[workload(graph)], request).unwrap().plan, Some(engine)).unwrap().0
}

/// The operations of one of the first chip's programs.
fn units(plan: &Plan, program: usize) -> Vec<(Op, Unit)> {
    let program = plan.chips[0].program(program);
    let records = (0..).map_while(|op| program.header.ops.get(program.words, op));
    records.map(|record| (Op::decode(&record).unwrap(), record.unit())).collect()
}

/// The names of the weights of the GEMMs that are on the cores.
fn on_cores<'a>(graph: &'a Graph, plan: &Plan) -> Vec<&'a str> {
    let weights = units(plan, 1).into_iter().filter_map(|assigned| match assigned {
        (Op::MatMul(op), Unit::CORES) => Some(op.weight),
        (Op::ExpertMatMul(op), Unit::CORES) => Some(op.stack),
        _ => None,
    });
    weights.map(|weight| graph.weights[weight.index()].name.as_str()).collect()
}

#[test]
fn the_engine_gets_every_gemm_but_routers_and_those_of_few_rows() {
    let graph = family("/qwen3-moe/model.gguf");
    let left = on_cores(&graph, &assigned(&graph, &request(), &takes_all()));
    let (routers, others): (Vec<&str>, Vec<_>) =
        left.into_iter().partition(|name| name.contains("ffn_gate_inp"));
    // Past the last attention, only the rows that want a result go on.
    let last = ["gate", "up", "down"].map(|part| format!("blk.1.ffn_{part}_exps.weight"));
    assert!(!routers.is_empty());
    assert_eq!(others, [&last[0], &last[1], &last[2], "output.weight"]);

    // A batch has enough of those.
    let batch = PlanRequest { sequences: 4, outputs: 4, ..request() };
    let left = on_cores(&graph, &assigned(&graph, &batch, &takes_all()));
    assert!(left.iter().all(|name| name.contains("ffn_gate_inp")), "{left:?}");
}

#[test]
fn short_prompts_other_types_and_scalar_experts_stay_on_the_cores() {
    let graph = family("/qwen3-moe/model.gguf");
    let is_idle = |plan: &Plan| units(plan, 1).iter().all(|(_, unit)| *unit == Unit::CORES);
    let short = PlanRequest { longest_prompt: Some(3), ..request() };
    assert!(is_idle(&assigned(&graph, &short, &takes_all())));
    let other = EngineRequest::new(engine(WeightTypes::of(&[WeightType::Q8_0])), None);
    assert!(is_idle(&assigned(&graph, &request(), &other)));

    let mut dense_only = takes_all();
    dense_only.forward_experts = false;
    let plan = assigned(&graph, &request(), &dense_only);
    let is_expert = |op| matches!(op, Op::ExpertMatMul(_) | Op::Dispatch(_) | Op::ExpertGate(_));
    assert!(units(&plan, 1).into_iter().all(|(op, unit)| !is_expert(op) || unit == Unit::CORES));
    assert!(!is_idle(&plan));
}

#[test]
fn streamed_weights_are_pinned_first_and_within_the_cap() {
    let graph = family("/qwen3-q8_0/model.gguf");
    let mut tight = PlanRequest {
        residency: Some(ExecutionResidency::DenseDiskStream),
        host_cache: Some(0),
        sram: Some(64 * KIB),
        hbm: Some(KIB),
        ..request()
    };
    plan_as_advised(&graph, &mut tight);
    let mut any_rows = engine(WeightTypes::ALL);
    any_rows.min_rows = 1;
    // With the first cap under which some of the matrices are resident.
    let plan = loop {
        tight.hbm = tight.hbm.map(|bytes| bytes + 16 * KIB);
        let planned = plan_as_advised(&graph, &mut tight);
        if planned.traffic.pinned > planned.traffic.total() / 4 {
            break planned.plan;
        }
    };
    let within = |cap| assign(plan.clone(), Some(&EngineRequest::new(any_rows, cap))).unwrap();
    let all = within(None).1.unwrap();
    assert!(all.pinned_bytes > 0 && all.unpinned_bytes == 0 && !all.changes_bits);
    assert_eq!(within(Some(0)).1.unwrap().unpinned_bytes, all.pinned_bytes);

    let cap = all.pinned_bytes / 4;
    let (plan, part) = within(Some(cap));
    let part = part.unwrap();
    assert!((cap / 2..=cap).contains(&part.pinned_bytes));
    assert_eq!(part.pinned_bytes + part.unpinned_bytes, all.pinned_bytes);
    let chip = &plan.chips[0];
    // The bytes of the weights on a unit, if they are streamed or else resident.
    let sizes = |wanted: Unit, streamed: bool| {
        let on_unit = units(&plan, 1).into_iter().filter(move |(_, unit)| *unit == wanted);
        on_unit.filter_map(move |(op, _)| {
            let weight = op.as_gemm(&chip.program(1))?.weight;
            let pages = &chip.pages.pages[weight.first_page.index()..weight.page(1, 0).index()];
            let is_streamed = pages.iter().any(|page| page.home == PagePlacement::Source);
            (is_streamed == streamed)
                .then(|| pages.iter().map(|it| u64::from(it.bytes)).sum::<u64>())
        })
    };
    let for_resident = cap - sizes(Unit::ENGINE_PINNED, true).sum::<u64>();
    assert!(sizes(Unit::ENGINE, true).count() > 0 && sizes(Unit::ENGINE, false).count() > 0);
    assert!(sizes(Unit::ENGINE, true).all(|bytes| bytes > for_resident));

    let engine = Some(&part.engine);
    assert_eq!(verify::assignment(&plan, 0, engine, cap), Ok(part.pinned_bytes));
    let too_small = verify::assignment(&plan, 0, engine, part.pinned_bytes - 1);
    assert_eq!(too_small, Err(VerifyError::Capacity));
    for other in [None, Some(&self::engine(WeightTypes::of(&[WeightType::F16])))] {
        assert!(matches!(verify::assignment(&plan, 0, other, cap), Err(VerifyError::Unit { .. })));
    }
}

#[test]
fn a_plan_that_is_assigned_again_or_adopted_forgets_its_engine() {
    let graph = family("/llama/model.gguf");
    let planned = plan(&[workload(&graph)], &request()).unwrap();
    let marked = assign(planned.plan.clone(), Some(&takes_all())).unwrap().0;
    assert!(*marked != *planned.plan);
    assert!(*assign(marked.clone(), None).unwrap().0 == *planned.plan);
    let adopted = forebay_planner::adopt(&[workload(&graph)], marked, planned.context).unwrap();
    assert!(*adopted.plan == *planned.plan);
}

#[test]
fn the_multiply_adds_of_a_step_are_those_of_its_layers() {
    let graph = family("/llama/model.gguf");
    let size = |name: &str| -> u64 {
        let named = graph.weights.iter().filter(|it| it.name.contains(name) && it.rows > 1);
        named.map(|it| u64::from(it.rows) * u64::from(it.columns)).sum()
    };
    let queries = graph.weights.iter().filter(|it| it.name.ends_with("attn_q.weight"));
    let per_position: u64 = queries.map(|it| 2 * u64::from(it.rows)).sum();
    // The last layer's MLP and the head see only the one row that wants a result.
    let in_layers = 64 * (size("blk") - size("blk.1.ffn"));
    let all =
        in_layers + size("blk.1.ffn") + size("token_embd") + per_position * (1..=64).sum::<u64>();

    let plan = assigned(&graph, &request(), &takes_all());
    let work = StepWork::of(&plan.chips[0].program(1));
    assert_eq!(work.multiply_adds(64, 1, std::iter::once(0..64)), all);
    assert_eq!(predicted_engine_share(&plan, 4), in_layers as f64 / all as f64);
    assert_eq!(predicted_engine_share(&plan, 65), 0.0);
}

/// Moves one operation of a sound plan to another unit.
struct UnitMutation {
    name: &'static str,
    /// Given the plan, a program, and one of its operations with its unit.
    applies_to: fn(&Plan, usize, &Op, Unit) -> bool,
    unit: Unit,
    is_packing_error: bool,
}

const MUTATIONS: &[UnitMutation] = &[
    UnitMutation {
        name: "send what is no GEMM to the engine",
        applies_to: |plan, at, op, _| !is_gemm(plan, at, op) && !uses_floats(plan, at, op),
        unit: Unit::ENGINE,
        is_packing_error: false,
    },
    UnitMutation {
        name: "pin a pack",
        applies_to: |plan, at, op, _| !is_gemm(plan, at, op) && uses_floats(plan, at, op),
        unit: Unit::ENGINE_PINNED,
        is_packing_error: false,
    },
    UnitMutation {
        name: "pin a mutable weight",
        applies_to: |plan, at, op, _| {
            let gemm = op.as_gemm(&plan.chips[0].program(at));
            gemm.is_some_and(|it| {
                it.layout == GemmLayout::Nt && plan.chips[0].pages.is_mutable(&it.weight)
            })
        },
        unit: Unit::ENGINE_PINNED,
        is_packing_error: false,
    },
    UnitMutation {
        name: "pack for the cores what the engine reads",
        applies_to: |plan, at, op, unit| unit != Unit::CORES && !is_gemm(plan, at, op),
        unit: Unit::CORES,
        is_packing_error: true,
    },
    UnitMutation {
        name: "let the cores read what was packed for the engine",
        applies_to: |plan, at, op, unit| {
            unit != Unit::CORES && is_gemm(plan, at, op) && uses_floats(plan, at, op)
        },
        unit: Unit::CORES,
        is_packing_error: true,
    },
    UnitMutation {
        name: "let the engine read what was packed for the cores",
        applies_to: |plan, at, op, unit| {
            unit == Unit::CORES && is_gemm(plan, at, op) && uses_floats(plan, at, op)
        },
        unit: Unit::ENGINE,
        is_packing_error: true,
    },
];

fn is_gemm(plan: &Plan, program: usize, op: &Op) -> bool {
    op.as_gemm(&plan.chips[0].program(program)).is_some()
}

fn uses_floats(plan: &Plan, program: usize, op: &Op) -> bool {
    op.packed_floats(&plan.chips[0].program(program)).is_some()
}

/// Returns whether the plan had something to break.
fn try_to_break(plan: &Plan, mutation: &UnitMutation, rng: &mut Rng) -> bool {
    let program = rng.below(plan.chips[0].plan.programs.len());
    let ops = units(plan, program).into_iter().enumerate();
    let suits =
        |(_, (op, unit)): &(usize, (Op, Unit))| (mutation.applies_to)(plan, program, op, *unit);
    let targets: Vec<_> = ops.filter(suits).map(|(index, _)| index).collect();
    if targets.is_empty() {
        return false;
    }
    let mut broken = plan.clone();
    let chip = &mut broken.chips[0];
    let words = chip.plan.programs[program].ops.words();
    let words = &mut chip.words[words.start as usize..words.end as usize];
    let record = &mut bytemuck::cast_slice_mut::<_, OpRecord>(words)[rng.pick(&targets)];
    *record = record.on(mutation.unit);
    match (verify::plan(broken).err(), mutation.is_packing_error) {
        (Some(VerifyError::PackedUnit { .. }), true) | (Some(VerifyError::Unit { .. }), false) => {
            true
        }
        (error, _) => panic!("{}: {error:?}", mutation.name),
    }
}

#[test]
fn assignments_are_accepted_until_they_are_broken() {
    let rng = &mut Rng(7);
    let mut graphs: Vec<_> = family_graphs().into_iter().map(|(_, graph)| graph).collect();
    graphs.extend((0..100).map(|_| random_graph(rng)));
    graphs.extend((0..100).map(|_| random_training_graph(rng)));
    let mut applied = [0; MUTATIONS.len()];
    for graph in graphs {
        let mut request = random_request(rng);
        if graph.has_phases() {
            request = PlanRequest { chips: 1, outputs: 50, residency: None, ..request };
        }
        let types = WeightTypes::ALL.iter().filter(|_| rng.below(8) > 0).collect();
        let engine = EngineRequest::new(engine(types), rng.pick(&[None, Some(0), Some(64 * KIB)]));
        let plan = assign(plan_as_advised(&graph, &mut request).plan, Some(&engine)).unwrap().0;
        let program = plan.chips[0].program(0);
        for (op, unit) in units(&plan, 0) {
            assert!(op.check(&program).unwrap().rows != Rows::PREFETCH || unit == Unit::CORES);
        }
        for (mutation, applied) in MUTATIONS.iter().zip(&mut applied) {
            *applied += u32::from(try_to_break(&plan, mutation, rng));
        }
    }
    assert!(applied.iter().all(|&times| times >= 10), "{applied:?}");
}
