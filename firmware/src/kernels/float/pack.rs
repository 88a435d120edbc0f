//! The layouts of packed floating-point activations.

use super::{STEPS, Segment};
use crate::kernels::simd::{Strip, Words, enter};

/// The order of the cells in each segment, which is padded with zeros to whole vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// As they come: step after step.
    Steps,
    /// Chain after chain.
    Chains,
}

/// Packs `row` into `out`, rounded to BF16 and two to a cell if `pairs`.
pub fn pack<S: Words>(s: S, order: Order, pairs: bool, row: &[f32], out: &mut [f32]) {
    let cells = STEPS * S::LANES;
    if !pairs {
        return row.chunks(cells).zip(out.chunks_mut(cells)).for_each(|(row, out)| {
            pack_segment(s, order, row, out);
        });
    }
    let mut rounded: Segment = [0.0; _];
    for (row, out) in row.chunks(2 * cells).zip(out.chunks_mut(cells)) {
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

fn pack_segment<S: Words>(s: S, order: Order, cells: &[f32], out: &mut [f32]) {
    let steps = cells.len().div_ceil(S::LANES);
    let out = &mut out[..steps * S::LANES];
    if order == Order::Steps {
        out[..cells.len()].copy_from_slice(cells);
        return out[cells.len()..].fill(0.0);
    }
    // The vector part takes `LANES` steps at a time, and lets the last group overlap its neighbour.
    let whole = Some(cells.len() / S::LANES).filter(|&whole| whole >= S::LANES).unwrap_or(0);
    enter!(s, {
        for first in (0..whole).step_by(S::LANES) {
            let first = first.min(whole - S::LANES);
            let bytes = bytemuck::cast_slice(&cells[first * S::LANES..]);
            let strip = Strip::new(bytes, 4 * S::LANES, S::LANES, 4 * S::LANES);
            for chain in (0..S::LANES).step_by(4) {
                for (i, words) in strip.read(s, 4 * chain).into_iter().enumerate() {
                    s.store(&mut out[(chain + i) * steps + first..], s.as_floats(words));
                }
            }
        }
    });
    for cell in whole * S::LANES..out.len() {
        out[cell % S::LANES * steps + cell / S::LANES] = cells.get(cell).copied().unwrap_or(0.0);
    }
}

/// Puts one whole segment back from [`Order::Chains`] into [`Order::Steps`].
pub fn restore_steps<S: Words>(chains: &[f32], out: &mut Segment) {
    let steps = chains.len() / S::LANES;
    for (cell, out) in out[..chains.len()].iter_mut().enumerate() {
        *out = chains[cell % S::LANES * steps + cell / S::LANES];
    }
}
