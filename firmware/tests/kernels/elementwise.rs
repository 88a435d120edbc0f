//! Norms, rotations and activations against their definitions in `f64`.

use forebay_firmware::kernels::{Activation, Kernels};

use crate::inputs::{every_isa, for_all};

/// `kernel` turns value `i` of `x` into `expected(i)`, on every instruction set.
#[track_caller]
fn check(x: &[f32], kernel: impl Fn(Kernels, &mut [f32]), expected: impl Fn(usize) -> f64) {
    for kernels in every_isa() {
        let mut found = x.to_vec();
        kernel(kernels, &mut found);
        for (i, found) in found.into_iter().enumerate() {
            let close = (f64::from(found) - expected(i)).abs() <= 4e-6 * (1.0 + expected(i).abs());
            assert!(close, "{:?} [{i}]: {found}, not {}", kernels.isa(), expected(i));
        }
    }
}

fn wide(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

#[test]
fn norms_match_their_definitions() {
    for_all(60, 1..200usize, |length, mut noise| {
        let [input, weight, bias] = [3.0, 1.0, 1.0].map(|limit| noise.floats(length, limit));
        let x = wide(&input);
        let w = wide(&weight);
        let b = wide(&bias);
        let mean = x.iter().sum::<f64>() / length as f64;
        let spread = |centre: f64| {
            (x.iter().map(|x| (x - centre).powi(2)).sum::<f64>() / length as f64 + 0.01).sqrt()
        };
        let rms = spread(0.0);
        let deviation = spread(mean);
        check(&input, |k, x| k.rms_norm(x, &weight, 0.01), |i| x[i] / rms * w[i]);
        check(&input, |k, x| k.unweighted_rms_norm(x, 0.01), |i| x[i] / rms);
        let normal = |i: usize| (x[i] - mean) / deviation * w[i] + b[i];
        check(&input, |k, x| k.layer_norm(x, &weight, &bias, 0.01), normal);
    });
}

#[test]
fn pointwise_functions_match_their_definitions() {
    for_all(60, (0..70usize, 0..4i32), |(length, magnitude), mut noise| {
        let [input, other] = [10f32.powi(magnitude), 1.0].map(|limit| noise.floats(length, limit));
        let x = wide(&input);
        let y = wide(&other);
        let silu: fn(f64) -> f64 = |x| x / (1.0 + (-x).exp());
        let gelu: fn(f64) -> f64 = |x| {
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
            0.5 * x * (1.0 + inner.tanh())
        };
        for (f, exact) in [(Activation::Silu, silu), (Activation::GeluTanh, gelu)] {
            check(&input, |k, x| k.activate(f, x), |i| exact(x[i]));
            check(&input, |k, x| k.gate(f, x, &other), |i| exact(x[i]) * y[i]);
        }
        check(&input, |k, x| k.activate(Activation::Sigmoid, x), |i| 1.0 / (1.0 + (-x[i]).exp()));
        check(&input, |k, x| k.add_scaled(x, &other, 0.5), |i| x[i] + 0.5 * y[i]);
        check(&input, |k, x| k.soft_cap(x, 5.0), |i| 5.0 * (x[i] / 5.0).tanh());
        check(&input, |k, x| k.scale(x, 3.0), |i| 3.0 * x[i]);
    });
}

#[test]
fn rope_rotates_its_pairs_and_leaves_the_rest() {
    for_all(60, (1..70usize, 0..9usize, 0..2), |(pairs, rest, layout), mut noise| {
        let [head, cos, sin] = [2 * pairs + rest, pairs, pairs].map(|n| noise.floats(n, 1.0));
        let x = wide(&head);
        let interleaved = layout == 1;
        let mut expected = x.clone();
        for (i, (cos, sin)) in wide(&cos).into_iter().zip(wide(&sin)).enumerate() {
            let (a, b) = if interleaved { (2 * i, 2 * i + 1) } else { (i, i + pairs) };
            (expected[a], expected[b]) = (x[a] * cos - x[b] * sin, x[b] * cos + x[a] * sin);
        }
        check(&head, |k, head| k.rope(head, &cos, &sin, interleaved), |i| expected[i]);
    });
}

#[test]
fn a_clamp_bounds_each_side_and_hides_no_infinity() {
    for_all(20, 1..70usize, |length, mut noise| {
        let x = noise.floats(length, 3.0);
        check(&x, |kernels, x| kernels.clamp(x, -1.0, 2.0), |i| x[i].clamp(-1.0, 2.0).into());
    });
    for kernels in every_isa() {
        let mut x = [f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
        kernels.clamp(&mut x, f32::NEG_INFINITY, 2.0);
        assert!(x.iter().all(|x| x.is_nan()), "{:?}: {x:?}", kernels.isa());
    }
}

#[test]
fn pooling_gives_each_column_its_softmax_weighted_mean() {
    for_all(30, (1..40usize, 1..9usize), |(width, rows), mut noise| {
        let [values, gates] = [1.0, 9.0].map(|limit| noise.floats(width * rows, limit));
        let pool = |kernels: Kernels, means: &mut [f32]| {
            let mut state = vec![f32::NAN; 3 * width];
            kernels.start_pool(&mut state);
            for (values, gates) in values.chunks(width).zip(gates.chunks(width)) {
                means.copy_from_slice(values);
                kernels.pool(&mut state, means, gates);
            }
        };
        let mean = |column: usize| {
            let places = || (column..width * rows).step_by(width);
            let weight = |at: usize| f64::from(gates[at]).exp();
            let sum: f64 = places().map(|at| weight(at) * f64::from(values[at])).sum();
            sum / places().map(weight).sum::<f64>()
        };
        check(&values[..width], pool, mean);
    });
}
