//! The kernels of sparse attention against their definitions, however their entries are grouped.

use std::cell::Cell;

use forebay_firmware::kernels::{Candidate, LatentQueries, Softmax};
use forebay_firmware::sram::Stack;
use forebay_shared::program::IndexTopK;
use forebay_shared::weight::ActivationFormat;
use half::f16;

use crate::inputs::{bits, every_isa, for_all};

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn rounded(values: Vec<f32>) -> Vec<f32> {
    values.into_iter().map(|x| f16::from_f32(x).to_f32()).collect()
}

#[test]
fn the_top_k_is_that_of_a_stable_sort() {
    for_all(60, (1..40usize, 0..90usize, 1..50usize), |(top_k, more, group), mut noise| {
        let levels = [-1.5, -0.0, 0.0, 1e-40, 2.0, 3.0];
        let mut scores = Vec::from_iter((0..top_k + more).map(|_| levels[noise.below(6)]));
        let choose = |scores: &[f32]| {
            let mut best = vec![Candidate::NONE; top_k];
            for (some, first) in scores.chunks(group).zip((0..).step_by(group)) {
                Candidate::offer(&mut best, first, some);
            }
            let mut entries = vec![0; top_k];
            Candidate::list(&best, &mut entries);
            entries
        };
        let mut expected = Vec::from_iter(0..scores.len() as u32);
        expected.sort_by(|&a, &b| scores[b as usize].partial_cmp(&scores[a as usize]).unwrap());
        expected[..top_k].sort_unstable();
        assert_eq!(choose(&scores), expected[..top_k]);

        scores[noise.below(top_k + more)] = [f32::NAN, f32::NEG_INFINITY][noise.below(2)];
        assert_eq!(choose(&scores).last(), Some(&IndexTopK::NO_ENTRY));
    });
}

#[test]
fn index_scores_are_weighted_sums_of_rectified_dot_products() {
    for_all(20, (1..15usize, 1..40usize), |(heads, key_dim), mut noise| {
        let [query, weights] = [heads * key_dim, heads].map(|count| noise.floats(count, 1.0));
        let keys = rounded(noise.floats(IndexTopK::PANEL * key_dim, 1.0));
        let mut memory = vec![0; 1 << 12];
        let used = Cell::new(0);
        for kernels in every_isa() {
            let mut panel = vec![0; 2 * keys.len()];
            for (place, key) in keys.chunks(key_dim).enumerate() {
                kernels.store_index_key(&mut panel, place, key);
            }
            let scratch = &mut Stack::new(&mut memory, &used);
            let found = kernels.index_scores(&query, Some(&weights), &panel, scratch).unwrap();
            for (found, key) in found.into_iter().zip(keys.chunks(key_dim)) {
                let terms = query.chunks(key_dim).zip(&weights);
                let expected: f64 = terms.map(|(q, &w)| f64::from(w) * dot(q, key).max(0.0)).sum();
                assert!((f64::from(found) - expected).abs() < 2e-5, "{found}, not {expected}");
            }
        }
    });
}

#[test]
fn gathered_attention_is_a_softmax_with_the_same_bits_in_any_groups() {
    let shapes = (1..20usize, 1..40usize, 1..70usize, 1..80usize);
    for_all(30, shapes, |(heads, key_dim, value_dim, count), mut noise| {
        // With the larger, scores often leap past their softmax's reference.
        let scale = [0.5, 40.0][noise.below(2)];
        let queries = noise.floats(heads * key_dim, 1.0);
        let [keys, values] =
            [key_dim, value_dim].map(|dim| rounded(noise.floats(count * dim, 1.0)));
        let attend = |query: &[f32]| {
            let scores = keys.chunks(key_dim).map(|key| f64::from(scale) * dot(query, key));
            let max = scores.clone().fold(f64::MIN, f64::max);
            let weights = Vec::from_iter(scores.map(|score| (score - max).exp()));
            let column = |at: usize| -> f64 {
                let terms = values[at..].iter().step_by(value_dim).zip(&weights);
                terms.map(|(&value, weight)| f64::from(value) * weight).sum()
            };
            Vec::from_iter((0..value_dim).map(|at| column(at) / weights.iter().sum::<f64>()))
        };
        let expected = Vec::from_iter(queries.chunks(key_dim).flat_map(attend));

        let [keys, values] = [&keys, &values]
            .map(|it| Vec::from_iter(it.iter().flat_map(|&x| f16::from_f32(x).to_le_bytes())));
        let mut memory = vec![0; 1 << 17];
        let used = Cell::new(0);
        for kernels in every_isa() {
            let packing = kernels.packing(ActivationFormat::F32, key_dim, heads, memory.len() / 2);
            let mut packed = vec![0u32; heads * packing.row_bytes() / 4];
            let packed: &mut [u8] = bytemuck::cast_slice_mut(&mut packed);
            let rows = packed.chunks_mut(packing.row_bytes()).zip(queries.chunks(key_dim));
            rows.for_each(|(row, query)| kernels.pack(packing, query, row));

            let [whole, singly, ragged] = [32, 1, 2 + noise.below(30)].map(|group| {
                let states = &mut vec![Softmax::EMPTY; heads];
                let mut sums = vec![0.0; heads * value_dim];
                let mut queries = LatentQueries { packing, packed, scale, states, sums: &mut sums };
                let groups = keys.chunks(2 * group * key_dim);
                for (keys, values) in groups.zip(values.chunks(2 * group * value_dim)) {
                    let scratch = &mut Stack::new(&mut memory, &used);
                    kernels.attend_gathered(&mut queries, keys, values, scratch).unwrap();
                }
                for (sums, state) in sums.chunks_mut(value_dim).zip(states) {
                    kernels.scale(sums, state.sum.recip());
                }
                sums
            });
            assert!(bits(&whole) == bits(&singly) && bits(&whole) == bits(&ragged));
            for (&found, expected) in whole.iter().zip(&expected) {
                assert!((f64::from(found) - expected).abs() < 2e-4, "{found}, not {expected}");
            }
        }
    });
}
