//! Vectors of 32-bit words, for taking weights apart, and the dot products on them.

use bytemuck::Pod;

use super::{MAX_LANES, Simd, lane_words};

/// Vectors of as many words as [`Simd::LANES`].
pub trait Words: Simd {
    /// A vector.
    type I: Pod;

    /// Whether a codebook is best read with a load for each entry, from a table with a byte for
    /// each weight. Otherwise [`look_up_halves`](Self::look_up_halves) reads a compact one.
    const GATHERS: bool = false;

    /// Reads four words from each of `LANES` rows. Lane `r` of vector `i` is word `i` of row `r`.
    ///
    /// # Safety
    /// 16 bytes must be readable at `from + r * stride` for each lane `r`.
    unsafe fn read_across(self, from: *const u8, stride: usize) -> [Self::I; 4];

    /// As [`read_across`](Self::read_across), for eight words.
    ///
    /// # Safety
    /// 32 bytes must be readable in each row.
    #[inline(always)]
    unsafe fn read_eight_across(self, from: *const u8, stride: usize) -> [Self::I; 8] {
        // SAFETY: the caller vouches for both halves.
        let ([a, b, c, d], [e, f, g, h]) =
            unsafe { (self.read_across(from, stride), self.read_across(from.add(16), stride)) };
        [a, b, c, d, e, f, g, h]
    }

    fn word(self, x: u32) -> Self::I;
    fn add_words(self, a: Self::I, b: Self::I) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    /// `by` is below 32, here and in the other shifts.
    fn shift_left(self, v: Self::I, by: usize) -> Self::I;
    fn shift_right(self, v: Self::I, by: usize) -> Self::I;
    /// `bytes` in every group of four lanes.
    fn repeat(self, bytes: [u8; 16]) -> Self::I;
    /// Replaces each byte of `indices`, below 16, with that byte of its four lanes of `table`. An
    /// index from 128 up gives zero.
    fn look_up(self, table: Self::I, indices: Self::I) -> Self::I;
    /// Adds 16 to byte `i` of a word of `v`, all below 16, where that byte of `bits` has bit `i` of
    /// its low (0) or high (1) `nibble`.
    fn add_sixteen_where(self, v: Self::I, bits: Self::I, nibble: usize) -> Self::I;
    /// The bytes of `set` where `bits` has the one bit that `mask` has, and else those of `clear`.
    fn select_bytes(self, bits: Self::I, mask: Self::I, set: Self::I, clear: Self::I) -> Self::I;
    /// In every four lanes, the bytes of `a` and `b` in turn: their first 8 each, and their last 8.
    fn interleave_bytes(self, a: Self::I, b: Self::I) -> [Self::I; 2];
    /// The same bits as floats.
    fn as_floats(self, v: Self::I) -> Self::F;
    /// The values of signed words.
    fn to_floats(self, v: Self::I) -> Self::F;
    /// The values of the F16 in the low half of each word.
    fn low_f16(self, v: Self::I) -> Self::F;
    /// The same bits as words.
    fn as_words(self, v: Self::F) -> Self::I;

    /// Returns `v`, of which the compiler then knows nothing. Unlike [`Simd::settle`], it orders
    /// nothing.
    #[inline(always)]
    fn opaque(self, v: Self::I) -> Self::I {
        v
    }

    /// Replaces each half of each word with that entry of `table`. `N` is a power of two from 64
    /// up, and only the bits below it count.
    #[inline(always)]
    fn look_up_halves<const N: usize>(self, table: &[u16; N], mut indices: Self::I) -> Self::I {
        let halves: &mut [u16] = bytemuck::cast_slice_mut(core::slice::from_mut(&mut indices));
        for half in halves {
            *half = table[usize::from(*half) % N];
        }
        indices
    }

    /// The first and the second word of each lane's entry.
    #[inline(always)]
    fn gather_eights(self, entries: [&[i8; 8]; MAX_LANES]) -> [Self::I; 2] {
        [lane_words::<Self, _>(entries, 0), lane_words::<Self, _>(entries, 1)]
    }

    /// Negates the bytes of `v`, none of them -128, where `bits` has the one bit that `mask` has.
    #[inline(always)]
    fn negate_where(self, v: Self::I, bits: Self::I, mask: Self::I) -> Self::I {
        // Taking the low 7 bits from 128 carries nothing into the next byte.
        let complement = self.xor(self.and(v, self.word(0x7f7f_7f7f)), self.word(0x7f7f_7f7f));
        let top = self.xor(self.and(v, self.word(0x8080_8080)), self.word(0x8080_8080));
        let negated = self.xor(self.add_words(complement, self.word(0x0101_0101)), top);
        self.select_bytes(bits, mask, negated, v)
    }
}

