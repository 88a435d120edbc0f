//! The `training` feature. `cargo xtask test` runs this with it and without.

use forebay_shared::device::{AdminCommand, Command, Event, Failure, KernelTest};
use forebay_shared::program::{Choice, Combine, Epilogue, Scatter};

use crate::bench::{Bench, view};

#[test]
fn a_plan_that_trains_loads_only_with_the_feature() {
    let routes = view(1).columns(0, Choice::WORDS);
    let bench = Bench::new(Scatter { input: view(0), routes, out: view(2), weighted: 0 });
    let gradients = Command::Admin(AdminCommand::Exercise(KernelTest::Gradients));
    let answers = bench.serve(|turn| [bench.load, gradients].get(turn).copied());
    if cfg!(feature = "training") {
        assert_eq!(answers, [Event::Loaded, Event::Done(0)]);
    } else {
        assert_eq!(answers, [Event::Failed(Failure::Unsupported); 2]);
    }
}

#[test]
fn a_plan_that_only_infers_loads_either_way() {
    let bench =
        Bench::new(Combine { input: view(0), out: view(1), merge: Epilogue::ADD, scale: 1.0 });
    assert_eq!(bench.serve(|turn| (turn == 0).then_some(bench.load)), [Event::Loaded]);
}
