//! The convolution, Gated DeltaNet and MLA against their definitions in `f64`.

use std::cell::Cell;

use forebay_firmware::kernels::{Delta, LatentQueries, Softmax};
use forebay_firmware::sram::Stack;
use forebay_shared::weight::{ActivationFormat, latent_block_bytes};
use half::f16;

use crate::inputs::{every_isa, for_all};

#[track_caller]
fn assert_close(found: &[f32], expected: &[f64]) {
    assert_eq!(found.len(), expected.len());
    for (at, (&found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((f64::from(found) - expected).abs() <= 2e-5, "[{at}]: {found}, not {expected}");
    }
}

fn dot(a: impl IntoIterator<Item = f64>, b: &[f32]) -> f64 {
    a.into_iter().zip(b).map(|(a, &b)| a * f64::from(b)).sum()
}

fn wide(values: &[f32]) -> impl Iterator<Item = f64> + Clone {
    values.iter().copied().map(f64::from)
}

#[test]
fn a_dot_gate_is_the_sigmoid_of_the_signed_root_of_the_score() {
    for_all(40, 1..70usize, |width, mut noise| {
        let query = noise.floats(width, 1.0);
        let key = noise.floats(width, 1.0);
        let score = dot(wide(&query), &key) / (width as f64).sqrt();
        let root = score.abs().max(1e-6).sqrt().copysign(score);
        for kernels in every_isa() {
            assert_close(&[kernels.dot_gate(&query, &key)], &[1.0 / (1.0 + (-root).exp())]);
            assert_eq!(kernels.dot_gate(&query, &vec![0.0; width]), 0.5);
            assert!(kernels.dot_gate(&query, &vec![f32::NAN; width]).is_nan());
        }
    });
}

#[test]
fn a_convolution_weighs_its_history_and_shifts_it() {
    for_all(40, (1..70usize, 1..5usize), |(width, past), mut noise| {
        let [inputs, taps] = [(); 2].map(|()| noise.floats(width * (past + 1), 1.0));
        let column = |at| {
            (at..inputs.len())
                .step_by(width)
                .map(|at| f64::from(inputs[at]) * f64::from(taps[at]))
                .sum()
        };
        for kernels in every_isa() {
            let mut history = inputs[..past * width].to_vec();
            let mut row = inputs[past * width..].to_vec();
            kernels.convolve(&mut row, &mut history, &taps);
            assert_close(&row, &Vec::from_iter((0..width).map(column)));
            assert_eq!(history, inputs[width..]);
        }
    });
}

#[test]
fn gated_delta_net_matches_its_definition() {
    for_all(40, (1..40usize, 1..150usize), |(keys, values), mut noise| {
        let [query, key, value, before] =
            [keys, keys, values, keys * values].map(|count| noise.floats(count, 1.0));
        let delta = Delta { query: &query, key: &key, value: &value, decay: 0.75, strength: 0.375 };
        let length = |x: &[f32]| (dot(wide(x), x) + 1e-6).sqrt();
        let column = |state: &[f64], at: usize, by: &[f32]| {
            dot(state[at..].iter().copied().step_by(values), by) / length(by)
        };
        let decayed = Vec::from_iter(wide(&before).map(|x| 0.75 * x));
        let after = Vec::from_iter(
            decayed
                .iter()
                .enumerate()
                .map(|(at, decayed)| (at / values, at % values, decayed))
                .map(|(k, v, old)| {
                    old + f64::from(key[k]) / length(&key)
                        * 0.375
                        * (f64::from(value[v]) - column(&decayed, v, &key))
                }),
        );
        let answer =
            Vec::from_iter((0..values).map(|v| column(&after, v, &query) / (keys as f64).sqrt()));
        for kernels in every_isa() {
            let mut state = before.clone();
            let mut out = vec![f32::NAN; values];
            kernels.delta_rule(delta, &mut state, &mut out);
            assert_close(&state, &after);
            assert_close(&out, &answer);
        }
    });
}

#[test]
fn latent_attention_matches_a_softmax_over_the_rounded_latents() {
    for_all(
        30,
        (1..20usize, 1..70usize, 1..9usize, 1..80usize),
        |(heads, rank, rest, positions), mut noise| {
            let width = rank + rest;
            let [queries, latents] = [heads, positions].map(|rows| noise.floats(rows * width, 1.0));
            let rounded = Vec::from_iter(latents.iter().map(|&x| f16::from_f32(x).to_f32()));
            let attend = |query: &[f32]| {
                let weights =
                    rounded.chunks(width).map(|latent| (0.5 * dot(wide(query), latent)).exp());
                let weights = Vec::from_iter(weights);
                let column = |at: usize| {
                    wide(&rounded[at..])
                        .step_by(width)
                        .zip(&weights)
                        .map(|(x, weight)| x * weight)
                        .sum::<f64>()
                };
                Vec::from_iter((0..rank).map(|at| column(at) / weights.iter().sum::<f64>()))
            };
            let expected = Vec::from_iter(queries.chunks(width).flat_map(attend));

            let mut memory = vec![0; 1 << 17];
            let used = Cell::new(0);
            for kernels in every_isa() {
                let mut cache = vec![0; 2 * latents.len()];
                let rows = cache.chunks_mut(2 * width).zip(latents.chunks(width));
                rows.for_each(|(row, latent)| kernels.store_latent(row, latent));
                let packing =
                    kernels.packing(ActivationFormat::F32, width, heads, memory.len() / 2);
                let mut packed = vec![0u32; heads * packing.row_bytes() / 4];
                let packed: &mut [u8] = bytemuck::cast_slice_mut(&mut packed);
                let rows = packed.chunks_mut(packing.row_bytes()).zip(queries.chunks(width));
                rows.for_each(|(row, query)| kernels.pack(packing, query, row));

                let states = &mut vec![Softmax::EMPTY; heads];
                let sums = &mut vec![0.0; heads * rank];
                let mut queries = LatentQueries { packing, packed, scale: 0.5, states, sums };
                for block in cache.chunks(latent_block_bytes(width)) {
                    kernels
                        .attend_latent(&mut queries, block, &mut Stack::new(&mut memory, &used))
                        .unwrap();
                }
                sums.chunks_mut(rank)
                    .zip(states)
                    .for_each(|(sums, state)| kernels.scale(sums, state.sum.recip()));
                assert_close(sums, &expected);
            }
        },
    );
}
