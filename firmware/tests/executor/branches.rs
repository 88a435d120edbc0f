//! The firmware checks a step's branch rows for itself.

use forebay_shared::device::{BranchRow, Command, Event, Failure};
use forebay_shared::program::{
    Combine, Convolve, Epilogue, ExpertKernel, ExpertMode, PageSetId, WeightId,
};

use crate::bench::{Bench, ROWS, WIDTH, view};

/// The answer to a step of `rows` rows and `branches` branch rows. The first of those names `run`.
fn answer(bench: Bench, rows: u32, branches: u32, run: u16) -> Event {
    bench.set_tree(rows, BranchRow { run, parent: 0 });
    let experts = ExpertMode::silent(ExpertKernel::VECTOR);
    let step = Command::Step { program: 0, runs: 1, branches, outputs: 0, trace: false, experts };
    bench.serve(|turn| [bench.load, step].get(turn).copied())[1]
}

#[test]
fn a_branch_row_needs_a_record_a_run_and_room() {
    let bench =
        || Bench::new(Combine { input: view(0), out: view(1), merge: Epilogue::ADD, scale: 1.0 });
    assert!(matches!(answer(bench(), ROWS - 1, 1, 0), Event::StepDone(_)));
    for case @ (rows, branches, run) in
        [(ROWS - 1, 2, 0), (ROWS - 1, 1, 1), (ROWS, 1, 0), (0, 1, 0)]
    {
        let answer = answer(bench(), rows, branches, run);
        assert_eq!(answer, Event::Failed(Failure::BadStep), "{case:?}");
    }
}

#[test]
fn recurrent_state_takes_no_branch_row() {
    let bench = || {
        let bench =
            Bench::new(Convolve { values: view(0), taps: WeightId(0), state: PageSetId(0) });
        bench.place_page(0, 0);
        bench.place_page(1, u64::from(8 * WIDTH));
        bench
    };
    assert!(matches!(answer(bench(), ROWS - 1, 0, 0), Event::StepDone(_)));
    assert_eq!(answer(bench(), ROWS - 1, 1, 0), Event::Failed(Failure::BadStep));
}
