//! An operation for a matrix engine, on a board that has none.

use forebay_shared::device::{Event, Failure};
use forebay_shared::program::{Combine, Epilogue, Unit};

use crate::bench::{Bench, STEP, view};

const REFUSAL: Event = Event::Failed(Failure::NotForEngine { program: 0, op: 0 });

fn bench() -> Bench {
    Bench::new(Combine { input: view(0), out: view(1), merge: Epilogue::ADD, scale: 1.0 })
}

#[test]
fn it_is_refused_at_load() {
    let bench = bench();
    bench.assign(Unit::ENGINE);
    assert_eq!(bench.serve(|turn| (turn == 0).then_some(bench.load)), [REFUSAL]);
}

#[test]
fn it_is_refused_if_the_host_assigns_it_after_the_load() {
    let bench = bench();
    let answers = bench.serve(|turn| {
        if turn == 1 {
            bench.assign(Unit::ENGINE);
        }
        [bench.load, STEP].get(turn).copied()
    });
    assert_eq!(answers, [Event::Loaded, REFUSAL]);
}
