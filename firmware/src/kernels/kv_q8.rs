//! The Q8_0 KV block: its layout, its quantizer, and attention's two GEMMs over it.
//!
//! ```text
//! keys, i8 [head_dim][position] | values, i8 [position][head_dim]
//! | key scales, F16 [group][position] | value scales, F16 [group][position]
//! ```
//!
//! A *group* is 32 values of one position, so a position's bytes depend on no other. The GEMMs
//! multiply the bare levels, a group at a time. Since the scales run along the positions, as the
//! scores do, they are folded into the scores and the softmax weights by whole vectors.

use core::ops::Range;

use forebay_shared::kv::KvType;
use forebay_shared::weight::KV_BLOCK_POSITIONS as BLOCK_POSITIONS;

use super::attention::{QUERY_TILE, Scores, round_to_f16};
use super::float::{Element, F16, Rows, accumulate_levels};
use super::simd::{MAX_LANES, Scalar, Simd, enter};
use super::{Shape, Strided};

const GROUP: usize = KvType::GROUP;
const MAX_LEVEL: f32 = 127.0;

/// Bytes of one group's scales at all positions.
const SCALE_ROW_BYTES: usize = 2 * BLOCK_POSITIONS;

/// Where the parts of a block start, after the keys.
struct Layout {
    values: usize,
    key_scales: usize,
    value_scales: usize,
}

impl Layout {
    fn of(head_dim: usize) -> Self {
        let values = BLOCK_POSITIONS * head_dim;
        let key_scales = 2 * values;
        let value_scales = key_scales + head_dim.div_ceil(GROUP) * SCALE_ROW_BYTES;
        Self { values, key_scales, value_scales }
    }
}

/// The columns of each group of a head.
fn groups(head_dim: usize) -> impl Iterator<Item = Range<usize>> {
    (0..head_dim).step_by(GROUP).map(move |first| first..head_dim.min(first + GROUP))
}

/// Quantizes one position's key and value into a block.
#[inline(always)]
pub(super) fn store<S: Simd>(s: S, block: &mut [u8], position: usize, key: &[f32], value: &[f32]) {
    let head_dim = key.len();
    let layout = Layout::of(head_dim);
    for (group, columns) in groups(head_dim).enumerate() {
        let scale_at = group * SCALE_ROW_BYTES + 2 * position;
        let keys = &mut block[columns.start * BLOCK_POSITIONS + position..];
        let scale = quantize(s, &key[columns.clone()], keys, BLOCK_POSITIONS);
        block[layout.key_scales + scale_at..][..2].copy_from_slice(&scale);
        let values = &mut block[layout.values + position * head_dim + columns.start..];
        let scale = quantize(s, &value[columns], values, 1);
        block[layout.value_scales + scale_at..][..2].copy_from_slice(&scale);
    }
}

/// Writes the levels of one group, `stride` bytes apart, and returns its scale: the nearest finite
/// F16 to the largest magnitude over 127. Each level is the nearest for that rounded scale.
#[inline(always)]
fn quantize<S: Simd>(s: S, group: &[f32], levels: &mut [u8], stride: usize) -> [u8; 2] {
    // Adding this rounds to an integer, and leaves it in the low bits.
    const ROUND: f32 = 12_582_912.0;

    // Magnitudes order as their bits do. One that is not finite is the largest, so the scale is NaN.
    let largest = group.iter().fold(0, |largest, x| largest.max(x.abs().to_bits()));
    let mut scale = [0; 2];
    round_to_f16(s, &[f32::from_bits(largest) / MAX_LEVEL], |_, half| scale = half);
    let divisor = s.splat(if scale == [0; 2] { 1.0 } else { F16::load_some(Scalar, &scale) });
    for first in (0..group.len()).step_by(S::LANES) {
        let exact = s.clamp(s.div(s.load_some(&group[first..]), divisor), MAX_LEVEL);
        let mut rounded = [0.0; MAX_LANES];
        s.store(&mut rounded, s.add(exact, s.splat(ROUND)));
        for lane in 0..S::LANES.min(group.len() - first) {
            levels[(first + lane) * stride] = rounded[lane].to_bits() as u8;
        }
    }
    scale
}

