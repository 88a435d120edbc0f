//! Unpacks quantized weights with NEON into panels of any width, for outer products.
//!
//! A panel is a sequence of lines, each with one word for every weight row. A group of weights that
//! share a scale takes lines of levels (four signed bytes in a word), then a line of scales, then a
//! line of minimums if the type has them.

use core::arch::aarch64::{uint32x4_t, vdupq_n_u8, vreinterpretq_u8_u32, vst1q_u8, vsubq_u8};
use core::ops::Range;

use super::*;
use crate::kernels::WeightTile;
use crate::kernels::quant::RunForm;
use crate::kernels::quant::tiles::BlockTiles;
use crate::kernels::simd::{Neon, Simd, Words};

type Vectors = Neon<false>;

/// Writes a block tile to the start of each line, given the vectors in a line.
type Unpack = fn(Vectors, &BlockTile, &mut [uint32x4_t], usize);

macro_rules! unpack_to_lines {
    ($ty:ident: $unpack:ident $(($scales:ident))?, $kind:ident, $groups:literal, $offset:expr) => {{
        const LINES: usize = Layout::<$kind, $groups>::VECTORS;
        unpacker!($ty: $unpack $(($scales))?);
        const { assert!(LINES == lines_per_run(TYPE)) };

        |s, tile, panel, stride| {
            let tile = &mut { *tile };
            assert!((tile.runs * LINES - 1) * stride < panel.len());
            let mut next = panel.as_mut_ptr();
            for _ in 0..tile.runs / RUNS {
                unpack(s, tile, Lines::<$groups, { $offset }> { next: &mut next, stride });
            }
        }
    }};
}

const fn lines_per_run(ty: WeightType) -> usize {
    let form = RunForm::of(ty);
    LEVELS + if form.has_minimum { 2 * form.groups } else { form.groups }
}

/// Unpacks parts of one tile of weights.
pub struct WideUnpacker<'a> {
    s: Vectors,
    tiles: BlockTiles<'a, Vectors>,
    unpack: Unpack,
    lines_per_run: usize,
}

impl<'a> WideUnpacker<'a> {
    /// It panics unless the weights are quantized.
    pub fn new(w: WeightTile<'a>) -> Self {
        let s = Vectors::detect().expect("the target has NEON");
        Self {
            s,
            tiles: BlockTiles::new(s, w.checked()),
            unpack: for_type!(w.ty, unpack_to_lines),
            lines_per_run: lines_per_run(w.ty),
        }
    }

    /// The lines that a run takes.
    pub fn lines_per_run(&self) -> usize {
        self.lines_per_run
    }

    /// Writes `runs`, which are whole blocks, of `rows` to lines of `width` words. That is a
    /// multiple of 4, and the panel is aligned to 16 bytes.
    pub fn unpack(&self, rows: Range<usize>, runs: Range<usize>, panel: &mut [u32], width: usize) {
        let panel: &mut [uint32x4_t] = bytemuck::cast_slice_mut(panel);
        let stride = width / Vectors::LANES;
        for strip in 0..rows.len().div_ceil(Vectors::LANES) {
            let row = rows.start + strip * Vectors::LANES;
            self.tiles.for_each(row, runs.clone(), &mut |tile, run| {
                let line = (run - runs.start) * self.lines_per_run;
                (self.unpack)(self.s, tile, &mut panel[line * stride + strip..], stride);
            });
        }
    }
}

/// Writes each run below the last, less the `OFFSET` of its levels. Whoever makes it has checked
/// that the panel holds all the lines.
struct Lines<'a, const GROUPS: usize, const OFFSET: u8> {
    next: &'a mut *mut uint32x4_t,
    stride: usize,
}

impl<const GROUPS: usize, const OFFSET: u8> Lines<'_, GROUPS, OFFSET> {
    #[inline(always)]
    fn put(&mut self, words: uint32x4_t, offset: u8) {
        // SAFETY: the target has NEON, and the panel holds the line.
        unsafe {
            let bytes = vsubq_u8(vreinterpretq_u8_u32(words), vdupq_n_u8(offset));
            vst1q_u8(self.next.cast(), bytes);
        }
        *self.next = self.next.wrapping_add(self.stride);
    }
}

impl<const GROUPS: usize, const OFFSET: u8> Sink<Vectors> for Lines<'_, GROUPS, OFFSET> {
    #[inline(always)]
    fn take<const N: usize>(
        &mut self,
        s: Vectors,
        _: usize,
        levels: [uint32x4_t; LEVELS],
        factors: [<Vectors as Simd>::F; N],
    ) {
        // Unrolled by hand, so that the levels stay in registers in a build for size.
        vectors!(2, |half| {
            vectors!(4, |i| self.put(levels[4 * half + i], OFFSET));
            if GROUPS == 2 || half == 1 {
                let group = half * (GROUPS - 1);
                self.put(s.as_words(factors[group]), 0);
                if N > GROUPS {
                    self.put(s.as_words(factors[GROUPS + group]), 0);
                }
            }
        });
    }
}
