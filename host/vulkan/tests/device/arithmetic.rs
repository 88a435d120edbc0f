//! Every weight type, on both shader paths, against the scalar kernels.

use fastrand::Rng;
use forebay_shared::device::WeightTypes;
use forebay_shared::weight::WeightType;
use forebay_vulkan::{Settings, ShaderPath};

use crate::case::{Case, PATHS, is_quantized, open, settings};

/// Rows of activations and of weights around the edges of an invocation, a fragment and a tile,
/// each with a number of blocks.
const SHAPES: [(usize, usize, usize); 7] =
    [(1, 1, 1), (3, 65, 3), (5, 17, 2), (17, 63, 1), (33, 9, 5), (64, 64, 1), (65, 129, 1)];

fn ragged(ty: WeightType) -> impl Iterator<Item = Case> {
    // Floats also end inside a staged tile, and at an odd column.
    let columns = if ty.is_float() { 33 } else { ty.block_weights() };
    SHAPES.into_iter().map(move |(m, n, blocks)| Case::new(ty, m, n, blocks * columns))
}

/// Scales that are subnormal, that overflow, and that are not finite: the soft-float path.
fn extreme(ty: WeightType) -> impl Iterator<Item = Case> {
    let mut rng = Rng::with_seed(ty as u64);
    [false, true].into_iter().map(move |any_weights| {
        let mut case = Case::new(ty, 24, 21, 3 * ty.block_weights());
        if any_weights {
            rng.fill(case.weights());
            rng.fill(&mut case.scales);
        }
        let exponents = [-149, -130, -119, -116, -110, -60, 0, 60, 100, 120, 127];
        case.set_activations(|row, column| match exponents.get(row / 2) {
            Some(&exponent) => ((2.0 * rng.f64() - 1.0) * 2f64.powi(exponent)) as f32,
            None if column == 40 => [f32::INFINITY, f32::NAN][row % 2],
            None => 0.0,
        });
        case
    })
}

/// Sums with a last place of 2, and a term within a rounding error of 1 or -1. Rounding the term, or
/// the sum of both errors, makes a tie that the exact sum does not have.
fn near_ties() -> Case {
    let mut case = Case::new(WeightType::Q8_0, 64, 128, 64);
    let f16_one = 0x3c00u16.to_le_bytes();
    for (row, blocks) in case.weights().chunks_exact_mut(68).enumerate() {
        let level = (row as i8 / 2 + 1) * [1, -1][row % 2];
        blocks.fill(0);
        for (block, level) in blocks.chunks_exact_mut(34).zip([2, level]) {
            block[..3].copy_from_slice(&[f16_one[0], f16_one[1], level as u8]);
        }
    }
    case.set_activations(|row, column| match column {
        0 => (127 << 17) as f32,
        32 => 1.0 / (row + 1) as f32,
        _ => 0.0,
    });
    case
}

fn check_all(settings: &Settings, cases: impl Iterator<Item = Case>) {
    let engine = open(settings);
    assert_eq!(Some(engine.info().shader_path), settings.shader_path);
    let failures: Vec<_> = cases.filter_map(|case| case.check(&engine).err()).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn quantized() -> impl Iterator<Item = Case> {
    let types = WeightTypes::DEFAULT.iter().filter(|&ty| is_quantized(ty));
    types.flat_map(|ty| ragged(ty).chain(extreme(ty))).chain([near_ties()])
}

#[test]
#[ignore = "needs a Vulkan device"]
fn cooperative_matrices_give_the_cores_bits() {
    check_all(&settings(ShaderPath::CooperativeMatrix), quantized());
}

#[test]
#[ignore = "needs a Vulkan device"]
fn integer_dot_products_give_the_cores_bits() {
    check_all(&settings(ShaderPath::IntegerDot), quantized());
}

#[test]
#[ignore = "needs a Vulkan device"]
fn floats_are_summed_as_accurately_as_f32_allows() {
    let types = WeightTypes::DEFAULT.iter().filter(|&ty| !is_quantized(ty));
    check_all(&settings(ShaderPath::IntegerDot), types.flat_map(ragged));
}

#[test]
#[ignore = "needs a Vulkan device"]
fn emulated_multiply_adds_round_once() {
    for path in PATHS {
        let mut settings = settings(path);
        settings.emulate_fma = true;
        check_all(&settings, ragged(WeightType::Q2K).chain([near_ties()]));
    }
}
