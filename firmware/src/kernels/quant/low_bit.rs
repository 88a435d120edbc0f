//! Unpacks the IQ1, IQ2 and IQ3 types, whose blocks hold indices into a
//! [codebook](super::codebooks), in the manner of [`formats`](super::formats). A word holds two
//! indices, which a [`Decoder`] looks up together.

use super::codebooks::{IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};
pub use super::decoder::IQ1_OFFSET;
use super::decoder::{CodedRun, Decoder, Signed, Ternary, decoder, signed};
use super::formats::{fields, pick_bytes, unrolled, unsigned, vectors};
use super::panel::Sink;
use crate::kernels::simd::{ByteDot, LaneRows};

/// A `for` loop. Where the decoder gathers, the look-ups are not in the body, which is then short
/// enough to unroll.
macro_rules! unrolled_if_gathers {
    ($i:ident in 0..2 $body:block) => {
        unrolled_if_gathers!($i in 0..2, [0, 1] $body)
    };
    ($i:ident in 0..4 $body:block) => {
        unrolled_if_gathers!($i in 0..4, [0, 1, 2, 3] $body)
    };
    ($i:ident in 0..8 $body:block) => {
        unrolled_if_gathers!($i in 0..8, [0, 1, 2, 3, 4, 5, 6, 7] $body)
    };
    ($i:ident in $range:expr, [$($value:literal),*] $body:block) => {
        if S::GATHERS {
            unrolled!($i in [$($value),*] $body);
        } else {
            for $i in $range $body
        }
    };
}

#[inline(always)]
pub fn iq1_s<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let scale = s.mul(s.low_f16(block.read(s, 0)[0]), s.splat(0.125));
    let low = block.read_eight(s, 2);
    let rest = block.read(s, 34);
    let mut decoder = decoder!(s, Ternary { places: [15; 4] }, sink);
    unrolled_if_gathers!(run in 0..8 {
        let high = paired_fields(s, rest[run / 2], 16 * (run % 2), 3);
        let indices = vectors!(2, |i| indices(s, low[run], i, high, 6 * i));
        let rest = s.shift_right(rest[run / 2], 16 * (run % 2));
        decoder.take(run, indices, rest, [odd_multiple(s, scale, rest, 12, 3)]);
    });
}

#[inline(always)]
pub fn iq1_m<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let low = block.read_eight(s, 0);
    let rest = block.read(s, 32);
    let [.., early, late] = block.read(s, 40);
    // The block's scale is the top nibbles of the four halves that hold the groups' scales.
    let bytes = vectors!(2, |i| {
        let nibbles = s.and([early, late][i], s.word(0xf000_f000));
        s.and(s.or(s.shift_right(nibbles, 12), s.shift_right(nibbles, 24)), s.word(0xff))
    });
    let scale = s.mul(s.low_f16(s.or(bytes[0], s.shift_left(bytes[1], 8))), s.splat(0.125));
    let mut decoder = decoder!(s, Ternary { places: [3, 7, 11, 15] }, sink);
    unrolled_if_gathers!(run in 0..8 {
        let high = paired_fields(s, rest[run / 2], 16 * (run % 2), 4);
        let indices = vectors!(2, |i| indices(s, low[run], i, high, 8 * i));
        let rest = s.shift_right(rest[run / 2], 16 * (run % 2));
        let groups = s.shift_right([early, late][run / 4], run / 2 % 2 * 16 + run % 2 * 6);
        let scales = [odd_multiple(s, scale, groups, 0, 3), odd_multiple(s, scale, groups, 3, 3)];
        decoder.take(run, indices, rest, scales);
    });
}

#[inline(always)]
pub fn iq2_xxs<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let scale = s.mul(s.low_f16(block.read(s, 0)[0]), s.splat(0.125));
    let mut decoder = decoder!(s, signed!(IQ2_XXS), sink);
    unrolled_if_gathers!(pair in 0..4 {
        let words = block.read(s, 2 + 16 * pair);
        unrolled_if_gathers!(part in 0..2 {
            let low = words[2 * part];
            let rest = words[2 * part + 1];
            let indices = vectors!(2, |i| two_bytes(s, low, i));
            let signs = with_parity(s, sevens(s, rest));
            decoder.take(2 * pair + part, indices, signs, [odd_multiple(s, scale, rest, 28, 4)]);
        });
    });
}

#[inline(always)]
pub fn iq2_xs<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let scale = s.mul(s.low_f16(block.read(s, 0)[0]), s.splat(0.125));
    let groups = block.read(s, 58);
    let mut decoder = decoder!(s, signed!(IQ2_XS), sink);
    unrolled_if_gathers!(pair in 0..4 {
        let words = block.read(s, 2 + 16 * pair);
        unrolled_if_gathers!(part in 0..2 {
            let run = 2 * pair + part;
            let [a, b] = [words[2 * part], words[2 * part + 1]];
            let even = s.and(s.shift_right(a, 9), s.word(0x007f_007f));
            let odd = s.and(s.shift_right(b, 1), s.word(0x7f00_7f00));
            let signs = with_parity(s, pick_bytes(s, s.or(even, odd), [0, 2, 1, 3]));
            let scales = two_scales(s, scale, groups[2 + run / 4], run);
            decoder.take(run, [a, b], signs, scales);
        });
    });
}

