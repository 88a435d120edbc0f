//! The table of quantized types, and the two loops that are compiled for each of them.

use forebay_shared::weight::WeightType;

use super::RUN;
use super::activations::ActivationRun;
use super::decoder::with_signs;
use super::formats::*;
use super::low_bit::*;
use super::micro::MicroGemm;
use super::panel::{LEVELS, Layout, MINIMUM, OFFSET, SIX_BITS, Sink, WIDE};
use crate::kernels::lookahead::Lookahead;
use crate::kernels::simd::{ByteDot, LaneRows, align_spills, enter};

/// The same blocks of `LANES` rows.
#[derive(Clone, Copy)]
pub struct BlockTile<'a> {
    pub blocks: LaneRows<'a>,
    pub runs: usize,
    /// The blocks' separate scales, if their type has them: for each run, the bits of a vector with
    /// the run's scales in the low bytes of each lane.
    pub scales: &'a [f32],
    pub lookahead: Lookahead,
}

/// The code for one weight type.
pub struct Routines<S: ByteDot> {
    /// Writes a block tile to a panel.
    pub unpack: fn(S, &BlockTile, &mut [S::I]),
    pub multiply: fn(S, &MicroGemm<S>, &mut [f32]),
    /// Adds the products of a block tile with one row of activations to a sum for each lane.
    pub dot: fn(S, &BlockTile, &[ActivationRun], &mut [f32]),
    /// Vectors in an unpacked run.
    pub vectors: usize,
    pub offset_bits: usize,
}

/// Defines `unpack`, which hands the runs of a tile's next block to a sink, and `RUNS`, their count.
macro_rules! unpacker {
    ($ty:ident: $unpack:ident $(($scales:ident))?) => {
        const TYPE: WeightType = WeightType::$ty;
        const RUNS: usize = TYPE.block_weights() / RUN;

        #[inline(always)]
        fn unpack<S: ByteDot>(s: S, tile: &mut BlockTile, sink: impl Sink<S>) {
            const BYTES: usize = TYPE.block_bytes();
            let block = tile.blocks.split_off(BYTES);
            let lookahead = &mut tile.lookahead;
            let bytes = BYTES * S::LANES / RUNS;
            let sink = &mut Prefetching { sink, lookahead, bytes };
            $(
                let $scales = s.as_words(s.load(tile.scales));
                tile.scales = &tile.scales[S::LANES..];
            )?
            $unpack(s, block, $($scales,)? sink);
        }
    };
}

macro_rules! routines {
    ($ty:ident: $unpack:ident $(($scales:ident))?, $kind:ident, $groups:literal, $offset:expr) => {{
        const OFFSET_BITS: usize = u8::trailing_zeros($offset) as usize;
        const VECTORS: usize = Layout::<$kind, $groups>::VECTORS;
        unpacker!($ty: $unpack $(($scales))?);

        Routines {
            unpack: |s, tile, panel| enter!(s, {
                align_spills();
                let panel = &mut panel[..tile.runs * VECTORS];
                let tile = &mut { *tile };
                for runs in panel.chunks_exact_mut(RUNS * VECTORS) {
                    unpack(s, tile, Store::<S, $kind, $groups>(runs));
                }
            }),
            multiply: Layout::<$kind, $groups>::multiply,
            dot: |s, tile, x, out| enter!(s, {
                align_spills();
                let mut sums = [[s.load(out)]];
                let tile = &mut { *tile };
                for x in x[..tile.runs].chunks_exact(RUNS) {
                    let sums = &mut sums;
                    unpack(s, tile, Dot::<S, $kind, $groups, OFFSET_BITS> { x, sums });
                }
                s.store(out, sums[0][0]);
            }),
            vectors: VECTORS,
            offset_bits: OFFSET_BITS,
        }
    }};
}

/// Expands `$row!` with the row of the table that `$of` names.
macro_rules! for_type {
    ($of:expr, $row:ident) => {
        // The unpacker, the kind of levels, the groups in a run, and the offset of the levels.
        for_type! { $of, $row;
            Q8_0: q8_0, WIDE, 1, 0;
            Q4_0: q4_0, OFFSET, 1, 8;
            Q4_1: q4_1, MINIMUM, 1, 0;
            Q5_0: q5_0, OFFSET, 1, 16;
            Q5_1: q5_1, MINIMUM, 1, 0;
            Q2K: q2_k, MINIMUM, 2, 0;
            Q3K: q3_k, OFFSET, 2, 4;
            Q4K: q4_k, MINIMUM, 1, 0;
            Q5K: q5_k, MINIMUM, 1, 0;
            Q6K: q6_k, SIX_BITS, 2, 32;
            Iq4Nl: iq4_nl, WIDE, 1, 0;
            Iq4Xs: iq4_xs, WIDE, 1, 0;
            Mxfp4: mxfp4, OFFSET, 1, MXFP4_OFFSET;
            Mxfp4Split: mxfp4_split(scales), OFFSET, 1, MXFP4_OFFSET;
            Iq1S: iq1_s, OFFSET, 1, IQ1_OFFSET;
            Iq1M: iq1_m, OFFSET, 2, IQ1_OFFSET;
            Iq2Xxs: iq2_xxs, WIDE, 1, 0;
            Iq2Xs: iq2_xs, WIDE, 2, 0;
            Iq2S: iq2_s, WIDE, 2, 0;
            Iq3Xxs: iq3_xxs, WIDE, 1, 0;
            Iq3S: iq3_s, WIDE, 1, 0;
            Int4: int4(scales), OFFSET, 1, 8;
            Int4F16: int4_f16(scales), OFFSET, 1, 8;
            Nvfp4: nvfp4, OFFSET, 2, MXFP4_OFFSET;
            Nvfp4Split: nvfp4_split(scales), OFFSET, 2, MXFP4_OFFSET;
        }
    };
    ($of:expr, $row:ident; $($ty:ident: $unpack:ident $(($scales:ident))?, $kind:ident,
     $groups:literal, $offset:expr;)*) => {
        match $of {
            $(WeightType::$ty if const { WeightType::$ty.is_in_image() } => {
                $row!($ty: $unpack $(($scales))?, $kind, $groups, $offset)
            })*
            _ => $crate::image::not_in_image(),
        }
    };
}

