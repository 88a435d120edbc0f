//! What is uploaded and when: pinned weights, shared activations, and GEMMs in flight together.

use std::thread;

use forebay_firmware::matrix_engine::MatrixEngine;
use forebay_shared::weight::WeightType::{F32, Mxfp4, Mxfp4Split, Q4K, Q8_0};
use forebay_vulkan::{ShaderPath, VulkanEngine};

use crate::case::{Case, PATHS, open, settings, wait};

fn with_cap(path: ShaderPath, pinned_bytes: u64) -> VulkanEngine {
    let mut settings = settings(path);
    settings.pinned_bytes = pinned_bytes;
    open(&settings)
}

/// The bytes that checking a case uploads.
fn uploads(engine: &VulkanEngine, case: &Case) -> usize {
    let before = engine.uploaded_bytes();
    case.check(engine).unwrap();
    (engine.uploaded_bytes() - before) as usize
}

#[test]
#[ignore = "needs a Vulkan device"]
fn only_unnamed_operands_are_uploaded_again() {
    let engine = with_cap(ShaderPath::IntegerDot, 1 << 20);
    let mut case = Case::new(Q8_0, 5, 7, 96);
    let activations = 5 * 2 * 96;
    let weights = 7 * 3 * 34;
    case.check(&engine).unwrap();
    assert_eq!(uploads(&engine, &case), activations + weights);
    case.page = Some(3);
    assert_eq!([(); 2].map(|()| uploads(&engine, &case)), [activations + weights, activations]);
    case.activations_id = Some(1);
    assert_eq!([(); 2].map(|()| uploads(&engine, &case)), [activations, 0]);

    case.set_activations(|row, column| (row + column) as f32);
    case.activations_id = Some(2);
    assert_eq!(uploads(&engine, &case), activations);

    // Another plan may give the same names to other bytes.
    engine.unpin_all();
    case.weights()[5] ^= 0x55;
    case.set_activations(|row, column| (row * column) as f32);
    assert_eq!(uploads(&engine, &case), activations + weights);
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_pinned_page_arrives_in_any_cut_with_two_tiles_in_flight() {
    for path in PATHS {
        let engine = with_cap(path, 1 << 20);
        // Rows of 51, 102 and 48 bytes start at every alignment.
        for (page, ty) in [Mxfp4, Q8_0, Mxfp4Split].into_iter().enumerate() {
            let mut case = Case::new(ty, 9, 150, 96);
            case.page = Some(page as u32);
            case.activations_id = Some(page as u64);
            for cut in [[3..70, 70..71], [71..150, 1..80], [0..150, 77..149]] {
                let [first, second] = cut;
                let first = case.start(&engine, 0, 0, first);
                let second = case.start(&engine, 0, 1, second);
                second.check().and(first.check()).unwrap();
            }
        }
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn cores_stream_tiles_through_their_queues_at_once() {
    let mut settings = settings(ShaderPath::IntegerDot);
    settings.queues = 3;
    let engine = &open(&settings);
    thread::scope(|scope| {
        for (queue, ty) in [Q8_0, Q4K, F32].into_iter().enumerate() {
            scope.spawn(move || {
                let mut case = Case::new(ty, 7 + queue, 200, 256);
                case.activations_id = Some(queue as u64);
                let mut last = case.start(engine, queue, 0, 0..20);
                for tile in 1..10 {
                    let next = case.start(engine, queue, tile % 2, 20 * tile..20 * tile + 20);
                    std::mem::replace(&mut last, next).check().unwrap();
                }
                last.check().unwrap();
            });
        }
    });
}

#[test]
#[ignore = "needs a Vulkan device"]
fn operands_larger_than_the_staging_ring_and_a_block_take_several_steps() {
    let engine = with_cap(ShaderPath::IntegerDot, 70 << 20);
    let k = engine.capabilities().max_k as usize;
    // 8.25 MiB of activations, then of weights with scales of their own.
    Case::new(F32, 33, 2, k).check(&engine).unwrap();
    Case::new(Mxfp4Split, 1, 264, k).check(&engine).unwrap();

    // Row 256 of this page is the first in the second block of 64 MiB.
    let mut case = Case::new(F32, 1, 260, k);
    case.page = Some(0);
    case.start(&engine, 0, 0, 253..259).check().unwrap();
}

#[test]
#[ignore = "needs a Vulkan device"]
fn the_largest_result_may_go_to_the_callers_own_memory() {
    let engine = open(&settings(ShaderPath::IntegerDot));
    let capabilities = engine.capabilities();
    let m = capabilities.max_m as usize;
    let n = capabilities.max_n as usize;
    let case = Case::new(Q8_0, m, n, 32);
    let mut out = vec![f32::NAN; m * n];
    // SAFETY: both live until the wait has ended.
    let ticket = unsafe { engine.start(0, case.gemm(0..n, &mut out)) }.unwrap();
    wait(&engine, 0, ticket).unwrap();
    case.compare(0..n, &out).unwrap();
}
