//! GEMM and GEMV: their values, and the rule that they keep their bits however they are cut.

use std::cell::Cell;

use forebay_firmware::kernels::{Isa, Kernels, Shape};
use forebay_firmware::sram::Stack;
use forebay_shared::weight::{ActivationFormat, WeightType};
use half::bf16;
use proptest::prelude::*;

use crate::inputs::{Matrix, Noise, bits, every_isa, for_all, scalar};

/// How a GEMM is cut into calls of the kernel.
#[derive(Clone, Copy, Debug)]
struct Cut {
    activation_rows: usize,
    weight_rows: usize,
    /// What the packing is told of the scratch, and what the kernel then gets.
    scratch: [usize; 2],
}

const WHOLE: Cut = Cut { activation_rows: 1000, weight_rows: 1000, scratch: [1 << 20; 2] };

fn multiply(kernels: Kernels, w: &Matrix, x: &[f32], cut: Cut) -> Vec<f32> {
    let mut memory = vec![0xff; cut.scratch[1]];
    let used = Cell::new(0);
    let mut out = Vec::new();
    for x in x.chunks(cut.activation_rows * w.columns) {
        let rows = x.len() / w.columns;
        let packing = kernels.packing(w.ty.activation_format(), w.columns, rows, cut.scratch[0]);
        let mut packed = vec![f32::NAN; rows * packing.row_bytes() / 4];
        let packed: &mut [u8] = bytemuck::cast_slice_mut(&mut packed);
        for (row, to) in x.chunks(w.columns).zip(packed.chunks_mut(packing.row_bytes())) {
            kernels.pack(packing, row, to);
        }
        let mut results = vec![Vec::<f32>::new(); rows];
        for first in (0..w.rows).step_by(cut.weight_rows) {
            let tile = w.tile(first..w.rows.min(first + cut.weight_rows));
            let mut part = vec![f32::NAN; rows * tile.rows];
            kernels.matmul(tile, packing, packed, &mut part, &mut Stack::new(&mut memory, &used));
            results.iter_mut().zip(part.chunks(tile.rows)).for_each(|(to, row)| to.extend(row));
        }
        out.extend(results.concat());
    }
    out
}

/// Shapes on both sides of every register block, panel and segment, but never large in all sizes.
fn shapes() -> impl Strategy<Value = (usize, usize, usize)> {
    prop_oneof![
        (1..5usize, 1..140usize, 1..1100usize),
        (1..45usize, 1..110usize, 1..300usize),
        (1..22usize, 1..36usize, 1000..4500usize),
    ]
}

fn operands(ty: WeightType, shape: (usize, usize, usize), noise: &mut Noise) -> (Matrix, Vec<f32>) {
    let (m, n, k) = shape;
    let w = Matrix::new(ty, n, k.next_multiple_of(ty.block_weights()), noise);
    let x = noise.floats(m * w.columns, 2.0);
    (w, x)
}

/// Every output is within `error` times the norms of its two rows.
fn assert_close(found: &[f32], expected: &[f32], w: &Matrix, x: &[f32], error: f32, isa: Isa) {
    let norm = |row: &[f32]| row.iter().map(|x| x * x).sum::<f32>().sqrt();
    let w_norms: Vec<f32> = w.values(scalar()).chunks(w.columns).map(norm).collect();
    let x_norms: Vec<f32> = x.chunks(w.columns).map(norm).collect();
    assert_eq!(found.len(), expected.len());
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        let m = at / w.rows;
        let n = at % w.rows;
        let ty = w.ty;
        let close = (found - expected).abs() <= error * x_norms[m] * w_norms[n];
        assert!(close, "{isa:?} {ty} [{m}, {n}]: {found}, not {expected}");
    }
}

