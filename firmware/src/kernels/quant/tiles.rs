//! The loops that unpack a tile of quantized weights, piece by piece, and multiply the pieces.

use core::ops::Range;

use forebay_shared::weight::WeightType;

use super::activations::ActivationRun;
use super::micro::Pass;
use super::panel::{Layout, MINIMUM, MOST_VECTORS, OFFSET, WIDE};
use super::{RUN, formats};
use crate::kernels::WeightTile;
use crate::kernels::simd::{ByteDot, MAX_LANES, Strip, enter};
use crate::sram::Stack;

/// Runs that are unpacked at a time: few enough to stay in the first-level cache.
const PIECE: usize = 16;

/// Runs in a panel in scratch. Four rows of as many activations fit the first-level cache.
const DEPTH: usize = 4 * PIECE;

/// The most bytes that a row has in one piece.
const PIECE_BYTES: usize = WeightType::Q8_0.row_bytes(PIECE * RUN);

/// The same blocks of `LANES` rows.
struct Piece<'a> {
    blocks: Strip<'a>,
    count: usize,
    /// The blocks' separate scales, if their type has them.
    scales: Strip<'a>,
    /// Where to prefetch as many bytes as the piece has.
    upcoming: *const u8,
}

/// The code for one weight type.
struct Routines<S: ByteDot> {
    unpack: fn(S, &Piece, &mut [S::I]),
    multiply: fn(S, &Pass<S>, &mut [f32]),
    /// Vectors in an unpacked run.
    vectors: usize,
    offset_bits: usize,
}

impl<S: ByteDot> Routines<S> {
    fn of(ty: WeightType) -> Self {
        macro_rules! table {
            ($($ty:ident: $unpack:ident $(($scales:ident))?, $kind:ident, $groups:literal,
               $offset:expr;)*) => {
                match ty {
                    $(WeightType::$ty => Self {
                        unpack: |s, piece, panel| enter!(s, {
                            const TYPE: WeightType = WeightType::$ty;
                            let vectors = Layout::<$kind, $groups>::VECTORS;
                            let runs = panel.chunks_exact_mut(TYPE.block_weights() / RUN * vectors);
                            for (index, panel) in runs.take(piece.count).enumerate() {
                                let block = piece.block(s, index, TYPE.block_bytes());
                                $(let $scales = piece.scales.read(s, index)[0];)?
                                formats::$unpack(s, block, $($scales,)? panel);
                            }
                        }),
                        multiply: Layout::<$kind, $groups>::multiply,
                        vectors: Layout::<$kind, $groups>::VECTORS,
                        offset_bits: u8::trailing_zeros($offset) as usize,
                    },)*
                    _ => unreachable!("{ty} is not quantized"),
                }
            };
        }
        // The unpacker, the kind of levels, the groups in a run, and the offset of the levels.
        table! {
            Q8_0: q8_0, WIDE, 1, 0;
            Q4_0: q4_0, OFFSET, 1, 8;
            Q4_1: q4_1, MINIMUM, 1, 0;
            Q5_0: q5_0, OFFSET, 1, 16;
            Q5_1: q5_1, MINIMUM, 1, 0;
            Q2K: q2_k, MINIMUM, 2, 0;
            Q3K: q3_k, OFFSET, 2, 4;
            Q4K: q4_k, MINIMUM, 1, 0;
            Q5K: q5_k, MINIMUM, 1, 0;
            Q6K: q6_k, OFFSET, 2, 32;
            Iq4Nl: iq4_nl, WIDE, 1, 0;
            Iq4Xs: iq4_xs, WIDE, 1, 0;
            Mxfp4: mxfp4, OFFSET, 1, formats::MXFP4_OFFSET;
            Mxfp4Split: mxfp4_split(scales), OFFSET, 1, formats::MXFP4_OFFSET;
        }
    }
}

impl Piece<'_> {
    #[inline(always)]
    fn block<S: ByteDot>(&self, s: S, index: usize, bytes: usize) -> Strip<'_> {
        let share = S::LANES * bytes;
        for line in 0..share.div_ceil(64) {
            s.prefetch(self.upcoming.wrapping_add(index * share + 64 * line));
        }
        self.blocks.columns(index * bytes, bytes)
    }
}

