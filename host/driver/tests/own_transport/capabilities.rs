//! The host plans by what a board states: its matrix engine, its operations and its weight types.

use forebay_driver::engine::{MoeExpertStrategy, PhaseInput};
use forebay_shared::device::{Capabilities, WeightTypes};
use forebay_shared::plan::ProgramId;
use forebay_shared::program::{Choice, ExpertKernel, Segments, View};

use super::*;

fn with_engine() -> Device {
    Device::open("simulator", Simulator::with(LAYOUT, Some(Arc::default()))).unwrap()
}

/// Loads the model on a board that states less than its firmware has.
fn refusal(model: &Model, lessen: impl FnOnce(&mut Capabilities)) -> String {
    let simulator = Simulator::power_on(LAYOUT);
    let control = simulator.memory.control();
    let mut stated = loop {
        match control.capabilities() {
            Some(stated) => break stated,
            None => std::thread::yield_now(),
        }
    };
    lessen(&mut stated);
    control.state_capabilities(&stated);
    let device = Device::open("simulator", simulator).unwrap();
    let files = [WeightFile::at(model.file.path()).unwrap()];
    let started = Engine::start(model.plan(1), Setup::on_devices(vec![device], &files));
    started.err().expect("the plan was loaded").to_string()
}

#[test]
fn an_operation_or_a_weight_type_that_the_image_lacks_is_refused_by_name() {
    let model = Model::new();
    let activate = model.graph.ops.iter().find(|op| op.name() == "Activate").unwrap();
    let message =
        refusal(&model, |stated| stated.operations[0] &= !(1 << activate.encode().kind()));
    assert!(message.contains("lacks the operation Activate"), "{message}");
    let only_q8 = WeightTypes::of(&[WeightType::Q8_0]);
    let message = refusal(&model, |stated| stated.weight_types = only_q8);
    assert!(message.contains("lacks the weight type F32"), "{message}");
}

#[test]
fn chips_with_different_engines_are_refused() {
    let model = Model::new();
    let devices = vec![with_engine(), Device::open("plain", Simulator::power_on(LAYOUT)).unwrap()];
    let files = [WeightFile::at(model.file.path()).unwrap()];
    let started = Engine::start(model.plan(2), Setup::on_devices(devices, &files));
    assert!(matches!(started.err(), Some(EngineError::OtherEngine { chip: 1 })));
}

#[test]
fn the_firmware_counts_what_its_engine_does() {
    let model = Model::new();
    let files = [WeightFile::at(model.file.path()).unwrap()];
    let setup = Setup::on_devices(vec![with_engine()], &files);
    let mut engine = Engine::start(model.plan(1), setup).unwrap();
    engine.step(&[BatchEntry::new(FIRST, &[5, 90, 17], 1)]).unwrap();
    model.assert_results(&engine, &[(17, 2)]);
    let expected = (3 * 2 * INNER * HIDDEN + VOCABULARY * HIDDEN) as u64;
    let totals = engine.totals();
    assert_eq!([totals.engine_multiply_adds, totals.multiply_adds], [expected; 2]);
    assert_eq!(engine.arithmetic().split_once('+').unwrap().1, "slow");
}

const ROWS: usize = 3;
const WIDTH: usize = 2;

/// `Y = X W^T`, then `dW = Y^T X`, then `dX = Y W`, for one expert. Returns `dX` and `dW`, and the
/// engine's multiply-adds in each phase.
fn train(forward: MoeExpertStrategy, backward: MoeExpertStrategy) -> (Vec<f32>, Vec<u64>) {
    let mut graph = Builder::default();
    let shape = [1, WIDTH as u32, WIDTH as u32];
    let [w, dw] = ["w", "dw"].map(|it| graph.weight(Weight::mutable(it, WeightType::F32, shape)));
    let routes = graph.host_value("routes", Choice::WORDS);
    let [x, y] = ["x", "y"].map(|name| graph.host_value(name, WIDTH as u32));
    let segments = Segments { routes, first: 0, experts: 1 };
    graph.begin_phase(&[routes, x]);
    graph.expert_linear_into(y, segments, &Input::new(x), w);
    graph.end_phase(&[y]);
    graph.begin_phase(&[routes, x, y]);
    graph.expert_weight_gradient_into(dw, segments, y, x);
    graph.end_phase(&[]);
    graph.begin_phase(&[routes, y]);
    graph.expert_input_gradient_into(x, Epilogue::STORE, segments, y, w);
    let last = graph.end_phase(&[x]);

    let model = Model { graph: graph.finish_phases(), ..Model::new() };
    let mut setup = Setup::on_devices(vec![with_engine()], &[]);
    setup.expert_strategy = forward;
    setup.expert_backward_strategy = backward;
    let mut engine = Engine::start(model.plan(1), setup).unwrap();
    let weights = [1.0_f32, 2.0, 3.0, 4.0];
    engine.write_state(engine.weight_pages(w)[0], bytemuck::cast_slice(&weights)).unwrap();
    let rows = |engine: &Engine, view: View| engine.value_rows(last, view).collect::<Vec<_>>();
    for (slot, input) in [[1.0_f32, 0.0], [0.0, 1.0], [1.0, 1.0]].iter().enumerate() {
        let choice = Choice { expert: 0, weight: 1.0, slot: slot as u32 };
        rows(&engine, routes)[slot].copy_in(bytemuck::bytes_of(&choice));
        rows(&engine, x)[slot].copy_in(bytemuck::bytes_of(input));
    }

    let input = PhaseInput::new(ROWS as u32, [0].into_iter().collect(), ExpertKernel::VECTOR);
    let run = |phase| {
        let before = engine.totals().engine_multiply_adds;
        engine.run_phase(ProgramId::phase(phase), input).unwrap();
        engine.totals().engine_multiply_adds - before
    };
    let counts = (0..3).map(run).collect();
    let mut results = vec![0.0; (ROWS + WIDTH) * WIDTH];
    let (dx, gradient) = results.split_at_mut(ROWS * WIDTH);
    rows(&engine, x).iter().zip(dx.chunks_mut(WIDTH)).for_each(|(row, to)| row.copy_out(to));
    engine.read_state_into(engine.weight_pages(dw)[0], bytemuck::cast_slice_mut(gradient)).unwrap();
    (results, counts)
}

#[test]
fn both_passes_of_training_go_to_the_engine_unless_their_strategy_is_scalar() {
    use MoeExpertStrategy::{Auto, Scalar, TensorCore};
    // Y is [[1, 3], [2, 4], [3, 7]].
    let expected = [10.0, 14.0, 14.0, 20.0, 24.0, 34.0, 4.0, 5.0, 10.0, 11.0];
    let each = (ROWS * WIDTH * WIDTH) as u64;
    for (forward, backward, counts) in [
        (TensorCore, Auto, [each; 3]),
        (Scalar, Auto, [0, each, each]),
        (Auto, Scalar, [each, 0, 0]),
    ] {
        assert_eq!(train(forward, backward), (expected.to_vec(), counts.to_vec()));
    }
}

#[test]
fn a_slow_board_lengthens_the_timeout_within_a_limit() {
    for (stated, expected) in [(0, 10), (3, 10), (900, 900), (u32::MAX, 6 * 3600)] {
        let simulator = Simulator::power_on(LAYOUT);
        let control = simulator.memory.control();
        while control.descriptor().is_none() {
            std::thread::yield_now();
        }
        control.state_timeout(stated);
        let device = Device::open("simulator", simulator).unwrap();
        assert_eq!(device.timeout().as_secs(), expected);
    }
}
