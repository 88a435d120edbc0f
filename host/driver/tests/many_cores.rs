//! Attention over thousands of positions on more cores than KV heads: against plain loops, and with
//! the bits that one core gives to the same rows in a prompt.

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use forebay_driver::device::BoardSpec;
use forebay_driver::engine::{BatchEntry, Engine, SequenceId, Setup, WeightFile};
use forebay_firmware::work_counter::WorkCounter;
use forebay_planner::graph::{AttentionSpec, Builder, Graph, Location, PageSetKind, Weight};
use forebay_planner::{HostShare, OptionalCapacity, PlanRequest, Workload};
use forebay_shared::kv::KvType;
use forebay_shared::program::OpKind;
use forebay_shared::size::{KIB, MIB};
use forebay_shared::weight::WeightType;
use tempfile::NamedTempFile;

const SEQUENCE: SequenceId = SequenceId { model: 0, slot: 0 };

/// More blocks than the firmware holds at once, unless it has scratch for all their scores.
const PROMPT: usize = 3072;
/// The rows of each step after the prompt. They cross into a second block.
const STEPS: [usize; 9] = [1, 1, 2, 3, 1, 5, 18, 2, 1];
const CONTEXT: usize = PROMPT + 34;
const CHUNK: usize = 128;
const SCALE: f32 = 0.5;

#[derive(Clone, Copy, Debug)]
struct Shape {
    kv_heads: usize,
    group: usize,
    head_dim: usize,
    kv_type: KvType,
    window: Option<u32>,
    has_sinks: bool,
}

/// A graph of one attention, whose inputs are random.
struct Case {
    shape: Shape,
    graph: Graph,
    /// The queries, keys and values, with a row for each position.
    inputs: [Vec<Vec<f32>>; 3],
    sinks: Vec<f32>,
    file: NamedTempFile,
}

fn request(cores: u32) -> PlanRequest {
    PlanRequest {
        memory: 512 * MIB,
        sram: None,
        hbm: None,
        host_cache: Some(0),
        residency: None,
        chips: 1,
        machines: 1,
        board: Default::default(),
        cores,
        context: Some(CONTEXT as u32),
        longest_sequence: None,
        longest_prompt: Some(18),
        sequences: 1,
        outputs: 18,
        optional: OptionalCapacity::default(),
        host: HostShare::default(),
    }
}

impl Case {
    fn new(shape: Shape) -> Self {
        let Shape { kv_heads, group, head_dim, kv_type, window, has_sinks } = shape;
        let mut rng = fastrand::Rng::with_seed(1);
        let heads = kv_heads * group;
        let widths = [heads, kv_heads, kv_heads].map(|heads| heads * head_dim);
        // Both types of cache keep these exactly: eighths, and 127 of them once in each group.
        let mut value = |at: usize| match at % head_dim % KvType::GROUP {
            0 => 127.0 / 8.0,
            _ => f32::from(rng.i8(-16..=16)) / 8.0,
        };
        let mut inputs: [Vec<Vec<f32>>; 3] = widths
            .map(|width| (0..CONTEXT).map(|_| (0..width).map(&mut value).collect()).collect());
        inputs[0].iter_mut().flatten().for_each(|query| *query = rng.f32() - 0.5);
        let sinks = Vec::from_iter((0..heads).map(|_| 12.0 * rng.f32()));
        let mut file = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        sinks.iter().for_each(|sink| file.write_all(&sink.to_le_bytes()).unwrap());

        let mut graph = Builder::default();
        let [query, key, value] = widths.map(|width| graph.input("input", width as u32));
        let at_start = Location { file: 0, offset: 0 };
        let weight = Weight::new("sinks", WeightType::F32, 1, heads as u32, at_start);
        let spec = AttentionSpec {
            head_dim: head_dim as u32,
            scale: SCALE,
            sliding_window: window,
            sinks: has_sinks.then(|| graph.weight(weight)),
        };
        let attended = graph.attention(query, key, value, spec);
        let result = graph.select_outputs(attended);
        let mut graph = graph.finish(result);
        for set in &mut graph.page_sets {
            if matches!(set.kind, PageSetKind::KvCache { .. }) {
                set.page_bytes = (kv_heads * kv_type.head_block_bytes(head_dim)) as u32;
            }
        }
        Self { shape, graph, inputs, sinks, file }
    }