/// A block as attention reads it.
#[derive(Clone, Copy)]
pub(super) struct Block<'a> {
    pub bytes: &'a [u8],
    pub head_dim: usize,
    /// Bytes from it to the next block, which is prefetched.
    pub ahead: usize,
}

impl Block<'_> {
    /// Adds the dot product of each query with the key at each of `positions`, which are whole
    /// vectors, to the dense `scores`.
    #[inline(never)]
    pub fn score<S: Simd>(self, s: S, q: &[f32], positions: Range<usize>, scores: &mut [f32]) {
        let Self { bytes, head_dim, ahead } = self;
        let n = positions.len();
        let m = q.len() / head_dim;
        let scales = &bytes[Layout::of(head_dim).key_scales..];
        let mut dots = Scores([[0.0; BLOCK_POSITIONS]; QUERY_TILE]);
        let dots = &mut dots.0.as_flattened_mut()[..m * n];
        enter!(s, {
            for (group, columns) in groups(head_dim).enumerate() {
                let k = columns.len();
                let levels = &bytes[columns.start * BLOCK_POSITIONS + positions.start..];
                let levels = Rows { bytes: Strided::new(levels, BLOCK_POSITIONS, k, n), ahead };
                let q = Strided::new(&q[columns.start..], head_dim, m, k);
                accumulate_levels(s, levels, q, Shape { m, n, k }, dots, n);

                let scales = &scales[group * SCALE_ROW_BYTES..][2 * positions.start..];
                s.stream(scales.as_ptr().wrapping_add(ahead), 1);
                for position in (0..n).step_by(S::LANES) {
                    let scale = F16::load_some(s, &scales[2 * position..]);
                    for query in 0..m {
                        let at = query * n + position;
                        let sum = s.mul_add(s.load(&dots[at..]), scale, s.load(&scores[at..]));
                        s.store(&mut scores[at..], sum);
                        s.store(&mut dots[at..], s.splat(0.0));
                    }
                }
            }
        });
    }

    /// Adds the `wanted` columns, which are whole groups, of the value at each of `positions`, times
    /// each query's weight for it, to that query's row of `acc`.
    #[inline(never)]
    pub fn weigh<S: Simd>(
        self,
        s: S,
        weights: &[[f32; BLOCK_POSITIONS]],
        positions: Range<usize>,
        wanted: Range<usize>,
        acc: &mut [f32],
    ) {
        let Self { bytes, head_dim, ahead } = self;
        let layout = Layout::of(head_dim);
        let m = weights.len();
        let k = positions.len();
        let vectors = positions.start / S::LANES * S::LANES..positions.end;
        let mut scaled = Scores([[0.0; BLOCK_POSITIONS]; QUERY_TILE]);
        enter!(s, {
            for (group, columns) in groups(wanted.end).enumerate().skip(wanted.start / GROUP) {
                let scales = &bytes[layout.value_scales + group * SCALE_ROW_BYTES..];
                s.stream(scales.as_ptr().wrapping_add(ahead), 1);
                for position in vectors.clone().step_by(S::LANES) {
                    let scale = F16::load_some(s, &scales[2 * position..]);
                    for (scaled, weights) in scaled.0.iter_mut().zip(weights) {
                        let weight = s.mul(s.load(&weights[position..]), scale);
                        s.store(&mut scaled[position..], weight);
                    }
                }

                let n = columns.len();
                let levels = &bytes[layout.values + positions.start * head_dim + columns.start..];
                let levels = Rows { bytes: Strided::new(levels, head_dim, k, n), ahead };
                let x = &scaled.0.as_flattened()[positions.start..];
                let x = Strided::new(x, BLOCK_POSITIONS, m, k);
                let acc = &mut acc[columns.start - wanted.start..];
                accumulate_levels(s, levels, x, Shape { m, n, k }, acc, wanted.len());
            }
        });
    }
}
