//! The outer loops of quantized GEMM and GEMV: unpack `LANES` weight rows, then multiply.

use core::cell::Cell;
use core::ops::Range;

use forebay_shared::weight::WeightType;

use super::RUN;
use super::activations::ActivationRun;
use super::micro::MicroGemm;
use super::panel::MAX_VECTORS;
use super::routines::{BlockTile, Routines};
use crate::kernels::WeightTile;
use crate::kernels::lookahead::Lookahead;
use crate::kernels::simd::{ByteDot, LINE_BYTES, LaneRows, MAX_LANES, enter};
use crate::sram::Stack;

/// Runs that are unpacked or copied to the stack at a time.
const TILE_RUNS: usize = 16;

/// The most bytes that a row has in one block tile.
const TILE_ROW_BYTES: usize = WeightType::Q8_0.row_bytes(TILE_RUNS * RUN);

/// Runs in a panel in scratch. Four rows of as many activations fit the first-level cache.
const DEPTH: usize = 64;

/// The most rows of activations for which memory, not arithmetic, sets the pace.
const FEW_ROWS: usize = 8;

/// Whether the image has a type with two bytes of separate scales for each run.
const HAS_WIDE_SCALES: bool = WeightType::Int4.is_in_image()
    || WeightType::Int4F16.is_in_image()
    || WeightType::Nvfp4Split.is_in_image();

/// The dot product of every packed row, `row_bytes` apart, with every row of `w`.
pub fn multiply<S: ByteDot>(
    s: S,
    w: WeightTile,
    packed: &[u8],
    row_bytes: usize,
    out: &mut [f32],
    scratch: &mut Stack,
) {
    let gemm = QuantGemm {
        s,
        routines: Routines::of(w.ty),
        w,
        runs: w.columns / RUN,
        x: bytemuck::cast_slice(packed),
        x_rows: packed.len() / row_bytes,
        x_stride: row_bytes / size_of::<ActivationRun>(),
        tiles: BlockTiles::new(s, w),
    };
    if gemm.x_rows == 1 {
        return gemm.in_registers(out);
    }
    // Many rows of activations are read once for as many panels as the scratch holds. Few rows are
    // multiplied with each block tile as soon as it is unpacked, which also needs no scratch.
    let mut scratch = scratch.frame();
    let panel_vectors = gemm.runs.min(DEPTH) * gemm.routines.vectors;
    let fitting = scratch.free_bytes() / (panel_vectors * size_of::<S::I>());
    let count = if gemm.x_rows > FEW_ROWS { fitting.min(w.rows.div_ceil(S::LANES)) } else { 0 };
    match scratch.alloc(count * panel_vectors) {
        Ok(panels) if count > 0 => gemm.in_panels(panels, count * S::LANES, DEPTH, out),
        _ => gemm.in_panels(&mut [s.word(0); TILE_RUNS * MAX_VECTORS], S::LANES, TILE_RUNS, out),
    }
}

struct QuantGemm<'a, S: ByteDot> {
    s: S,
    routines: Routines<S>,
    w: WeightTile<'a>,
    runs: usize,
    x: &'a [ActivationRun],
    x_rows: usize,
    x_stride: usize,
    tiles: BlockTiles<'a, S>,
}

impl<S: ByteDot> QuantGemm<'_, S> {
    /// For one row of activations, whose weights need not be stored once they are unpacked.
    fn in_registers(&self, out: &mut [f32]) {
        for row in (0..out.len()).step_by(S::LANES) {
            // The last rows overlap the ones before, rather than be copied and padded.
            let row = row.min(out.len().saturating_sub(S::LANES));
            let mut sums = [0.0; MAX_LANES];
            self.tiles.for_each(row, 0..self.runs, &mut |tile, run| {
                (self.routines.dot)(self.s, tile, &self.x[run..], &mut sums);
            });
            match out[row..].get_mut(..S::LANES) {
                Some(out) => out.copy_from_slice(&sums[..S::LANES]),
                None => out.copy_from_slice(&sums[..self.w.rows]),
            }
        }
    }

    /// Unpacks `depth` runs of `group` weight rows at a time.
    fn in_panels(&self, panels: &mut [S::I], group: usize, depth: usize, out: &mut [f32]) {
        let Self { s, ref routines, w, x_rows, x_stride, .. } = *self;
        for first_row in (0..w.rows).step_by(group) {
            let weight_rows = group.min(w.rows - first_row);
            for first_run in (0..self.runs).step_by(depth) {
                let runs = depth.min(self.runs - first_run);
                for strip in 0..weight_rows.div_ceil(S::LANES) {
                    let row = first_row + strip * S::LANES;
                    self.tiles.for_each(row, first_run..first_run + runs, &mut |tile, run| {
                        let at = (strip * runs + run - first_run) * routines.vectors;
                        (routines.unpack)(s, tile, &mut panels[at..]);
                    });
                }
                let gemm = MicroGemm {
                    panels,
                    weight_rows,
                    runs,
                    offset_bits: routines.offset_bits,
                    x: &self.x[first_run..],
                    x_rows,
                    x_stride,
                    out_stride: w.rows,
                    fresh: first_run == 0,
                };
                (routines.multiply)(s, &gemm, &mut out[first_row..]);
            }
        }
    }
}

