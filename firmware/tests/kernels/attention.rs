//! Attention over each type of KV cache against a softmax in `f64`, and the same bits for a query
//! alone or in a batch.

use std::ops::Range;

use forebay_firmware::kernels::{Kernels, KvBlock, Softmax};
use forebay_shared::kv::KvType;
use forebay_shared::weight::KV_BLOCK_POSITIONS as BLOCK_POSITIONS;
use half::f16;
use proptest::prelude::*;

use crate::inputs::{bits, every_isa, for_all};

const SCALE: f32 = 0.3;

/// The scale and the levels of up to 32 values in Q8_0.
fn quantized(group: &[f32]) -> (f16, Vec<i8>) {
    let largest = group.iter().fold(0.0f32, |largest, x| largest.max(x.abs()));
    let scale = f16::from_f32(largest / 127.0).min(f16::MAX);
    let level = |x: &f32| match scale.to_f32() {
        0.0 => 0,
        scale => (x / scale).round_ties_even().clamp(-127.0, 127.0) as i8,
    };
    (scale, group.iter().map(level).collect())
}

/// What a cache of this type keeps of one position's key or value.
fn kept(ty: KvType, head: &[f32]) -> Vec<f64> {
    if ty == KvType::F16 {
        return head.iter().map(|&x| f16::from_f32(x).to_f64()).collect();
    }
    let widen = |(scale, levels): (f16, Vec<i8>)| {
        levels.into_iter().map(move |level| scale.to_f64() * f64::from(level))
    };
    head.chunks(32).map(quantized).flat_map(widen).collect()
}

struct Cache {
    ty: KvType,
    head_dim: usize,
    keys: Vec<f32>,
    values: Vec<f32>,
}

impl Cache {
    /// Positions that were never written hold NaN.
    fn blocks(&self, kernels: Kernels) -> Vec<Vec<u8>> {
        let head_dim = self.head_dim;
        let mut blocks = Vec::new();
        let pairs = self.keys.chunks(head_dim).zip(self.values.chunks(head_dim));
        for (position, (key, value)) in pairs.enumerate() {
            blocks.resize(
                position / BLOCK_POSITIONS + 1,
                vec![0xff; self.ty.head_block_bytes(head_dim)],
            );
            kernels.store_kv_as(
                self.ty,
                &mut blocks[position / BLOCK_POSITIONS],
                position % BLOCK_POSITIONS,
                key,
                value,
            );
        }
        blocks
    }

    fn attend(&self, kernels: Kernels, q: &[f32], seen: &[Range<u32>], at_once: usize) -> Vec<f32> {
        let bytes = self.blocks(kernels);
        let block = |(bytes, first_position)| KvBlock { first_position, bytes };
        let blocks = bytes.iter().map(Vec::as_slice).zip((0..).step_by(BLOCK_POSITIONS)).map(block);
        let mut acc = vec![0.0; q.len()];
        let mut state = vec![Softmax::EMPTY; seen.len()];
        for blocks in blocks.collect::<Vec<_>>().chunks(at_once) {
            kernels.attend_as(self.ty, self.head_dim, SCALE, q, seen, blocks, &mut acc, &mut state);
        }
        for (acc, state) in acc.chunks_mut(self.head_dim).zip(state) {
            kernels.scale(acc, state.sum.recip());
        }
        acc
    }

    /// The keys and the values that the blocks stand for.
    fn kept(&self) -> [Vec<f64>; 2] {
        [&self.keys, &self.values]
            .map(|all| all.chunks(self.head_dim).flat_map(|head| kept(self.ty, head)).collect())
    }

    fn expected(&self, [keys, values]: &[Vec<f64>; 2], q: &[f32], seen: Range<u32>) -> Vec<f64> {
        let cached =
            |all: &[f64], position: u32, i: usize| all[position as usize * self.head_dim + i];
        let weight = |position| {
            let terms = (0..q.len()).map(|i| f64::from(q[i]) * cached(keys, position, i));
            (terms.sum::<f64>() * f64::from(SCALE)).exp()
        };
        let weights: Vec<f64> = seen.clone().map(weight).collect();
        let mean = |i| {
            let terms = seen.clone().zip(&weights).map(|(at, w)| w * cached(values, at, i));
            terms.sum::<f64>() / weights.iter().sum::<f64>()
        };
        (0..q.len()).map(mean).collect()
    }
}