#[test]
fn the_scalar_gemm_is_that_of_the_decoded_weights() {
    for &ty in WeightType::ALL {
        for_all(6, (1..4usize, 1..9usize, 1..800usize), |shape, mut noise| {
            let (w, x) = operands(ty, shape, &mut noise);
            let weights = w.values(scalar());
            let dot = |w: &[f32], x: &[f32]| {
                w.iter().zip(x).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum::<f64>() as f32
            };
            let row = |x| weights.chunks(w.columns).map(move |w| dot(w, x));
            let expected: Vec<f32> = x.chunks(w.columns).flat_map(row).collect();
            let error =
                if ty.activation_format() == ActivationFormat::Block32 { 2e-3 } else { 1e-6 };
            assert_close(&multiply(scalar(), &w, &x, WHOLE), &expected, &w, &x, error, Isa::Scalar);
        });
    }
}

#[test]
fn vector_gemms_match_the_scalar_one() {
    for &ty in WeightType::ALL {
        for_all(24, shapes(), |shape, mut noise| {
            let (w, x) = operands(ty, shape, &mut noise);
            let expected = multiply(scalar(), &w, &x, WHOLE);
            for kernels in every_isa().skip(1) {
                let isa = kernels.isa();
                let found = multiply(kernels, &w, &x, WHOLE);
                assert_eq!(bits(&w.values(kernels)), bits(&w.values(scalar())), "{isa:?} {ty}");
                if matches!((isa, ty), (Isa::Avx512Bf16 | Isa::NeonBf16, WeightType::Bf16)) {
                    let x: Vec<f32> = x.iter().map(|&x| bf16::from_f32(x).to_f32()).collect();
                    assert_close(&found, &multiply(scalar(), &w, &x, WHOLE), &w, &x, 2e-6, isa);
                } else {
                    assert_close(&found, &expected, &w, &x, 2e-6, isa);
                }
            }
        });
    }
}

#[test]
fn quantized_gemms_have_the_same_bits_on_every_instruction_set() {
    let quantized = |ty: &&WeightType| ty.activation_format() == ActivationFormat::Block32;
    for &ty in WeightType::ALL.iter().filter(quantized) {
        // The smallest activations make subnormal scales and sums.
        let magnitudes = prop::sample::select(&[1.0, 1e-35, 1e30]);
        for_all(16, (shapes(), magnitudes), |(shape, magnitude), mut noise| {
            let (w, mut x) = operands(ty, shape, &mut noise);
            x.iter_mut().for_each(|x| *x *= magnitude);
            let assert_same = |w: &Matrix| {
                let expected = multiply(scalar(), w, &x, WHOLE);
                for kernels in every_isa().skip(1) {
                    for (a, b) in multiply(kernels, w, &x, WHOLE).iter().zip(&expected) {
                        let same = a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
                        assert!(same, "{:?} {ty}: {a:e}, not {b:e}", kernels.isa());
                    }
                }
            };
            assert_same(&w);
            assert_same(&w.scrambled(&mut noise));
        });
    }
}

#[test]
fn the_largest_levels_do_not_overflow_a_dot_product() {
    use WeightType::*;
    // The byte that makes every level the largest, and the places of the block's own factors.
    let cases: [(_, u8, &[usize]); 14] = [
        (Q4_0, 0xff, &[0, 1]),
        (Q4_1, 0xff, &[0, 1, 2, 3]),
        (Q5_0, 0xff, &[0, 1]),
        (Q5_1, 0xff, &[0, 1, 2, 3]),
        (Q2K, 0xff, &[80, 81, 82, 83]),
        (Q3K, 0xff, &[108, 109]),
        (Q4K, 0xff, &[0, 1, 2, 3]),
        (Q5K, 0xff, &[0, 1, 2, 3]),
        (Q6K, 0xff, &[208, 209]),
        (Mxfp4, 0x77, &[0]),
        (Mxfp4Split, 0x77, &[]),
        (Int4, 0xff, &[]),
        (Nvfp4, 0x77, &[0, 1, 2, 3]),
        (Nvfp4Split, 0x77, &[]),
    ];
    for (ty, byte, factors) in cases {
        for_all(8, (1..6usize, prop::sample::select(&[1.0, -1.0])), |(rows, x), mut noise| {
            let w = Matrix::new(ty, 16, 256, &mut noise).filled(byte, factors);
            let x = vec![x; rows * w.columns];
            let expected = multiply(scalar(), &w, &x, WHOLE);
            assert!(expected.iter().all(|y| y.is_finite() && *y != 0.0), "{ty}");
            for kernels in every_isa().skip(1) {
                let found = multiply(kernels, &w, &x, WHOLE);
                assert_eq!(bits(&found), bits(&expected), "{:?} {ty}", kernels.isa());
            }
        });
    }
}

