//! A caller's own graph on the native board, against a naive reference.

mod refusals;
mod twin;

use std::fs;

use forebay::ExecutionResidency::{DenseDiskStream, FullyResident, LayerwiseHost};
use forebay::Options;
use forebay::planning::WeightType::{self, Bf16, F16, F32, Q4_0, Q8_0};
use forebay::planning::{Runner, Weights};

use self::twin::{Case, ROWS, TOKENS, Twin, TwinBuilder};
use crate::fixture::{KIB, MIB, options, scratch};

/// The KV cache is in F16.
const FLOAT_ERROR: f64 = 3e-3;
/// Activations are rounded to 8 bits before each GEMM.
const QUANTIZED_ERROR: f64 = 3e-2;

/// A transformer layer with every operation of the builder, and both kinds of input.
fn layer(attention: WeightType, ffn: WeightType, inner: usize) -> Case {
    let mut graph = TwinBuilder::new(7);
    let hidden = graph.embed(attention, [TOKENS as usize, 64]);
    let positions = graph.input(64);
    let hidden = graph.add(hidden, &positions);
    let normal = graph.copy(&hidden);
    let normal = graph.normalize(normal, 64);
    let [query, key, value] = [64, 32, 32].map(|width| graph.linear(&normal, attention, width));
    let seen = graph.attention(&query, &key, &value, 16);
    let hidden = graph.add(hidden, &seen);
    let [gate, up] = [inner; 2].map(|width| graph.linear(&hidden, ffn, width));
    let gate = graph.silu(gate);
    let gated = graph.multiply(gate, &up);
    let down = graph.linear(&gated, ffn, 64);
    let hidden = graph.add(hidden, &down);
    graph.finish(&hidden, attention, 50)
}

fn bits(results: &[f32]) -> Vec<u32> {
    results.iter().map(|result| result.to_bits()).collect()
}

/// For a board other than `native`. Returns the share of the multiply-adds on its matrix engine.
pub fn assert_matches_on(board: &Options) -> f64 {
    let case = layer(Q8_0, Q4_0, 64);
    let mut runner = case.start(&board.clone().context(64).chunk(32), 32).unwrap();
    let results = case.run(&mut runner, 32);
    assert!(case.error(&results) < QUANTIZED_ERROR, "{} with {board:?}", case.error(&results));
    runner.reset();
    let output = runner.step(&case.inputs(0..32)).unwrap();
    assert_eq!(bits(&output.results), bits(&results[..32 * 50]), "{board:?}");
    assert!(output.ticks > output.stalled_ticks, "{board:?}");
    output.engine_multiply_adds as f64 / output.multiply_adds as f64
}

/// For a board whose image holds only what a Llama in Q8_0 needs.
pub fn assert_needs_only_what_it_uses(board: &Options) {
    let gemm = |ty, has_silu| {
        let mut graph = TwinBuilder::new(1);
        let x = graph.input(64);
        let x = if has_silu { graph.silu(x) } else { x };
        graph.finish(&x, ty, 8)
    };
    let case = gemm(Q8_0, false);
    assert!(case.error(&case.run(&mut case.start(board, 8).unwrap(), 8)) < QUANTIZED_ERROR);
    for (case, lacking) in [(gemm(Q4_0, false), "Q4_0"), (gemm(Q8_0, true), "Activate")] {
        let error = case.start(board, 8).unwrap_err().to_string();
        assert!(error.contains(lacking), "{error}");
    }
}

#[test]
fn a_layer_matches_the_reference_with_the_same_bits_at_every_budget() {
    let tight = || options().sram(192 * KIB).hbm(192 * KIB).context(64);
    let layouts = [
        (options().cores(1), 1, FullyResident),
        (options().staged(true), 5, FullyResident),
        (options().chips(2), ROWS, FullyResident),
        (options().residency(LayerwiseHost), 8, LayerwiseHost),
        (tight().host_cache(0), 3, DenseDiskStream),
        (tight().host_cache(0).sram(384 * KIB).hbm(0), 2, DenseDiskStream),
        (tight().chips(3).staged(true).residency(DenseDiskStream), 3, DenseDiskStream),
    ];
    for (attention, ffn, max_error) in
        [(F32, F16, FLOAT_ERROR), (Q8_0, Q4_0, QUANTIZED_ERROR), (Bf16, Bf16, QUANTIZED_ERROR)]
    {
        let case = layer(attention, ffn, 3072);
        let whole = case.run(&mut case.start(&options(), ROWS).unwrap(), ROWS);
        assert!(case.error(&whole) < max_error, "{ffn}: {}", case.error(&whole));
        for (options, rows, residency) in &layouts {
            let started = case.start(options, *rows);
            let mut runner = started.unwrap_or_else(|error| panic!("{error}\n{options:?}"));
            assert_eq!(runner.residency(), *residency, "{ffn}, {options:?}");
            assert_eq!(bits(&case.run(&mut runner, *rows)), bits(&whole), "{ffn}, {options:?}");
        }
    }
}