#[test]
fn attention_is_a_softmax_whose_bits_do_not_depend_on_the_batch() {
    assert_softmax_with_the_same_bits(KvType::F16);
}

#[test]
fn attention_over_q8_0_is_a_softmax_whose_bits_do_not_depend_on_the_batch() {
    assert_softmax_with_the_same_bits(KvType::Q8_0);
}

fn assert_softmax_with_the_same_bits(ty: KvType) {
    let head_dims = prop_oneof![1..100usize, prop::sample::select(&[64, 128, 256])];
    let sizes = (head_dims, 1..200u32, 1..30u32, 1..5u32, 1..250u32);
    for_all(60, sizes, |(head_dim, positions, rows, group, sliding_window), mut noise| {
        let [keys, values] = [2.0, 1.0].map(|top| noise.floats(positions as usize * head_dim, top));
        let cache = Cache { ty, head_dim, keys, values };
        let kept = cache.kept();
        let ends =
            (positions.saturating_sub(rows) * group..positions * group).map(|i| i / group + 1);
        let seen: Vec<_> = ends.map(|end| end.saturating_sub(sliding_window)..end).collect();
        let q = noise.floats(seen.len() * head_dim, 2.0);
        let alone = noise.below(seen.len());
        let expected =
            q.chunks(head_dim).zip(&seen).map(|(q, at)| cache.expected(&kept, q, at.clone()));
        let expected: Vec<f64> = expected.flatten().collect();
        for kernels in every_isa() {
            let isa = kernels.isa();
            let found = cache.attend(kernels, &q, &seen, 32);
            for (&found, expected) in found.iter().zip(&expected) {
                assert!((f64::from(found) - expected).abs() < 2e-5, "{isa:?}: {found} {expected}");
            }
            let span = alone * head_dim..(alone + 1) * head_dim;
            let single = cache.attend(kernels, &q[span.clone()], &seen[alone..=alone], 1);
            assert_eq!(bits(&single), bits(&found[span]), "{isa:?}");
        }
    });
}

/// Prompt caches store these bytes.
#[test]
fn a_q8_0_block_has_its_documented_layout_at_any_magnitude() {
    // Scales of zero, subnormal and saturated ones, and levels that must be clamped.
    let tops = prop::sample::select(&[0.0, 1e-30, 5e-6, 1e-3, 1.0, 7e4, 1e9, 1e38]);
    for_all(100, (1..140usize, 0..32usize, tops), |(head_dim, position, top), mut noise| {
        let [key, value] = [top, 3.0].map(|top| noise.floats(head_dim, top));
        let groups = head_dim.div_ceil(32);
        let mut expected = vec![0xa5; 64 * head_dim + 128 * groups];
        let (levels, scales) = expected.split_at_mut(64 * head_dim);
        for (half, head) in [&key, &value].into_iter().enumerate() {
            for (group, (scale, found)) in head.chunks(32).map(quantized).enumerate() {
                let at = 2 * (32 * (half * groups + group) + position);
                scales[at..at + 2].copy_from_slice(&scale.to_le_bytes());
                for (i, level) in (32 * group..).zip(found) {
                    let at = [32 * i + position, (32 + position) * head_dim + i][half];
                    levels[at] = level as u8;
                }
            }
        }
        for kernels in every_isa() {
            let mut block = vec![0xa5; expected.len()];
            kernels.store_kv_as(KvType::Q8_0, &mut block, position, &key, &value);
            assert_eq!(block, expected, "{:?}", kernels.isa());
        }
    });
}

#[test]
fn a_nan_or_an_infinity_in_the_cache_reaches_only_the_queries_that_see_it() {
    let places = KvType::ALL.iter().flat_map(|&ty| [(ty, true), (ty, false)]);
    let values = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
    for ((ty, is_key), value) in places.flat_map(|place| values.map(|value| (place, value))) {
        let mut cache = Cache { ty, head_dim: 40, keys: vec![0.5; 80], values: vec![1.0; 80] };
        (if is_key { &mut cache.keys } else { &mut cache.values })[47] = value;
        for kernels in every_isa() {
            let found = cache.attend(kernels, &[1.0; 80], &[0..1, 0..2], 1);
            let is_right = found[..40].iter().all(|x| (x - 1.0).abs() < 1e-3) && found[47].is_nan();
            assert!(is_right, "{ty} on {:?}: {found:?}", kernels.isa());
        }
    }
}