/// Cuts weights into block tiles, and prefetches ahead of them.
pub struct BlockTiles<'a, S> {
    s: S,
    w: WeightTile<'a>,
    lookahead: Cell<Lookahead>,
}

impl<'a, S: ByteDot> BlockTiles<'a, S> {
    #[inline(always)]
    pub fn new(s: S, w: WeightTile<'a>) -> Self {
        let lookahead = Lookahead::start(s, w.data, S::LANES * w.ty.row_bytes(w.columns));
        Self { s, w, lookahead: Cell::new(lookahead) }
    }

    /// Calls `work` with block tiles that cover `runs` of the `LANES` rows from `row` on, and with
    /// the first run of each. Rows past the tile's end read as zeros.
    pub fn for_each(
        &self,
        row: usize,
        runs: Range<usize>,
        work: &mut dyn FnMut(&BlockTile, usize),
    ) {
        let w = self.w;
        if w.rows - row < S::LANES || w.ty.block_scale_bytes() > 0 {
            return self.for_each_padded(row, runs, work);
        }
        let row_bytes = w.ty.row_bytes(w.columns);
        let width = w.ty.row_bytes(runs.len() * RUN);
        let bytes = &w.data[row * row_bytes + w.ty.row_bytes(runs.start * RUN)..];
        let blocks = LaneRows::new(bytes, row_bytes, S::LANES, width);
        let lookahead = self.lookahead.get();
        work(&BlockTile { blocks, runs: runs.len(), scales: &[], lookahead }, runs.start);
        self.lookahead.set(lookahead.skip(S::LANES * width));
    }

    /// For too few rows, or separate scales. It is apart because its frame takes pages of stack,
    /// which every call probes.
    #[inline(never)]
    fn for_each_padded(
        &self,
        row: usize,
        runs: Range<usize>,
        work: &mut dyn FnMut(&BlockTile, usize),
    ) {
        let w = self.w;
        let rows = S::LANES.min(self.w.rows - row);
        let row_bytes = w.ty.row_bytes(w.columns);
        let mut scales = [self.s.word(0); TILE_RUNS];
        for first in runs.clone().step_by(TILE_RUNS) {
            let runs = TILE_RUNS.min(runs.end - first);
            let width = w.ty.row_bytes(runs * RUN);
            let mut bytes = &w.data[row * row_bytes + w.ty.row_bytes(first * RUN)..];
            let mut stride = row_bytes;
            let padded: [[u8; TILE_ROW_BYTES]; MAX_LANES];
            if rows < S::LANES {
                padded = gather(bytes, stride, rows, width);
                (bytes, stride) = (padded.as_flattened(), TILE_ROW_BYTES);
            }
            match w.ty.block_scale_bytes() {
                0 => {}
                2 if HAS_WIDE_SCALES => {
                    self.transpose_scales::<2>(row..row + rows, first, &mut scales)
                }
                _ => self.transpose_scales::<1>(row..row + rows, first, &mut scales),
            }
            let scales = bytemuck::cast_slice(&scales);
            let blocks = LaneRows::new(bytes, stride, S::LANES, width);
            let lookahead = self.lookahead.get();
            work(&BlockTile { blocks, runs, scales, lookahead }, first);
            self.lookahead.set(lookahead.skip(S::LANES * width));
        }
    }

    /// Makes a vector of the separate scales of each run from `first_run` on, with a row's in the
    /// low `BYTES` of its lane.
    fn transpose_scales<const BYTES: usize>(
        &self,
        rows: Range<usize>,
        first_run: usize,
        out: &mut [S::I; TILE_RUNS],
    ) {
        let Self { s, w, .. } = *self;
        let stride = w.ty.row_scale_bytes(w.columns);
        let bytes = &w.scales[rows.start * stride + first_run * BYTES..];
        // Reading on into the next row is faster than padding.
        let width = (TILE_RUNS * BYTES).min(bytes.len() - (rows.len() - 1) * stride);
        let upcoming =
            w.scales.as_ptr().wrapping_add(rows.end * stride + first_run * BYTES * S::LANES);
        enter!(s, {
            s.stream(upcoming, (TILE_RUNS * BYTES * S::LANES).div_ceil(LINE_BYTES));
            let scales = LaneRows::new(bytes, stride, rows.len(), width);
            for part in 0..BYTES {
                let words = scales.read_padded(s, 16 * part);
                for run in 0..TILE_RUNS / BYTES {
                    let byte = run * BYTES;
                    out[part * TILE_RUNS / BYTES + run] =
                        s.shift_right(words[byte / 4], 8 * (byte % 4));
                }
            }
        });
    }
}

/// Copies `width` bytes of each of `rows` rows, `stride` apart, into rows of zeros.
fn gather<const N: usize>(
    bytes: &[u8],
    stride: usize,
    rows: usize,
    width: usize,
) -> [[u8; N]; MAX_LANES] {
    let mut gathered = [[0; N]; MAX_LANES];
    for (row, to) in gathered[..rows].iter_mut().enumerate() {
        to[..width].copy_from_slice(&bytes[row * stride..][..width]);
    }
    gathered
}
