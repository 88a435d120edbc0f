//! Steps of every shape, over a disk into which a test may inject faults.

mod sparse;
mod windows;

use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use forebay_checkpoint::Checkpoint;
use forebay_os::WeightFile;
use forebay_planner::graph::Graph;
use forebay_planner::{HostShare, OptionalCapacity, Workload};
use forebay_shared::program::PageId;
use forebay_shared::size::{KIB, MIB};

use super::*;
use crate::device::BoardSpec;
use crate::pager::{self, Direction, IoRequest, Queue};

pub(super) const FIRST: SequenceId = SequenceId { model: 0, slot: 0 };
const SECOND: SequenceId = SequenceId { model: 0, slot: 1 };

/// More tokens than the streamed plan has KV pages for in memory.
pub(super) const SPILLING: u32 = 230;

#[derive(Clone)]
pub(super) struct Model {
    graph: Graph,
    files: Vec<WeightFile>,
    max_positions: u32,
}

pub(super) fn fixture(name: &str) -> Model {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models");
    let checkpoint = Checkpoint::open(&fixtures.join(name)).unwrap();
    let description = forebay_models::describe(&checkpoint).unwrap();
    Model {
        graph: description.graph,
        files: checkpoint.files().to_vec(),
        max_positions: description.max_positions as u32,
    }
}

pub(super) fn tokens(count: u32, seed: u32) -> Vec<u32> {
    (0..count).map(|index| (index * index + seed * 31 + index * seed) % 101).collect()
}

/// Changes the outcome of some of a real queue's calls.
struct Faulty<F> {
    real: Box<dyn Queue>,
    calls: u32,
    fault: F,
}

impl<F: FnMut(u32, Direction, usize) -> io::Result<usize> + Send> Queue for Faulty<F> {
    fn name(&self) -> &'static str {
        "a faulty queue"
    }

    fn push(&mut self, request: IoRequest) {
        self.real.push(request);
    }

    fn submit(&mut self) -> io::Result<()> {
        self.real.submit()
    }

    fn pop(&mut self) -> Option<(IoRequest, io::Result<usize>)> {
        let (request, moved) = self.real.pop()?;
        let moved = moved.and_then(|moved| (self.fault)(self.calls, request.direction, moved));
        self.calls += 1;
        if request.direction == Direction::Read {
            // The bytes that a short or failed read did not deliver must not be there.
            let unread = request.memory.rest(*moved.as_ref().unwrap_or(&0) as u64);
            unread.copy_in(&vec![0xff; unread.len() as usize]);
        }
        Some((request, moved))
    }

    fn poll_fd(&self) -> BorrowedFd<'_> {
        self.real.poll_fd()
    }
}

/// With two sequences for each model. Unless `resident`, weights stream and state spills.
pub(super) fn start(
    models: &[Model],
    resident: bool,
    fault: impl FnMut(u32, Direction, usize) -> io::Result<usize> + Send + 'static,
) -> Engine {
    start_in(models, (!resident).then_some(192 * KIB), fault)
}

/// With so much HBM, little SRAM and no host cache, or else with no caps.
fn start_in(
    models: &[Model],
    hbm: Option<u64>,
    fault: impl FnMut(u32, Direction, usize) -> io::Result<usize> + Send + 'static,
) -> Engine {
    start_with_context(models, hbm, None, fault)
}

fn start_with_context(
    models: &[Model],
    hbm: Option<u64>,
    context: Option<u32>,
    fault: impl FnMut(u32, Direction, usize) -> io::Result<usize> + Send + 'static,
) -> Engine {
    let cap = |bytes| hbm.and(Some(bytes));
    let request = forebay_planner::PlanRequest {
        memory: 64 * MIB,
        sram: cap(96 * KIB),
        hbm,
        host_cache: cap(0),
        residency: None,
        chips: 1,
        machines: 1,
        board: Default::default(),
        cores: 2,
        context,
        longest_sequence: None,
        longest_prompt: None,
        sequences: 2,
        outputs: 4,
        optional: OptionalCapacity::default(),
        host: HostShare::default(),
    };
    let board = BoardSpec::new("native", None, false).unwrap();

    let mut workloads = Vec::new();
    let mut files = Vec::new();
    for model in models {
        workloads.push(Workload {
            graph: &model.graph,
            first_file: files.len() as u32,
            max_positions: model.max_positions,
            is_draft: false,
        });
        files.extend_from_slice(&model.files);
    }
    let planned = forebay_planner::plan(&workloads, &request).unwrap();
    let (real, direct) = pager::default_queue().unwrap();
    let queue = (Box::new(Faulty { real, calls: 0, fault }) as Box<dyn Queue>, direct);
    let folder = PathBuf::from(env!("CARGO_MANIFEST_DIR"));
    let mut setup = Setup::on_board(&board, false, &files);
    setup.spill_folder = Some(&folder);
    setup.queue = Some(queue);
    Engine::start(planned, setup).unwrap()
}