#[inline(always)]
pub fn iq2_s<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let scale = s.mul(s.low_f16(block.read(s, 0)[0]), s.splat(0.125));
    let low = block.read_eight(s, 2);
    let signs = block.read_eight(s, 34);
    let rest = block.read(s, 66);
    let mut decoder = decoder!(s, signed!(IQ2_S), sink);
    unrolled_if_gathers!(run in 0..8 {
        let high = paired_fields(s, rest[run / 4], 8 * (run % 4), 2);
        let indices = vectors!(2, |i| indices(s, low[run], i, high, 4 * i));
        let scales = two_scales(s, scale, rest[2 + run / 4], run);
        decoder.take(run, indices, signs[run], scales);
    });
}

#[inline(always)]
pub fn iq3_xxs<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let scale = s.mul(s.low_f16(block.read(s, 0)[0]), s.splat(0.25));
    let rest = block.read_eight(s, 66);
    let mut decoder = decoder!(s, signed!(IQ3_XXS), sink);
    unrolled_if_gathers!(pair in 0..4 {
        let low = block.read(s, 2 + 16 * pair);
        unrolled_if_gathers!(part in 0..2 {
            let run = 2 * pair + part;
            let indices = vectors!(4, |i| two_bytes(s, low[2 * part + i / 2], i % 2));
            let signs = with_parity(s, sevens(s, rest[run]));
            decoder.take(run, indices, signs, [odd_multiple(s, scale, rest[run], 28, 4)]);
        });
    });
}

#[inline(always)]
pub fn iq3_s<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let scale = s.low_f16(block.read(s, 0)[0]);
    let high = block.read(s, 66);
    let signs = block.read_eight(s, 74);
    let groups = block.read(s, 94)[3];
    let mut decoder = decoder!(s, signed!(IQ3_S), sink);
    unrolled_if_gathers!(pair in 0..4 {
        let low = block.read(s, 2 + 16 * pair);
        unrolled_if_gathers!(part in 0..2 {
            let run = 2 * pair + part;
            let high = paired_fields(s, high[run / 4], 8 * (run % 4), 1);
            let indices = vectors!(4, |i| {
                indices(s, low[2 * part + i / 2], i % 2, high, 2 * i)
            });
            decoder.take(run, indices, signs[run], [odd_multiple(s, scale, groups, 4 * run, 4)]);
        });
    });
}

/// The two bytes in one `half` of each word, each in a half of its own.
#[inline(always)]
fn two_bytes<S: ByteDot>(s: S, v: S::I, half: usize) -> S::I {
    let first = 2 * half as u8;
    s.and(pick_bytes(s, v, [first, first, first + 1, first + 1]), s.word(0x00ff_00ff))
}

/// The fields of `bits` in the 16 bits at bit `from`, beside a copy that starts from the second.
/// Each even field then lies 16 bits below the next.
#[inline(always)]
fn paired_fields<S: ByteDot>(s: S, v: S::I, from: usize, bits: usize) -> S::I {
    let fields = s.and(s.shift_right(v, from), s.word(0xffff));
    s.or(fields, s.shift_left(fields, 16 - bits))
}

/// Two indices: [`two_bytes`] of `low`, under the [`paired_fields`] from bit `from` of `high`. What
/// lies above them is left for the look-up to ignore.
#[inline(always)]
fn indices<S: ByteDot>(s: S, low: S::I, half: usize, high: S::I, from: usize) -> S::I {
    let high = s.and(s.shift_left(s.shift_right(high, from), 8), s.word(0xff00_ff00));
    s.or(two_bytes(s, low, half), high)
}

/// The first four fields of 7 bits, each in a byte of its own.
#[inline(always)]
fn sevens<S: ByteDot>(s: S, v: S::I) -> S::I {
    let halves = s.or(s.and(v, s.word(0x3fff)), s.and(s.shift_left(v, 2), s.word(0x3fff_0000)));
    // Doubling the upper field of each half moves it up by a bit.
    s.add_words(halves, s.and(halves, s.word(0x3f80_3f80)))
}

/// Adds to each byte of 7 signs the eighth, which makes the number of negative weights even.
#[inline(always)]
fn with_parity<S: ByteDot>(s: S, signs: S::I) -> S::I {
    const PARITY: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    let folded = fields(s, s.xor(signs, s.shift_right(signs, 4)), 0, 4, 0);
    s.or(signs, s.look_up(s.repeat(PARITY), folded))
}

/// `scale * (2 * field + 1)`, for the field of `bits` at bit `from`.
#[inline(always)]
fn odd_multiple<S: ByteDot>(s: S, scale: S::F, v: S::I, from: usize, bits: usize) -> S::F {
    s.mul_add(unsigned(s, v, from, bits), s.add(scale, scale), scale)
}

/// The scales of a run's two groups, from the nibbles of its byte of `groups`.
#[inline(always)]
fn two_scales<S: ByteDot>(s: S, scale: S::F, groups: S::I, run: usize) -> [S::F; 2] {
    let byte = s.shift_right(groups, 8 * (run % 4));
    [odd_multiple(s, scale, byte, 0, 4), odd_multiple(s, scale, byte, 4, 4)]
}
