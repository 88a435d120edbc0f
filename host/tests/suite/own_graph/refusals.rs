//! Mistakes in a graph, its weights, its options and its inputs.

use std::fmt::Debug;
use std::fs;

use forebay::planning::WeightType::{self, F16, F32, Q8_0};
use forebay::planning::{Graph, GraphBuilder, Inputs, Runner, Weight, Weights};
use forebay::training::f16;
use forebay::{Error, ErrorKind, Model};

use super::twin::{ROWS, TOKENS};
use super::{FLOAT_ERROR, layer};
use crate::fixture::{Fixture, KIB, options, scratch};

#[track_caller]
fn refused<T: Debug>(outcome: Result<T, Error>, words: &str) -> ErrorKind {
    let error = outcome.unwrap_err();
    assert!(error.to_string().contains(words), "no `{words}` in: {error}");
    error.kind()
}

#[track_caller]
fn misused<T: Debug>(outcome: Result<T, Error>, words: &str) {
    assert_eq!(refused(outcome, words), ErrorKind::Usage);
}

fn gemm(ty: WeightType, shape: [u32; 2], columns: u32) -> (Graph, Weight) {
    let mut graph = GraphBuilder::default();
    graph.weight("unused", F32, [0, 0], 0);
    let matrix = graph.weight("matrix", ty, shape, 8);
    let x = graph.input("x", columns);
    (graph.finish(&x, matrix).unwrap(), matrix)
}

#[test]
fn a_builder_refuses_what_another_made_and_impossible_inputs() {
    let mut other = GraphBuilder::default();
    let foreign_weights = [0, 1].map(|_| other.weight("table", F32, [4, 4], 0));
    let foreign_value = other.embed(foreign_weights[0]);
    let finish = |build: &dyn Fn(&mut GraphBuilder)| {
        let mut graph = GraphBuilder::default();
        let table = graph.weight("table", F32, [4, 4], 0);
        build(&mut graph);
        let hidden = graph.embed(table);
        graph.finish(&hidden, table)
    };
    for weight in foreign_weights {
        misused(finish(&|graph| _ = graph.embed(weight)), "`embed` was given a weight of another");
    }
    misused(finish(&|graph| _ = graph.copy("copy", &foreign_value)), "a value of another");
    misused(finish(&|graph| _ = [graph.input("x", 1), graph.input("x", 2)]), "two inputs");
    for columns in [0, u32::MAX] {
        misused(finish(&|graph| _ = graph.input("x", columns)), "input x cannot have");
    }
}

#[test]
fn weights_that_are_missing_or_do_not_match_are_refused_by_name() {
    let (graph, matrix) = gemm(F32, [2, 3], 3);
    let start = |weights: Weights| Runner::new(&options(), &graph, &weights, 1);
    let none = Weights::default;
    let folder = scratch();
    let file = folder.path().join("weights");
    fs::write(&file, [0; 31]).unwrap();

    start(none().file_range(matrix, &file, 7..31)).unwrap();
    misused(start(none()), "weight matrix has no contents");
    misused(start(none().values(matrix, &[0f32; 5])), "matrix was given 20 bytes");
    misused(start(none().values(matrix, &[f16::ONE; 12])), "declared as F32");
    misused(start(none().bytes(gemm(F32, [2, 3], 3).1, &[0; 24])), "another graph");
    misused(start(none().file(&file)), "matrix lies at bytes 8..32");
    misused(start(none().file_range(matrix, &file, 0..23)), "given 23 bytes");
    misused(start(none().file_range(matrix, &file, u64::MAX - 24..u64::MAX)), "has only 31");
    misused(start(none().file(folder.path())), "not a regular file");
    refused(start(none().file(folder.path().join("absent"))), "absent");
    let nowhere = options().spill_dir(folder.path().join("nowhere"));
    refused(Runner::new(&nowhere, &graph, &none().bytes(matrix, &[0; 24]), 1), "nowhere");

    for (ty, shape) in [(F16, [0, 3]), (Q8_0, [1, 33]), (F32, [u32::MAX; 2])] {
        let (graph, _) = gemm(ty, shape, 3);
        misused(Runner::new(&options(), &graph, &none().file(&file), 1), "cannot have the shape");
    }
    let (graph, matrix) = gemm(F32, [2, 3], 4);
    misused(Runner::new(&options(), &graph, &none().bytes(matrix, &[0; 24]), 1), "shapes");
}