fn no_fault(_: u32, _: Direction, moved: usize) -> io::Result<usize> {
    Ok(moved)
}

fn result(engine: &Engine, output: usize) -> Vec<u32> {
    let mut logits = [0.0; 101];
    engine.read_result(output, &mut logits);
    assert!(logits.iter().all(|logit| logit.is_finite()));
    logits.map(f32::to_bits).into()
}

/// The logits after each token, fed one by one.
pub(super) fn decode(
    engine: &mut Engine,
    sequence: SequenceId,
    tokens: &[u32],
) -> Result<Vec<Vec<u32>>, EngineError> {
    let row =
        |tokens| engine.step(&[BatchEntry::new(sequence, tokens, 1)]).map(|()| result(engine, 0));
    tokens.chunks(1).map(row).collect()
}

pub(super) fn alone(model: &Model, tokens: &[u32]) -> Vec<Vec<u32>> {
    decode(&mut start(std::slice::from_ref(model), true, no_fault), FIRST, tokens).unwrap()
}

#[test]
fn sequences_in_a_batch_give_what_they_give_alone() {
    for (name, resident) in [("llama", true), ("llama", false), ("lfm2", true), ("lfm2", false)] {
        let model = fixture(name);
        let [a, b] = [tokens(70, 1), tokens(35, 2)];
        let [a_alone, b_alone] = [&a, &b].map(|tokens| alone(&model, tokens));
        let mut engine = start(&[model], resident, no_fault);
        for (step, (a, b)) in a.chunks(2).zip(b.chunks(1)).enumerate() {
            let first = BatchEntry::new(FIRST, a, 2);
            engine.step(&[BatchEntry::new(SECOND, b, 1), first]).unwrap();
            let expected = [&b_alone[step], &a_alone[2 * step], &a_alone[2 * step + 1]];
            assert!((0..3).all(|row| result(&engine, row) == *expected[row]), "{name} {step}");
        }
    }
}

#[test]
fn a_sequence_that_is_rolled_back_forgets_what_followed() {
    let model = fixture("llama");
    let kept = tokens(80, 1);
    let expected = alone(&model, &kept);
    for (resident, length) in [(true, 0), (true, 33), (false, 31), (false, 64)] {
        let mut engine = start(std::slice::from_ref(&model), resident, no_fault);
        decode(&mut engine, FIRST, &[&kept[..length], &tokens(40, 2)].concat()).unwrap();
        assert_eq!(engine.roll_back(FIRST, length), length);
        assert!(decode(&mut engine, FIRST, &kept[length..]).unwrap() == expected[length..]);
    }
}

#[test]
fn two_models_take_turns_on_one_board() {
    let models = ["llama", "gpt2"].map(fixture);
    let tokens = tokens(12, 1);
    let expected = models.each_ref().map(|model| alone(model, &tokens));
    for resident in [true, false] {
        let mut engine = start(&models, resident, no_fault);
        for (at, model) in (0..tokens.len()).flat_map(|at| [(at, 0), (at, 1)]) {
            let rows = decode(&mut engine, SequenceId { model, slot: 0 }, &tokens[at..=at]);
            assert!(rows.unwrap()[0] == expected[model][at], "model {model} at {at}");
        }
    }
}

