//! Tile sizes for a matrix engine: the largest that it takes and that a core's scratch holds.

use core::ops::Range;

use forebay_shared::device::GemmLayout;
use forebay_shared::weight::WeightType;

use super::Attached;
use crate::kernels::Shape;
use crate::matrix_engine::QUEUE_DEPTH;
use crate::sram::ALIGN;

/// A small core takes longer to start a tile with fewer weights than DMA takes to fetch them.
const MIN_TAPERED_BYTES: usize = 24 << 10;

/// Which operands the engine may be unable to read in place, so that they need room in scratch.
#[derive(Clone, Copy, Default)]
pub(in crate::executor) struct Staging {
    pub activations: bool,
    pub weights: bool,
    /// The rows of activations, if all tiles multiply the same ones. A tile that takes them whole
    /// needs no second buffer.
    pub shared_rows: Option<usize>,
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
            let tile = Self { max: Shape { m, n, k }, ..self };
            let [activations, weights, scales] = tile.staged_bytes();
            let result = if has_result_buffers { 0 } else { m.saturating_mul(4 * n) };
            let doubled = [weights, scales, result, limits.workspace_bytes as usize];
            let aligned = |bytes: usize| bytes.next_multiple_of(ALIGN);
            // The epilogue may stage one row.
            tile.activation_buffers() * aligned(activations)
                + QUEUE_DEPTH * doubled.map(aligned).iter().sum::<usize>()
                + 4 * n
                + ALIGN
        };
        let mut needed = bytes(sides);
        let with_least = |axis: usize| {
            let mut least = sides;
            least[axis] = 1;
            if axis < free_sides && sides[axis] > 1 { bytes(least) } else { needed }
        };
        let least = if needed > scratch_bytes { [0, 1, 2].map(with_least) } else { [needed; 3] };
        let mut helps = least.map(|least| least < needed);
        // Activations that are fetched once stay whole, if they leave the weights a third.
        let is_fetched_once =
            self.staging.activations && self.staging.shared_rows == Some(sides[0]);
        helps[0] &= !is_fetched_once || least[1] > scratch_bytes / 3 * 2;
        while needed > scratch_bytes {
            // A square tile has the most multiply-adds for each byte moved.
            let can_shrink = |&axis: &usize| helps[axis] && sides[axis] > 1;
            let Some(axis) = (0..3).filter(can_shrink).max_by_key(|&axis| sides[axis]) else {
                break;
            };
            let is_alone = (0..3).filter(can_shrink).count() == 1;
            let mut side = sides[axis] * 3 / 4;
            if is_alone {
                // The need falls no faster than the side does.
                side = side.min(sides[axis].div_ceil((needed / scratch_bytes.max(1)).max(1)));
            }
            sides[axis] = within(sides[axis], side, multiples[axis]);
            needed = bytes(sides);
        }
        let [m, n, k] = sides;
        self.max = Shape { m, n, k };
        self
    }

    /// The blocks of scratch through which activations pass.
    pub(super) fn activation_buffers(&self) -> usize {
        if self.staging.shared_rows == Some(self.max.m) { 1 } else { QUEUE_DEPTH }
    }

    /// The columns of the next tile, when so many are left. Staged tiles taper, since nothing
    /// overlaps the GEMM and the epilogue of the last.
    pub fn next_width(&self, attached: &Attached<'_>, left: usize) -> usize {
        let multiple = attached.capabilities.n_multiple.max(1) as usize;
        let is_one_tile_high = self.activation_buffers() == 1;
        let is_long = left.saturating_mul(self.ty.row_bytes(self.max.k)) > 2 * MIN_TAPERED_BYTES;
        let tapers = self.staging.weights && is_one_tile_high && is_long;
        let half = if tapers { left.div_ceil(2).next_multiple_of(multiple) } else { left };
        self.max.n.min(left).min(half)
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