/// Dot products of the four bytes in each lane. All are exact.
pub trait ByteDot: Words {
    /// What [`dot_wide`](Self::dot_wide) wants added to its signed weights: 0 or 128.
    const WIDE_OFFSET: u8;

    /// Adds to `sum` the products of weights from 0 to 63 with activations from -127 to 127.
    fn dot_narrow(self, sum: Self::I, w: [Self::I; 2], x: [Self::I; 2]) -> Self::I;
    /// The same for weights of 8 bits.
    fn dot_wide(self, sum: Self::I, w: [Self::I; 2], x: [Self::I; 2]) -> Self::I;

    /// The same for weights from 0 to 31, which allow longer sums in 16 bits.
    #[inline(always)]
    fn dot_small(self, sum: Self::I, w: [Self::I; 4], x: [Self::I; 4]) -> Self::I {
        let sum = self.dot_narrow(sum, [w[0], w[1]], [x[0], x[1]]);
        self.dot_narrow(sum, [w[2], w[3]], [x[2], x[3]])
    }
}

/// The dot product of the two BF16 in each lane.
#[cfg(target_arch = "x86_64")]
pub trait PairDot<S: Simd>: Copy {
    /// Adds to `sum` the product of the high halves, and then that of the low halves.
    fn dot_pairs(self, a: S::F, b: S::F, sum: S::F) -> S::F;
}

/// Up to `LANES` rows of bytes, to be read with one row in each lane.
#[derive(Clone, Copy)]
pub struct LaneRows<'a> {
    /// From the first byte of the first row to the last byte of the last row.
    bytes: &'a [u8],
    stride: usize,
    rows: usize,
    width: usize,
}

impl<'a> LaneRows<'a> {
    /// `rows` rows of `width` bytes, `stride` apart, from the start of `bytes`.
    #[inline(always)]
    pub fn new(bytes: &'a [u8], stride: usize, rows: usize, width: usize) -> Self {
        let length = (rows - 1).saturating_mul(stride).saturating_add(width);
        assert!(rows > 0);
        Self { bytes: &bytes[..length], stride, rows, width }
    }

    /// The four words at byte `at` of each row. Rows and bytes that do not exist read as zeros.
    #[inline(always)]
    pub fn read_padded<S: Words>(self, s: S, at: usize) -> [S::I; 4] {
        if self.rows >= S::LANES && at < self.width && self.width - at >= 16 {
            return self.read(s, at);
        }
        LaneRows::new(self.padded(at).as_flattened(), 16, S::LANES, 16).read(s, 0)
    }

    /// The four words at byte `at` of each row, all of which must exist.
    #[inline(always)]
    pub fn read<S: Words>(self, s: S, at: usize) -> [S::I; 4] {
        assert!(self.rows >= S::LANES && at < self.width && self.width - at >= 16);
        // SAFETY: `new` checked that each of the rows has `width` bytes.
        unsafe { s.read_across(self.bytes.as_ptr().add(at), self.stride) }
    }

    /// The same for eight words.
    #[inline(always)]
    pub fn read_eight<S: Words>(self, s: S, at: usize) -> [S::I; 8] {
        assert!(self.rows >= S::LANES && at < self.width && self.width - at >= 32);
        // SAFETY: `new` checked that each of the rows has `width` bytes.
        unsafe { s.read_eight_across(self.bytes.as_ptr().add(at), self.stride) }
    }

    /// Cuts off the first `width` bytes of each row, and returns them.
    #[inline(always)]
    pub fn split_off(&mut self, width: usize) -> Self {
        assert!(width <= self.width);
        let first = Self { width, ..*self };
        // SAFETY: `bytes` is at least as long as a row.
        self.bytes = unsafe { self.bytes.get_unchecked(width..) };
        self.width -= width;
        first
    }

    #[cold]
    fn padded(self, at: usize) -> [[u8; 16]; MAX_LANES] {
        let mut padded = [[0; 16]; MAX_LANES];
        let span = at.min(self.width)..self.width.min(at + 16);
        for (row, padded) in padded.iter_mut().enumerate().take(self.rows) {
            padded[..span.len()].copy_from_slice(&self.bytes[row * self.stride..][span.clone()]);
        }
        padded
    }
}