    fn start(&self, board: &BoardSpec, staged: bool, request: &PlanRequest) -> Engine {
        let max_positions = CONTEXT as u32;
        let workload =
            Workload { graph: &self.graph, first_file: 0, max_positions, is_draft: false };
        let planned = forebay_planner::plan(&[workload], request).unwrap();
        let files = [WeightFile::at(self.file.path()).unwrap()];
        let mut setup = Setup::on_board(board, staged, &files);
        setup.spill_folder = Some(env!("CARGO_TARGET_TMPDIR").as_ref());
        Engine::start(planned, setup).unwrap()
    }

    /// Runs the next `rows` positions, and returns the results of the last `outputs`.
    fn step(&self, engine: &mut Engine, rows: usize, outputs: usize) -> Vec<Vec<f32>> {
        self.tree_step(engine, rows, outputs, &[])
    }

    /// The same, with a branch row for each of `parents` at the end.
    fn tree_step(
        &self,
        engine: &mut Engine,
        rows: usize,
        outputs: usize,
        parents: &[usize],
    ) -> Vec<Vec<f32>> {
        let first = engine.tokens(SEQUENCE).len();
        let values = self.inputs.each_ref().map(|input| input[first..first + rows].concat());
        let tokens = vec![0; rows];
        let batch = [BatchEntry::new(SEQUENCE, &tokens, outputs).with_branches(parents)];
        engine.step_with_inputs(&batch, values.concat().into()).unwrap();
        let read = |output| {
            let mut row = vec![f32::NAN; self.graph.result.width as usize];
            engine.read_result(output, &mut row);
            row
        };
        (0..outputs).map(read).collect()
    }

    /// One row's result, by the definition and in double precision.
    fn expected(&self, position: usize) -> Vec<f64> {
        let Shape { group, head_dim, window, has_sinks, .. } = self.shape;
        let [queries, keys, values] = &self.inputs;
        let first = window.map_or(0, |window| position + 1 - window as usize);
        let columns = |head: usize| -> Range<usize> { head * head_dim..(head + 1) * head_dim };
        let mut result = Vec::new();
        for (head, &sink) in self.sinks.iter().enumerate() {
            let query = &queries[position][columns(head)];
            let mut total = if has_sinks { f64::from(sink).exp() } else { 0.0 };
            let mut sums = vec![0.0; head_dim];
            for seen in first..=position {
                let terms = query.iter().zip(&keys[seen][columns(head / group)]);
                let score: f64 = terms.map(|(&q, &k)| f64::from(q) * f64::from(k)).sum();
                let weight = (f64::from(SCALE) * score).exp();
                total += weight;
                for (sum, &value) in sums.iter_mut().zip(&values[seen][columns(head / group)]) {
                    *sum += weight * f64::from(value);
                }
            }
            result.extend(sums.iter().map(|sum| sum / total));
        }
        result
    }
}

fn bits(rows: &[Vec<f32>]) -> Vec<u32> {
    rows.iter().flatten().map(|value| value.to_bits()).collect()
}

