//! The form that all quantized types are unpacked to.
//!
//! A panel is a sequence of runs, each for as many weight rows as a vector has lanes. A run is
//! eight vectors of levels (four consecutive weights in a lane), then the scale of each group, then
//! the minimum of each group if the type has them.

use super::RUN;
use super::decoder::with_signs;
use super::formats::{each_byte, vectors};
use crate::kernels::simd::ByteDot;

/// Vectors of levels in a run.
pub const LEVELS: usize = RUN / 4;

/// The most vectors in a run.
pub const MAX_VECTORS: usize = LEVELS + 4;

/// Levels of 8 bits, plus [`ByteDot::WIDE_OFFSET`].
pub const WIDE: u8 = 0;
/// Levels from 0 to 31 that stand for themselves less a power of two.
pub const OFFSET: u8 = 1;
/// Levels from 0 to 31, and a minimum.
pub const MINIMUM: u8 = 2;
/// As [`OFFSET`], with levels up to 63.
pub const SIX_BITS: u8 = 3;

/// Runs of `GROUPS` groups with levels of one `KIND`, which is one of the constants above.
pub struct Layout<const KIND: u8, const GROUPS: usize>;

impl<const KIND: u8, const GROUPS: usize> Layout<KIND, GROUPS> {
    /// Vectors in a run.
    pub const VECTORS: usize = LEVELS + if KIND == MINIMUM { 2 * GROUPS } else { GROUPS };

    /// The vectors of a run, and zeros after them.
    #[inline(always)]
    pub fn run<S: ByteDot, const FACTORS: usize>(
        s: S,
        levels: [S::I; LEVELS],
        factors: [S::F; FACTORS],
    ) -> [S::I; MAX_VECTORS] {
        const { assert!(LEVELS + FACTORS == Self::VECTORS) };
        let mut run = [s.word(0); MAX_VECTORS];
        run[..LEVELS].copy_from_slice(&levels);
        for i in 0..FACTORS {
            run[LEVELS + i] = s.as_words(factors[i]);
        }
        run
    }
}

/// Where the runs of a block go as they are unpacked.
pub trait Sink<S: ByteDot> {
    /// Takes run `index` of the block. `factors` are the scales and then the minimums.
    fn take<const FACTORS: usize>(
        &mut self,
        s: S,
        index: usize,
        levels: [S::I; LEVELS],
        factors: [S::F; FACTORS],
    );

    /// Takes a run of [`WIDE`] levels as magnitudes below 64, and a bit of `signs` for each.
    #[inline(always)]
    fn take_signed<const N: usize>(
        &mut self,
        s: S,
        index: usize,
        magnitudes: [S::I; LEVELS],
        signs: S::I,
        scales: [S::F; N],
    ) {
        let offset = each_byte(s, S::WIDE_OFFSET);
        let levels = vectors!(LEVELS, |i| s.xor(with_signs(s, magnitudes[i], signs, i), offset));
        self.take(s, index, levels, scales);
    }
}