#[test]
fn a_gemm_has_the_same_bits_however_it_is_cut() {
    let scratch = || prop::sample::select(&[0, 5000, 60_000, 300_000, 1 << 20]);
    let cuts = (1..40usize, 1..100usize, [scratch(), scratch()]).prop_map(
        |(activation_rows, weight_rows, scratch)| Cut { activation_rows, weight_rows, scratch },
    );
    for &ty in WeightType::ALL {
        for_all(24, (shapes(), cuts.clone()), |(shape, cut), mut noise| {
            let (w, x) = operands(ty, shape, &mut noise);
            for kernels in every_isa() {
                let whole = multiply(kernels, &w, &x, WHOLE);
                for cut in [cut, Cut { activation_rows: 1, ..WHOLE }] {
                    let same = bits(&multiply(kernels, &w, &x, cut)) == bits(&whole);
                    assert!(same, "{:?} {ty} {cut:?}", kernels.isa());
                }
            }
        });
    }
}

#[test]
fn a_nan_activation_reaches_its_own_row_and_no_other() {
    for &ty in WeightType::ALL {
        for_all(4, shapes(), |shape, mut noise| {
            let (w, mut x) = operands(ty, shape, &mut noise);
            let at = noise.below(x.len());
            x[at] = f32::NAN;
            for kernels in every_isa() {
                for (m, row) in multiply(kernels, &w, &x, WHOLE).chunks(w.rows).enumerate() {
                    let poisoned = m == at / w.columns;
                    assert!(row.iter().all(|y| y.is_nan() == poisoned), "{:?} {ty}", kernels.isa());
                }
            }
        });
    }
}

#[test]
fn transposed_gemms_are_right_and_keep_their_bits_when_split() {
    for &ty in WeightType::ALL.iter().filter(|ty| ty.is_float()) {
        for_all(40, (1..15usize, 1..170usize, 1..40usize), |(m, n, k), mut noise| {
            let w = Matrix::new(ty, k, n + 3, &mut noise);
            let x = noise.floats(m * k, 1.0);
            let weights = w.values(scalar());
            let run = |kernels: Kernels, first: usize, shape, x: &[f32], acc: &mut [f32]| {
                let data = w.tile(first..k).data;
                let stride = ty.row_bytes(w.columns);
                kernels.accumulate_transposed(ty, data, stride, &x[first..], k, shape, acc);
            };
            for kernels in every_isa() {
                let mut whole = vec![0.0; m * n];
                run(kernels, 0, Shape { m, n, k }, &x, &mut whole);
                for (x, found) in x.chunks(k).zip(whole.chunks(n)) {
                    for (column, &found) in found.iter().enumerate() {
                        let term = |i: usize| f64::from(x[i] * weights[i * w.columns + column]);
                        assert!((f64::from(found) - (0..k).map(term).sum::<f64>()).abs() < 1e-4);
                    }
                    let mut split = vec![0.0; n];
                    run(kernels, 0, Shape { m: 1, n, k: k / 2 }, x, &mut split);
                    run(kernels, k / 2, Shape { m: 1, n, k: k - k / 2 }, x, &mut split);
                    assert_eq!(bits(&split), bits(found), "{:?} {ty}", kernels.isa());
                }
            }
        });
    }
}
