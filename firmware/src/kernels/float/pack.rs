//! The layouts of packed floating-point activations.

use super::{SEGMENT_VECTORS, Segment};
use crate::kernels::simd::{LaneRows, Words, enter};

/// The order of the elements in each segment, which is padded with zeros to whole vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// As they come: vector after vector.
    ByVector,
    /// Accumulator after accumulator.
    ByAccumulator,
}

/// Packs `row` into `out`, rounded to BF16 and two to an element if `pairs`.
pub fn pack<S: Words>(s: S, order: Order, pairs: bool, row: &[f32], out: &mut [f32]) {
    let elements = SEGMENT_VECTORS * S::LANES;
    if !pairs {
        return row.chunks(elements).zip(out.chunks_mut(elements)).for_each(|(row, out)| {
            pack_segment(s, order, row, out);
        });
    }
    let mut rounded: Segment = [0.0; _];
    for (row, out) in row.chunks(2 * elements).zip(out.chunks_mut(elements)) {
        let rounded = &mut rounded[..row.len().div_ceil(2)];
        let halves: &mut [u16] = bytemuck::cast_slice_mut(rounded);
        halves[row.len()..].fill(0);
        enter!(
            s,
            for (half, &x) in halves.iter_mut().zip(row) {
                *half = nearest_bf16(x);
            }
        );
        pack_segment(s, order, rounded, out);
    }
}

/// Ties go to even. It has no branch, so that the compiler vectorises the loop around it.
#[inline(always)]
fn nearest_bf16(x: f32) -> u16 {
    let bits = if x.is_nan() { f32::NAN } else { x }.to_bits();
    ((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16
}

fn pack_segment<S: Words>(s: S, order: Order, elements: &[f32], out: &mut [f32]) {
    let depth = elements.len().div_ceil(S::LANES);
    let out = &mut out[..depth * S::LANES];
    if order == Order::ByVector {
        out[..elements.len()].copy_from_slice(elements);
        return out[elements.len()..].fill(0.0);
    }
    // The vector part takes `LANES` vectors at a time, and lets the last group overlap its
    // neighbour.
    let whole = Some(elements.len() / S::LANES).filter(|&whole| whole >= S::LANES).unwrap_or(0);
    enter!(s, {
        for first in (0..whole).step_by(S::LANES) {
            let first = first.min(whole - S::LANES);
            let bytes = bytemuck::cast_slice(&elements[first * S::LANES..]);
            let strip = LaneRows::new(bytes, 4 * S::LANES, S::LANES, 4 * S::LANES);
            for accumulator in (0..S::LANES).step_by(4) {
                for (i, words) in strip.read(s, 4 * accumulator).into_iter().enumerate() {
                    s.store(&mut out[(accumulator + i) * depth + first..], s.as_floats(words));
                }
            }
        }
    });
    for element in whole * S::LANES..out.len() {
        out[element % S::LANES * depth + element / S::LANES] =
            elements.get(element).copied().unwrap_or(0.0);
    }
}

/// Puts one whole segment back from [`Order::ByAccumulator`] into [`Order::ByVector`].
pub fn restore_vector_order<S: Words>(accumulators: &[f32], out: &mut Segment) {
    let depth = accumulators.len() / S::LANES;
    for (element, out) in out[..accumulators.len()].iter_mut().enumerate() {
        *out = accumulators[element % S::LANES * depth + element / S::LANES];
    }
}
