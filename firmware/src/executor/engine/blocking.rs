//! Tile sizes for a matrix engine: the largest that it takes and that a core's scratch holds.

use core::ops::Range;

use forebay_shared::device::GemmLayout;
use forebay_shared::weight::WeightType;

use super::Attached;
use crate::kernels::Shape;
use crate::matrix_engine::QUEUE_DEPTH;
use crate::sram::ALIGN;

/// Which operands the engine may be unable to read in place, so that they need room in scratch.
#[derive(Clone, Copy, Default)]
pub(in crate::executor) struct Staging {
    pub activations: bool,
    pub weights: bool,
}

/// The largest tile of a GEMM.
#[derive(Clone, Copy)]
pub(in crate::executor) struct Blocking {
    pub layout: GemmLayout,
    pub ty: WeightType,
    pub max: Shape,
    pub staging: Staging,
}

impl Blocking {
    /// Shrinks the tile until the engine takes it and its pipeline fits, or it can shrink no further.
    pub fn fitted(mut self, attached: &Attached<'_>, scratch_bytes: usize) -> Self {
        let limits = &attached.capabilities;
        let multiples = [limits.m_multiple, limits.n_multiple, 1].map(|it| it.max(1) as usize);
        let within = |side: usize, max: usize, multiple: usize| match max.max(1) {
            max if side <= max => side,
            max if max > multiple => max / multiple * multiple,
            max => max,
        };
        let Shape { m, n, k } = self.max;
        let mut sides = [m, n, k];
        // The sum of an Nt GEMM is never split, since its order defines the bits.
        let free_sides = if self.layout == GemmLayout::Nt { 2 } else { 3 };
        for (axis, max) in
            [limits.max_m, limits.max_n, limits.max_k][..free_sides].iter().enumerate()
        {
            sides[axis] = within(sides[axis], *max as usize, multiples[axis]);
        }
        let has_result_buffers = attached.engine.result_buffers(0).is_some();
        let bytes = |[m, n, k]: [usize; 3]| {
            let operands = Self { max: Shape { m, n, k }, ..self }.staged_bytes();
            let result = if has_result_buffers { 0 } else { m.saturating_mul(4 * n) };
            let blocks = operands.into_iter().chain([result, limits.workspace_bytes as usize]);
            // The epilogue may stage one row.
            QUEUE_DEPTH * blocks.map(|it| it.next_multiple_of(ALIGN)).sum::<usize>() + 4 * n + ALIGN
        };
        while bytes(sides) > scratch_bytes {
            let shrunk = |axis: usize| {
                let mut sides = sides;
                sides[axis] = within(sides[axis], sides[axis] * 3 / 4, multiples[axis]);
                sides
            };
            // A square tile has the most multiply-adds for each byte moved.
            let helps = |&axis: &usize| {
                let mut least = sides;
                least[axis] = 1;
                bytes(least) < bytes(sides)
            };
            let longest = (0..free_sides).filter(helps).max_by_key(|&axis| sides[axis]);
            let Some(axis) = longest else { break };
            sides = shrunk(axis);
        }
        let [m, n, k] = sides;
        self.max = Shape { m, n, k };
        self
    }

    /// The scratch for one tile's activations, weights and scales.
    pub(super) fn staged_bytes(&self) -> [usize; 3] {
        let Self { layout, ty, max: Shape { m, n, k }, staging } = *self;
        let [activations, weights, scales] = if layout == GemmLayout::Nt {
            let scale_rows = n.div_ceil(ty.rows_per_scale());
            let packed = ty.activation_format().packed_row_bytes(k);
            [m * packed, n * ty.row_bytes(k), scale_rows * ty.row_scale_bytes(k)]
        } else {
            [4 * m * k, k * ty.row_bytes(n), 0]
        };
        let if_staged = |is_staged: bool, bytes: usize| if is_staged { bytes } else { 0 };
        [
            if_staged(staging.activations, activations),
            if_staged(staging.weights, weights),
            if_staged(staging.weights, scales),
        ]
    }
}

/// `0..length` in ranges of `size`, but for the last.
pub(in crate::executor) fn cut(length: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(size).map(move |first| first..length.min(first + size))
}
