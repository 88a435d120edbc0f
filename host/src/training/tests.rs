//! Launches that fail, which no caller can bring about.

use bytemuck::Zeroable;
use forebay_shared::program::{Choice, ExpertKernel, OpRecord};

use super::trainer::{Direction, RoutedRows};
use super::*;
use crate::{Error, MoeExpertStrategy, Options};

const OFFSETS: [usize; 3] = [0, 1, 2];

fn under_auto<T: Element>() -> (SegmentedGemm<T>, [T; 4]) {
    let mut values = [T::zeroed(); 4];
    let mut y = [0.0; 2];
    T::narrow(&[1.0, 2.0, 3.0, 4.0], &mut values);
    let options = Options::default().cores(2).expert_strategy(MoeExpertStrategy::Auto);
    let mut gemm = SegmentedGemm::new(&options, Stack::new([2, 1, 2], &values), 2).unwrap();
    T::widen(&gemm.forward(&values, &OFFSETS).unwrap(), &mut y);
    assert_eq!(y, [5.0, 25.0]);
    (gemm, values)
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T, Error>, words: &str) {
    let message = outcome.err().expect("there is a result").to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn a_launch_that_fails_under_auto_is_an_error_and_nothing_stands_in() {
    let (mut gemm, x) = under_auto::<bf16>();
    let ops = gemm.trainer.engine.planned().plan.chips[0].plan.programs[gemm.forward.index()].ops;
    let words = gemm.trainer.engine.device_memory().tables.clone();
    let matmul = ops.capacity() - 2;
    let sound = ops.get(words.words(), matmul).unwrap();
    ops.set(words.words(), matmul, &OpRecord::zeroed()).unwrap();
    assert_fails(gemm.forward(&x, &OFFSETS), "gave up");
    ops.set(words.words(), matmul, &sound).unwrap();
    assert_fails(gemm.forward(&x, &OFFSETS), "an earlier step failed");
}

#[test]
fn a_matrix_unit_that_auto_counted_on_is_not_replaced_by_vectors() {
    for direction in [Direction::Forward, Direction::Backward] {
        let (mut gemm, x) = under_auto::<f32>();
        assert_eq!(gemm.trainer.kernels, [ExpertKernel::VECTOR; 2]);
        // As if the board had claimed a unit for F32.
        gemm.trainer.kernels[direction as usize] = ExpertKernel::MATRIX;
        let both =
            gemm.forward(&x, &OFFSETS).and_then(|y| gemm.backward(&x, &OFFSETS, &y, Wanted::INPUT));
        assert_fails(both, "no matrix instructions");
    }
}

#[test]
fn the_firmware_refuses_a_choice_of_no_expert() {
    let (mut gemm, _) = under_auto::<f32>();
    let choice = Choice { expert: u32::MAX, weight: 1.0, slot: 0 };
    gemm.trainer.write::<f32>(gemm.routes, bytemuck::cast_slice(&[choice]));
    assert_fails(
        gemm.trainer.run(gemm.forward, Direction::Forward, RoutedRows::unrouted(2)),
        "segments",
    );
}

#[test]
fn a_phase_that_names_an_expert_without_rows_fails_and_does_not_hang() {
    let weights = vec![1.0f32; 4 * 256 * 512];
    let options = Options::default().cores(1).sram(256 << 10).hbm(1 << 20);
    let mut gemm = SegmentedGemm::new(&options, Stack::new([4, 256, 512], &weights), 1).unwrap();
    let choice = Choice { expert: 2, weight: 1.0, slot: 0 };
    gemm.trainer.write::<f32>(gemm.routes, bytemuck::cast_slice(&[choice]));
    let routed = RoutedRows { rows: 1, experts: [2, 3].into_iter().collect() };
    assert_fails(
        gemm.trainer.run(gemm.forward, Direction::Forward, routed),
        "experts that have rows",
    );
}