/// The product of every packed row, `row_bytes` apart, with every row of `w`.
pub fn multiply<S: ByteDot>(
    s: S,
    w: WeightTile,
    packed: &[u8],
    row_bytes: usize,
    out: &mut [f32],
    scratch: &mut Stack,
) {
    let routines = Routines::<S>::of(w.ty);
    let x: &[ActivationRun] = bytemuck::cast_slice(packed);
    let (x_rows, runs) = (packed.len() / row_bytes, w.columns / RUN);

    // Many rows of activations are read once for as many panels as the scratch holds. Few rows are
    // multiplied with each piece as soon as it is unpacked, which also needs no scratch.
    let mut scratch = scratch.frame();
    let panel_vectors = runs.min(DEPTH) * routines.vectors;
    let fitting = scratch.free_bytes() / (panel_vectors * size_of::<S::I>());
    let count = if x_rows > 8 { fitting.min(w.rows.div_ceil(S::LANES)) } else { 0 };
    let mut one_piece = [bytemuck::Zeroable::zeroed(); PIECE * MOST_VECTORS];
    let (panels, group, depth) = match scratch.take(count * panel_vectors) {
        Ok(panels) if count > 0 => (panels, count * S::LANES, DEPTH),
        _ => (&mut one_piece[..], S::LANES, PIECE),
    };

    for first_row in (0..w.rows).step_by(group) {
        let weight_rows = group.min(w.rows - first_row);
        for first_run in (0..runs).step_by(depth) {
            let runs = depth.min(runs - first_run);
            for strip in 0..weight_rows.div_ceil(S::LANES) {
                for run in (0..runs).step_by(PIECE) {
                    let piece = first_run + run..first_run + runs.min(run + PIECE);
                    let panel = &mut panels[(strip * runs + run) * routines.vectors..];
                    unpack(s, &routines, w, first_row + strip * S::LANES, piece, panel);
                }
            }
            let pass = Pass {
                panels,
                weight_rows,
                runs,
                offset_bits: routines.offset_bits,
                x: &x[first_run..],
                x_rows,
                x_stride: row_bytes / size_of::<ActivationRun>(),
                out_stride: w.rows,
                fresh: first_run == 0,
            };
            (routines.multiply)(s, &pass, &mut out[first_row..]);
        }
    }
}

/// Unpacks `runs` of the `LANES` rows from `row` on. Rows past the tile's end unpack as zeros.
#[inline(always)]
fn unpack<S: ByteDot>(
    s: S,
    routines: &Routines<S>,
    w: WeightTile,
    row: usize,
    runs: Range<usize>,
    panel: &mut [S::I],
) {
    let (rows, columns) = (S::LANES.min(w.rows - row), runs.len() * RUN);
    let (mut stride, width) = (w.ty.row_bytes(w.columns), w.ty.row_bytes(columns));
    let start = w.ty.row_bytes(runs.start * RUN);
    let mut bytes = &w.data[row * stride + start..];
    let upcoming = w.data.as_ptr().wrapping_add((row + S::LANES) * stride + S::LANES * start);

    let padded: [[u8; PIECE_BYTES]; MAX_LANES];
    if rows < S::LANES {
        padded = gather(bytes, stride, rows, width);
        (bytes, stride) = (padded.as_flattened(), PIECE_BYTES);
    }
    // A scale is read as the first of 16 bytes, so the rows of scales get room after them.
    let gathered: [[u8; PIECE + 16]; MAX_LANES];
    let mut scales = Strip::new(&[], 0, S::LANES, 0);
    if !w.scales.is_empty() {
        let stride = w.ty.row_scale_bytes(w.columns);
        gathered = gather(&w.scales[row * stride + runs.start..], stride, rows, runs.len());
        scales = Strip::new(gathered.as_flattened(), PIECE + 16, S::LANES, PIECE + 16);
    }
    let blocks = Strip::new(bytes, stride, S::LANES, width);
    let piece = Piece { blocks, count: columns / w.ty.block_weights(), scales, upcoming };
    (routines.unpack)(s, &piece, panel);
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
