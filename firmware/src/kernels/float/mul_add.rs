//! The multiply-add of one 32-bit element of activations with its weights, for each weight type.

use super::{Bf16, Element, F16, F32, Fp8};
use crate::kernels::simd::Words;

/// One way to multiply. An element of activations always has 32 bits.
pub trait MulAdd<S: Words>: Copy {
    /// How an element of weights is stored.
    type Storage: Element;
    /// Bytes of an element of weights.
    const BYTES: usize = <Self::Storage as Element>::BYTES;

    /// Element `index` of those that share each of `words`.
    fn element(s: S, words: S::I, index: usize) -> S::F;

    /// `sum + w * x`.
    #[inline(always)]
    fn mul_add(self, s: S, w: S::F, x: S::F, sum: S::F) -> S::F {
        s.mul_add(w, x, sum)
    }
}

impl<S: Words> MulAdd<S> for F32 {
    type Storage = Self;

    #[inline(always)]
    fn element(s: S, words: S::I, _: usize) -> S::F {
        s.as_floats(words)
    }
}

impl<S: Words> MulAdd<S> for F16 {
    type Storage = Self;

    #[inline(always)]
    fn element(s: S, words: S::I, index: usize) -> S::F {
        s.low_f16(s.shift_right(words, 16 * index))
    }
}

impl<S: Words> MulAdd<S> for Bf16 {
    type Storage = Self;

    #[inline(always)]
    fn element(s: S, words: S::I, index: usize) -> S::F {
        s.as_floats(s.and(s.shift_left(words, 16 - 16 * index), s.word(0xffff_0000)))
    }
}

impl<S: Words> MulAdd<S> for Fp8 {
    type Storage = Self;

    #[inline(always)]
    fn element(s: S, words: S::I, index: usize) -> S::F {
        let byte = s.shift_right(words, 8 * index);
        let sign = s.and(s.shift_left(byte, 8), s.word(0x8000));
        s.low_f16(s.or(sign, s.and(s.shift_left(byte, 7), s.word(0x3f80))))
    }
}

/// BF16 weights and activations, two to an element, multiplied by `D`.
#[derive(Clone, Copy)]
#[cfg(target_arch = "x86_64")]
pub struct Pairs<D>(pub D);

#[cfg(target_arch = "x86_64")]
impl<S: Words, D: crate::kernels::simd::PairDot<S>> MulAdd<S> for Pairs<D> {
    type Storage = F32;

    #[inline(always)]
    fn element(s: S, words: S::I, _: usize) -> S::F {
        s.as_floats(words)
    }

    #[inline(always)]
    fn mul_add(self, _: S, w: S::F, x: S::F, sum: S::F) -> S::F {
        self.0.dot_pairs(w, x, sum)
    }
}