impl<S: ByteDot> Routines<S> {
    pub fn of(ty: WeightType) -> Self {
        for_type!(ty, routines)
    }
}

// Declared here, so that it sees the macros above.
#[cfg(all(feature = "bare", target_arch = "aarch64", target_feature = "neon"))]
#[path = "wide_panel.rs"]
pub mod wide_panel;

/// Writes runs to a block's part of a panel.
struct Store<'a, S: ByteDot, const KIND: u8, const GROUPS: usize>(&'a mut [S::I]);

impl<S: ByteDot, const KIND: u8, const GROUPS: usize> Sink<S> for Store<'_, S, KIND, GROUPS> {
    #[inline(always)]
    fn take<const N: usize>(&mut self, s: S, index: usize, w: [S::I; LEVELS], factors: [S::F; N]) {
        let run = Layout::<KIND, GROUPS>::run(s, w, factors);
        self.0[index * (LEVELS + N)..][..LEVELS + N].copy_from_slice(&run[..LEVELS + N]);
    }
}

/// Multiplies runs with a block's activations while they are still in registers.
struct Dot<'a, S: ByteDot, const KIND: u8, const GROUPS: usize, const OFFSET_BITS: usize> {
    x: &'a [ActivationRun],
    sums: &'a mut [[S::F; 1]; 1],
}

impl<S: ByteDot, const KIND: u8, const GROUPS: usize, const OFFSET_BITS: usize> Sink<S>
    for Dot<'_, S, KIND, GROUPS, OFFSET_BITS>
{
    #[inline(always)]
    fn take<const N: usize>(&mut self, s: S, index: usize, w: [S::I; LEVELS], factors: [S::F; N]) {
        let run = Layout::<KIND, GROUPS>::run(s, w, factors);
        Layout::<KIND, GROUPS>::add_run(s, [&run], [&self.x[index]], OFFSET_BITS, self.sums);
    }

    /// The signs go to the activations, which leaves narrow weights with no offset.
    #[inline(always)]
    fn take_signed<const N: usize>(
        &mut self,
        s: S,
        index: usize,
        magnitudes: [S::I; LEVELS],
        signs: S::I,
        scales: [S::F; N],
    ) {
        let x = &self.x[index];
        let fours: [u32; LEVELS] = bytemuck::cast(x.levels);
        let levels = vectors!(LEVELS, |i| with_signs(s, s.word(fours[i]), signs, i));
        let sum = &mut self.sums[0][0];
        for group in 0..N {
            let mut dot = s.word(0);
            for pair in 0..LEVELS / N / 2 {
                let at = group * LEVELS / N + 2 * pair;
                let w = [magnitudes[at], magnitudes[at + 1]];
                dot = s.dot_narrow(dot, w, [levels[at], levels[at + 1]]);
            }
            *sum = s.mul_add(s.to_floats(dot), s.mul(scales[group], s.splat(x.scale)), *sum);
        }
    }
}

/// Moves the lookahead on by a vector of runs with each run.
struct Prefetching<'a, K> {
    sink: K,
    lookahead: &'a mut Lookahead,
    bytes: usize,
}

impl<S: ByteDot, K: Sink<S>> Sink<S> for Prefetching<'_, K> {
    #[inline(always)]
    fn take<const N: usize>(&mut self, s: S, index: usize, w: [S::I; LEVELS], factors: [S::F; N]) {
        self.sink.take(s, index, w, factors);
        self.lookahead.advance(s, self.bytes, self.bytes);
    }

    #[inline(always)]
    fn take_signed<const N: usize>(
        &mut self,
        s: S,
        index: usize,
        magnitudes: [S::I; LEVELS],
        signs: S::I,
        scales: [S::F; N],
    ) {
        // Its branch also keeps the compiler from mixing the gathers with the products, which is slower.
        self.lookahead.advance(s, self.bytes, self.bytes);
        self.sink.take_signed(s, index, magnitudes, signs, scales);
    }
}