fn assert_right_and_the_same_on_any_cores(shape: Shape) {
    let case = Case::new(shape);
    let native = BoardSpec::new("native", None, false).unwrap();
    let rest = CONTEXT - PROMPT;
    let for_prompt =
        PlanRequest { longest_prompt: Some(CHUNK as u32), outputs: rest as u32, ..request(1) };
    let mut one_core = case.start(&native, false, &for_prompt);
    // A window that fits in SRAM gets a shorter chunk.
    let chunk = one_core.planned().chunk as usize;
    for first in (0..PROMPT).step_by(chunk) {
        case.step(&mut one_core, chunk.min(PROMPT - first), 0);
    }
    let pages = one_core.state_pages(SEQUENCE);
    let read = |page| {
        let mut bytes = Vec::new();
        one_core.read_state(page, &mut bytes).unwrap();
        bytes
    };
    let cache = Vec::from_iter(pages.into_iter().map(read));
    let as_prompt = case.step(&mut one_core, rest, rest);
    for row in [0, rest - 1] {
        for (&found, expected) in as_prompt[row].iter().zip(case.expected(PROMPT + row)) {
            assert!((f64::from(found) - expected).abs() < 2e-4, "{found}, not {expected}");
        }
    }

    let after_prompt = |board: &BoardSpec, staged: bool, request: &PlanRequest| {
        let mut engine = case.start(board, staged, request);
        engine.set_tokens(SEQUENCE, &[0; PROMPT]).unwrap();
        for (page, bytes) in engine.state_pages(SEQUENCE).into_iter().zip(&cache) {
            engine.write_state(page, bytes).unwrap();
        }
        engine
    };
    let cache_bytes = cache.iter().map(Vec::len).sum::<usize>() as u64;
    let spilling =
        PlanRequest { sram: Some(256 * KIB), hbm: Some(cache_bytes / 4 * 3), ..request(4) };
    // Half of the scratch, which is three quarters of SRAM, has room for so many blocks' scores. With
    // 40, the first 64 blocks go by heads and the others in phases.
    let cramped = [40, 66].map(|blocks| {
        let scores = (shape.kv_heads * shape.group * blocks * 132) as u64;
        PlanRequest { sram: Some(scores * 8 / 3), ..request(4) }
    });
    let direct = [1, 2, 3, 16, 37].map(request).into_iter().chain(cramped).chain([spilling]);
    for (request, staged) in direct.map(|it| (it, false)).chain([(request(16), true)]) {
        let mut engine = after_prompt(&native, staged, &request);
        let tree = case.tree_step(&mut engine, 3, 3, &[0, 1]);
        assert!(bits(&tree) == bits(&as_prompt[..3]), "staged: {staged}, {request:?}");
        engine.roll_back(SEQUENCE, PROMPT);
        let found = STEPS.map(|rows| case.step(&mut engine, rows, rows)).concat();
        assert!(bits(&found) == bits(&as_prompt), "staged: {staged}, {request:?}");
        let spills = request.hbm.is_some();
        assert_eq!(engine.planned().plan.chips[0].pages.spill_bytes > 0, spills);
        // A window reads its spilled pages, but its new blocks reuse its first, which are in HBM.
        let writes_back = spills && shape.window.is_none();
        assert_eq!(engine.totals().disk.spilled_bytes > 0, writes_back);
    }

    // A tile for each KV head could not be this fast, so the runs above did take other tiles.
    let [on_one, on_many] = [1, 16].map(|cores| {
        let counter = Arc::new(WorkCounter::default());
        let board = BoardSpec::counting(Arc::clone(&counter));
        let found = case.step(&mut after_prompt(&board, false, &request(cores)), 1, 1);
        assert!(bits(&found) == bits(&as_prompt[..1]));
        let counts = Vec::from_iter(counter.take());
        counts.iter().find(|(kind, _)| *kind == OpKind::Attention).unwrap().1.critical_path
    });
    assert!(on_one > 2 * shape.kv_heads * on_many, "{on_one} on one core, and {on_many} on 16");
}

const PLAIN: Shape = Shape {
    kv_heads: 2,
    group: 8,
    head_dim: 128,
    kv_type: KvType::F16,
    window: None,
    has_sinks: false,
};

/// More queries than a kernel takes at once, and heads that end within a vector.
const RAGGED: Shape = Shape { kv_heads: 1, group: 14, head_dim: 74, ..PLAIN };

#[test]
fn an_f16_cache_gives_the_same_bits_on_any_cores() {
    assert_right_and_the_same_on_any_cores(PLAIN);
}

#[test]
fn a_q8_0_cache_with_sinks_gives_the_same_bits_on_any_cores() {
    let shape = Shape { kv_type: KvType::Q8_0, has_sinks: true, ..PLAIN };
    assert_right_and_the_same_on_any_cores(shape);
}

#[test]
fn a_sliding_window_with_sinks_gives_the_same_bits_on_any_cores() {
    assert_right_and_the_same_on_any_cores(Shape { window: Some(2500), has_sinks: true, ..RAGGED });
}

#[test]
fn a_sliding_window_over_a_q8_0_cache_gives_the_same_bits_on_any_cores() {
    let shape = Shape { window: Some(1001), kv_type: KvType::Q8_0, ..RAGGED };
    assert_right_and_the_same_on_any_cores(shape);
}