#[test]
fn the_read_ahead_goes_on_during_a_step_that_streams_nothing() {
    let model = fixture("llama");
    let mut engine = start(std::slice::from_ref(&model), false, no_fault);
    let pages = (0..).zip(&engine.planned().plan.chips[0].pages.pages);
    let weights: Vec<_> = pages.filter(|(_, it)| it.is_weights()).map(|it| PageId(it.0)).collect();
    let mut bytes_read_after = |announce: &dyn Fn(&mut Pager)| {
        announce(&mut engine.group.local.chips[0].pager);
        engine.group.wait_until(|it| !it.local.chips[0].pager.is_waiting_for_disk()).unwrap();
        engine.totals().disk.streamed_bytes
    };
    // A step that ends with half of the ring in flight, as one on a slow disk does.
    let paused = bytes_read_after(&|pager| {
        pager.begin_step(&weights, std::iter::empty());
        pager.end_step().unwrap();
    });
    let resumed = bytes_read_after(&|pager| pager.begin_step(&[], std::iter::empty()));
    assert!(0 < paused && paused < resumed, "{paused} bytes, then {resumed}");
    assert!(decode(&mut engine, FIRST, &[1, 2]).unwrap() == alone(&model, &[1, 2]));
}

#[test]
fn weights_are_cached_in_unused_kv_blocks_until_those_are_needed() {
    let model = fixture("llama");
    let tokens = tokens(SPILLING, 1);
    let expected = alone(&model, &tokens);
    let mut engine = start(&[model], false, no_fault);
    let planned = engine.planned().traffic;
    let mut rows = decode(&mut engine, FIRST, &tokens[..10]).unwrap();
    assert!(engine.traffic().pinned > planned.pinned);
    rows.extend(decode(&mut engine, FIRST, &tokens[10..]).unwrap());
    assert!(rows == expected && engine.traffic() == planned);
}

/// Room for the dense weights of the MoE fixture, and for most of its experts.
const HBM_FOR_SOME_EXPERTS: Option<u64> = Some(448 * KIB);

#[test]
fn experts_borrow_the_kv_blocks_that_no_sequence_uses() {
    let model = fixture("qwen3-moe");
    let kept = tokens(SPILLING, 1);
    let expected = alone(&model, &kept);
    let mut engine = start_in(&[model], HBM_FOR_SOME_EXPERTS, no_fault);
    assert!(decode(&mut engine, FIRST, &kept[..40]).unwrap() == expected[..40]);
    let when_short = engine.expert_capacity();
    for length in [33, 0] {
        let held = engine.tokens(FIRST).len();
        assert!(decode(&mut engine, FIRST, &kept[held..]).unwrap() == expected[held..]);
        assert!(engine.expert_capacity() < when_short);
        engine.roll_back(FIRST, length);
        assert!(decode(&mut engine, FIRST, &kept[length..40]).unwrap() == expected[length..40]);
        assert_eq!(engine.expert_capacity(), when_short);
    }
}

#[test]
fn a_freed_kv_block_that_another_sequence_takes_caches_no_experts() {
    let model = fixture("qwen3-moe");
    let kept = tokens(150, 1);
    let expected = alone(&model, &kept);
    let mut engine = start_in(&[model], HBM_FOR_SOME_EXPERTS, no_fault);
    decode(&mut engine, FIRST, &kept[..100]).unwrap();
    let before_copy = engine.expert_capacity();
    // The first copy evicts experts. The second frees its blocks, and takes them again.
    (0..2).for_each(|_| engine.copy_prefix(FIRST, SECOND, 100).unwrap());
    assert!(engine.expert_capacity() < before_copy);
    // The copy lies idle while another sequence fills the expert cache.
    engine.roll_back(FIRST, 0);
    decode(&mut engine, FIRST, &tokens(30, 3)).unwrap();
    assert!(decode(&mut engine, SECOND, &kept[100..]).unwrap() == expected[100..]);
}

#[test]
fn a_draft_models_expert_types_choose_no_kernel_of_the_target() {
    use forebay_shared::program::ExpertKernel;
    use forebay_shared::weight::WeightType;

    // The experts are BF16, and then MXFP4.
    let engine = start(&[fixture("granite-moe"), fixture("gpt-oss")], true, no_fault);
    let with_bf16_instructions = |_, types: Vec<WeightType>| {
        let has_all = types.iter().all(|&ty| ty == WeightType::Bf16);
        Ok(if has_all { ExpertKernel::MATRIX } else { ExpertKernel::VECTOR })
    };
    let chip = &engine.planned().plan.chips[0];
    let kernels = experts::kernels(chip, MoeExpertStrategy::Auto, with_bf16_instructions).unwrap();
    assert_eq!(kernels, [[ExpertKernel::MATRIX; 2], [ExpertKernel::VECTOR; 2]].concat());
}