#[test]
fn operands_whose_shapes_disagree_are_refused() {
    let widths = [1, 2, 6, 17, 32];
    let mut refusals = 0;
    for (a, b) in widths.into_iter().flat_map(|a| widths.map(|b| (a, b))) {
        for op in 0..5 {
            let mut graph = GraphBuilder::default();
            let weight = graph.weight("weight", F32, [1, b], 0);
            let head = graph.weight("head", F32, [1, a], 0);
            let [x, y] = [("x", a), ("y", b)].map(|(name, width)| graph.input(name, width));
            let (value, is_sound) = match op {
                0 => (graph.add(x, &y), a == b),
                1 => (graph.normalize(x, weight, 1e-5), a % b == 0),
                2 => (graph.attention(&x, &y, &y, 2), a % b == 0 && b % 2 == 0),
                3 => (graph.attention(&x, &x, &x, [0, 1, u32::MAX][b as usize % 3]), false),
                _ => {
                    graph.linear("unused", &x, weight);
                    (x, a == b)
                }
            };
            let graph = graph.finish(&value, head).unwrap();
            let planned = forebay::planning::plan(&graph, &options().chips(1 + b % 2).context(8));
            assert_eq!(planned.is_ok(), is_sound, "operation {op} on {a} and {b} columns");
            if !is_sound {
                refused(planned, "shapes");
                refusals += 1;
            }
        }
    }
    assert!(refusals > 50);
}

#[test]
fn options_that_a_graph_cannot_follow_are_refused() {
    let case = layer(F32, F32, 64);
    let draft = Model::open(Fixture::named("llama").gguf().unwrap()).unwrap();
    misused(case.start(&options().draft(draft), 1), "draft");
    misused(case.start(&options().plan("saved.plan"), 1), "saved plan");
    misused(case.start(&options().context(4), 5), "context of 4");
    misused(case.start(&options().cores(0), 1), "--cores is 0");
    misused(case.start(&options().board("no-such-board"), 1), "no-such-board");
    for rows in [0, usize::MAX] {
        misused(case.start(&options(), rows), "cannot take");
    }
    for (options, rows) in [(options().sram(KIB), 1), (options(), 1 << 20)] {
        assert_eq!(refused(case.start(&options, rows), "does not fit"), ErrorKind::DoesNotFit);
    }
}

#[test]
fn a_step_that_is_refused_changes_nothing() {
    let case = layer(F32, F32, 64);
    let mut runner = case.start(&options().context(ROWS as u32).chunk(8), 4).unwrap();
    assert_eq!(runner.max_rows(), 8);
    let row = [0.0; 64];
    let tokens = |tokens| Inputs::default().tokens(tokens);
    for (inputs, words) in [
        (Inputs::default().values("x0", &row), "needs tokens"),
        (tokens(&[0]), "input x0 was not given"),
        (tokens(&[0]).values("x1", &row), "no input x1"),
        (tokens(&[0, 0]).values("x0", &row), "shape [2, 64]"),
        (tokens(&[TOKENS]).values("x0", &row), "token 11 is not in w0"),
        (case.inputs(0..0), "at least one row"),
        (case.inputs(0..9).results(1), "9 rows, and the plan has room for 8"),
        (case.inputs(0..5), "5 results, and the plan has room for 4"),
        (case.inputs(0..2).results(3), "3 results of only 2 rows"),
    ] {
        misused(runner.step(&inputs), words);
    }
    assert!(case.error(&case.run(&mut runner, 4)) < FLOAT_ERROR);
    misused(runner.step(&case.inputs(0..1)), "do not fit in a context of 37");
    runner.reset();
    assert!(case.error(&case.run(&mut runner, 3)) < FLOAT_ERROR);

    let (graph, matrix) = gemm(F32, [2, 3], 3);
    let weights = Weights::default().bytes(matrix, &[0; 24]);
    let mut runner = Runner::new(&options(), &graph, &weights, 2).unwrap();
    misused(runner.step(&tokens(&[0]).values("x", &row[..3])), "embeds no tokens");
    misused(runner.step(&Inputs::default().values("x", &row[..4])), "shape [2, 3]");
}
