//! The packer on problems whose best height is known.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Cuts a rectangle of time and memory into blocks, again and again, so that they fill it exactly.
fn cut_rectangle(height: u64, cuts: &[(usize, bool, u32)]) -> Vec<Block> {
    let mut blocks = vec![Block { live_range: 0..1000, bytes: height }];
    for &(which, in_time, percent) in cuts {
        let which = which % blocks.len();
        let Block { live_range, bytes } = blocks[which].clone();
        let time = live_range.start + live_range.len() as u32 * percent / 100;
        let part = bytes * u64::from(percent) / 100;
        if in_time && time > live_range.start {
            blocks[which].live_range.end = time;
            blocks.push(Block { live_range: time..live_range.end, bytes });
        } else if part > 0 {
            blocks[which].bytes = part;
            blocks.push(Block { live_range, bytes: bytes - part });
        }
    }
    blocks
}

fn assert_sound(blocks: &[Block], Packing { offsets, height }: &Packing) {
    for (a, &a_start) in offsets.iter().enumerate() {
        assert!(a_start + blocks[a].bytes <= *height);
        for (b, &b_start) in offsets[..a].iter().enumerate() {
            let apart =
                a_start + blocks[a].bytes <= b_start || b_start + blocks[b].bytes <= a_start;
            assert!(apart || !blocks[a].overlaps(&blocks[b]), "blocks {a} and {b} overlap");
        }
    }
    assert_eq!(offsets.len(), blocks.len());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn puts_a_cut_rectangle_together_again(
        cuts in prop::collection::vec((any::<usize>(), any::<bool>(), 10..90u32), 0..40),
    ) {
        let blocks = cut_rectangle(1 << 20, &cuts);
        let mut attempts = 0..1000;
        let packing = pack_within(&blocks, 0, || attempts.next().is_some());
        assert_sound(&blocks, &packing);
        prop_assert_eq!(packing.height, 1 << 20);
    }

    #[test]
    fn is_sound_and_no_worse_than_first_fit(
        shapes in prop::collection::vec((0..30u32, 1..12u32, 0..100u64), 0..60),
    ) {
        let block = |(start, length, bytes)| Block { live_range: start..start + length, bytes };
        let blocks: Vec<_> = shapes.into_iter().map(block).collect();
        let packing = pack(&blocks);
        assert_sound(&blocks, &packing);
        prop_assert!((lower_bound(&blocks).1..=largest_first(&blocks).height).contains(&packing.height));
    }
}

#[test]
fn the_search_closes_a_gap_that_first_fit_leaves() {
    let blocks = [(0..1, 3), (0..2, 2), (1..3, 2), (2..3, 3)]
        .map(|(live_range, bytes)| Block { live_range, bytes });
    assert_eq!((largest_first(&blocks).height, pack(&blocks).height), (7, 5));
}

#[test]
fn ten_times_the_layers_take_under_twenty_times_the_effort() {
    let effort = |layers: u32| {
        // In each layer first fit leaves a gap, and the residual stream lives through them all.
        let layer = |first: u32| {
            [(0..1, 3), (0..2, 2), (1..3, 2), (2..3, 3)]
                .map(|(ops, bytes)| Block { live_range: first + ops.start..first + ops.end, bytes })
        };
        let residual = Block { live_range: 0..3 * layers, bytes: 1 };
        let blocks: Vec<_> = (0..layers).flat_map(|it| layer(3 * it)).chain([residual]).collect();
        let before = effort::VISITS.get();
        assert_eq!((largest_first(&blocks).height, pack(&blocks).height), (8, 6));
        effort::VISITS.get() - before
    };
    let [small, large] = [200, 2000].map(effort);
    assert!(large < 20 * small, "{small} and {large} visits");
}