#[test]
fn weights_in_files_stream_under_a_cap_that_they_exceed() {
    let case = layer(F32, F32, 8192);
    let folder = scratch();
    let whole = folder.path().join("whole");
    let part = folder.path().join("part");
    let mut file = case.file();
    let cap = 5 * MIB;
    assert!(file.len() as u64 > cap);

    // The file has zeros where another source must win.
    let [.., moved, copied] = &case.stored[..] else { panic!("it has weights") };
    file[moved.offset as usize..].fill(0);
    fs::write(&whole, file).unwrap();
    fs::write(&part, [&[1, 2, 3], &moved.bytes[..]].concat()).unwrap();
    let weights = Weights::default()
        .file(&whole)
        .file_range(moved.weight, &part, 3..3 + moved.bytes.len() as u64)
        .bytes(copied.weight, &copied.bytes);
    let mut runner = Runner::new(&options().memory(cap), &case.graph, &weights, 4).unwrap();
    assert_eq!(runner.residency(), DenseDiskStream);
    assert!(case.error(&case.run(&mut runner, 4)) < FLOAT_ERROR);
}

#[test]
fn a_step_gives_its_last_results_and_counts_its_work() {
    let case = layer(F32, F32, 64);
    let all = case.run(&mut case.start(&options(), 1).unwrap(), 1);
    let mut runner = case.start(&options(), 2).unwrap();
    assert!(runner.step(&case.inputs(0..30).results(0)).unwrap().results.is_empty());
    let last = runner.step(&case.inputs(30..ROWS).results(2)).unwrap();
    assert_eq!(bits(&last.results), bits(&all[(ROWS - 2) * 50..]));

    // With no attention, steps are independent and never fill the context.
    let mut graph = TwinBuilder::new(1);
    let x = graph.input(5);
    let case = graph.finish(&x, F32, 3);
    let mut runner = case.start(&options().context(4), 4).unwrap();
    assert!(case.error(&case.run(&mut runner, 4)) < 1e-6);
    let output = runner.step(&case.inputs(0..4)).unwrap();
    assert_eq!((output.multiply_adds, output.engine_multiply_adds), (4 * 5 * 3, 0));
    assert!(output.ticks > 0 && runner.ticks_per_second() > 0);
    assert_eq!(case.start(&options(), 5000).unwrap().max_rows(), 5000);
}

/// Operations on any of the values so far, with odd widths, repeated operands and dead ends.
fn random_graph(seed: u64) -> Case {
    let mut graph = TwinBuilder::new(seed);
    let mut rng = graph.rng.fork();
    let mut values: Vec<Twin> = Vec::new();
    for _ in 0..rng.usize(1..14) {
        let width = rng.choice([1, 2, 7, 8, 8, 24, 24, 96]).unwrap();
        let ty = rng.choice([F32, F16]).unwrap();
        let op = if values.is_empty() { rng.u32(..2) } else { rng.u32(..12) };
        rng.shuffle(&mut values);
        let made = match (op, values.pop()) {
            (0, first) => {
                values.extend(first);
                graph.input(width)
            }
            (1, first) | (_, first @ None) => {
                values.extend(first);
                graph.embed(ty, [rng.usize(TOKENS as usize..40), width])
            }
            (2, Some(first)) => graph.silu(first),
            (3, Some(first)) => {
                let groups = (1..=first.width()).filter(|it| first.width() % it == 0);
                let group = rng.choice(Vec::from_iter(groups)).unwrap();
                graph.normalize(first, group)
            }
            (4..7, Some(first)) => {
                let made = graph.linear(values.last().unwrap_or(&first), ty, first.width());
                let other = values.iter().find(|it| it.width() == first.width()).unwrap_or(&made);
                if op == 4 { graph.multiply(first, other) } else { graph.add(first, other) }
            }
            (_, Some(first)) => {
                let made = match op {
                    7 => graph.copy(&first),
                    8.. if first.width() % 2 == 0 && op < 11 => {
                        let head_dim = if first.width() % 8 == 0 && rng.bool() { 4 } else { 2 };
                        let narrow = graph.linear(&first, ty, head_dim);
                        let wide = graph.linear(&first, ty, 3 * first.width());
                        match rng.u32(..3) {
                            0 => graph.attention(&first, &first, &first, head_dim),
                            1 => graph.attention(&first, &narrow, &narrow, head_dim),
                            _ => graph.attention(&wide, &first, &first, head_dim),
                        }
                    }
                    _ => graph.linear(&first, ty, width),
                };
                values.push(first);
                made
            }
        };
        values.push(made);
    }
    let mut sum = graph.linear(&values[0], F32, 6);
    for value in values[1..].iter().filter(|_| rng.u32(..8) > 0) {
        let term = graph.linear(value, F32, 6);
        sum = graph.add(sum, &term);
    }
    graph.finish(&sum, F32, rng.usize(1..20))
}

#[test]
fn random_graphs_match_the_reference_whole_streamed_and_sharded() {
    for seed in 0..40 {
        println!("seed {seed}");
        let case = random_graph(seed);
        let whole = case.run(&mut case.start(&options().cores(1), ROWS).unwrap(), ROWS);
        assert!(case.error(&whole) < FLOAT_ERROR, "{}", case.error(&whole));
        let streamed = options().sram(256 * KIB).hbm(0).host_cache(seed % 2 * MIB).staged(true);
        let sharded = options().chips(2 + seed as u32 % 3);
        for options in [streamed, sharded] {
            let mut runner = case.start(&options.cores(1).context(64), 9).unwrap();
            assert_eq!(bits(&case.run(&mut runner, 9)), bits(&whole));
        }
    }
}
