//! The firmware's own refusal of what its image lacks. `cargo xtask test` runs this in a full build,
//! and in one without `Activate` and Q5_0.

use forebay_shared::device::{AdminCommand, Command, Event, Failure, KernelTest};
use forebay_shared::program::{Activate, Epilogue, Function, Lookup, OpError, PageSetId};
use forebay_shared::verify::VerifyError;
use forebay_shared::weight::WeightType;

use crate::bench::{Bench, view};

const IS_FULL: bool = option_env!("FOREBAY_IMAGE_OPERATIONS").is_none();

const ACTIVATE: Activate = Activate { values: view(0), function: Function::SILU };

fn load(bench: &Bench) -> Event {
    bench.serve(|turn| (turn == 0).then_some(bench.load))[0]
}

fn refusal(error: OpError) -> Event {
    Event::Failed(Failure::Unsound(VerifyError::Op { program: 0, op: 0, error }))
}

#[test]
fn a_plan_loads_only_if_the_image_has_its_operation() {
    let bench = Bench::new(ACTIVATE);
    let expected = if IS_FULL { Event::Loaded } else { refusal(OpError::KindNotInImage) };
    assert_eq!(load(&bench), expected);
    let stated = bench.memory().control().capabilities().unwrap();
    assert_eq!(stated.has_operation(8), IS_FULL);
    assert!(stated.has_operation(7) && stated.has_operation(9));
}

#[test]
fn a_plan_loads_only_if_the_image_has_its_weight_type() {
    let type_code = WeightType::Q5_0 as u32;
    let rows = PageSetId(0);
    let bench =
        Bench::new(Lookup { rows, type_code, out: view(0), merge: Epilogue::STORE, scale: 1.0 });
    bench.size_page_set(22);
    let expected =
        if IS_FULL { Event::Loaded } else { refusal(OpError::TypeNotInImage(type_code)) };
    assert_eq!(load(&bench), expected);
    let stated = bench.memory().control().capabilities().unwrap().weight_types;
    assert_eq!(stated.contains(WeightType::Q5_0), IS_FULL);
    assert!(stated.contains(WeightType::Q5_1));
}

#[test]
fn a_kernel_test_runs_only_if_the_image_has_its_weight_type() {
    let test = KernelTest::Product { type_code: WeightType::Q5_0 as u32, rows: 1 };
    let command = Command::Admin(AdminCommand::Exercise(test));
    let answers = Bench::new(ACTIVATE).serve(|turn| (turn == 0).then_some(command));
    assert_eq!(
        answers,
        [if IS_FULL { Event::Done(0) } else { Event::Failed(Failure::Unsupported) }]
    );
}
