//! Unpacks the IQ1, IQ2 and IQ3 types, whose blocks hold indices into a
//! [codebook](super::codebooks), in the manner of [`formats`](super::formats). A word holds two
//! indices, which are looked up together.

use super::codebooks::{Codebook, IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};
use super::formats::{each_byte, fields, pick_bytes, unsigned, vectors};
use super::panel::{LEVELS, Sink};
use crate::kernels::simd::{ByteDot, LaneRows};

/// The offset of unpacked IQ1_S and IQ1_M levels.
pub const IQ1_OFFSET: u8 = 16;

#[inline(always)]
pub fn iq1_s<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let scale = s.mul(s.low_f16(block.read(s, 0)[0]), s.splat(0.125));
    let low = block.read_eight(s, 2);
    let rest = block.read(s, 34);
    for run in 0..8 {
        let rest = s.shift_right(rest[run / 2], 16 * (run % 2));
        let indices = vectors!(2, |i| indices(s, low[run], i, s.shift_right(rest, 6 * i), 3));
        let down = pick_bytes(s, rest, [1; 4]);
        let levels = ternary(s, indices, [(down, 0x80); 4]);
        sink.take(s, run, levels, [odd_multiple(s, scale, rest, 12, 3)]);
    }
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
    for run in 0..8 {
        let rest = s.shift_right(rest[run / 2], 16 * (run % 2));
        let indices = vectors!(2, |i| indices(s, low[run], i, s.shift_right(rest, 8 * i), 4));
        let [first, second] = vectors!(2, |i| pick_bytes(s, rest, [i as u8; 4]));
        let levels = ternary(s, indices, [(first, 8), (first, 0x80), (second, 8), (second, 0x80)]);
        let groups = s.shift_right([early, late][run / 4], run / 2 % 2 * 16 + run % 2 * 6);
        let scales = [odd_multiple(s, scale, groups, 0, 3), odd_multiple(s, scale, groups, 3, 3)];
        sink.take(s, run, levels, scales);
    }
}

#[inline(always)]
pub fn iq2_xxs<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let scale = s.mul(s.low_f16(block.read(s, 0)[0]), s.splat(0.125));
    for pair in 0..4 {
        let words = block.read(s, 2 + 16 * pair);
        for part in 0..2 {
            let low = words[2 * part];
            let rest = words[2 * part + 1];
            let indices = vectors!(2, |i| two_bytes(s, low, i));
            let levels = eights(s, IQ2_XXS, indices, with_parity(s, sevens(s, rest)));
            sink.take(s, 2 * pair + part, levels, [odd_multiple(s, scale, rest, 28, 4)]);
        }
    }
}

#[inline(always)]
pub fn iq2_xs<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let scale = s.mul(s.low_f16(block.read(s, 0)[0]), s.splat(0.125));
    let groups = block.read(s, 58);
    for pair in 0..4 {
        let words = block.read(s, 2 + 16 * pair);
        for part in 0..2 {
            let run = 2 * pair + part;
            let [a, b] = [words[2 * part], words[2 * part + 1]];
            let even = s.and(s.shift_right(a, 9), s.word(0x007f_007f));
            let odd = s.and(s.shift_right(b, 1), s.word(0x7f00_7f00));
            let signs = with_parity(s, pick_bytes(s, s.or(even, odd), [0, 2, 1, 3]));
            let scales = two_scales(s, scale, groups[2 + run / 4], run);
            sink.take(s, run, eights(s, IQ2_XS, [a, b], signs), scales);
        }
    }
}

#[inline(always)]
pub fn iq2_s<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let scale = s.mul(s.low_f16(block.read(s, 0)[0]), s.splat(0.125));
    let low = block.read_eight(s, 2);
    let signs = block.read_eight(s, 34);
    let rest = block.read(s, 66);
    for run in 0..8 {
        let high = s.shift_right(rest[run / 4], 8 * (run % 4));
        let indices = vectors!(2, |i| indices(s, low[run], i, s.shift_right(high, 4 * i), 2));
        let scales = two_scales(s, scale, rest[2 + run / 4], run);
        sink.take(s, run, eights(s, IQ2_S, indices, signs[run]), scales);
    }
}

#[inline(always)]
pub fn iq3_xxs<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let scale = s.mul(s.low_f16(block.read(s, 0)[0]), s.splat(0.25));
    let rest = block.read_eight(s, 66);
    for pair in 0..4 {
        let low = block.read(s, 2 + 16 * pair);
        for part in 0..2 {
            let run = 2 * pair + part;
            let indices = vectors!(4, |i| two_bytes(s, low[2 * part + i / 2], i % 2));
            let levels = fours(s, IQ3_XXS, indices, with_parity(s, sevens(s, rest[run])));
            sink.take(s, run, levels, [odd_multiple(s, scale, rest[run], 28, 4)]);
        }
    }
}

#[inline(always)]
pub fn iq3_s<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let scale = s.low_f16(block.read(s, 0)[0]);
    let high = block.read(s, 66);
    let signs = block.read_eight(s, 74);
    let groups = block.read(s, 94)[3];
    for pair in 0..4 {
        let low = block.read(s, 2 + 16 * pair);
        for part in 0..2 {
            let run = 2 * pair + part;
            let high = s.shift_right(high[run / 4], 8 * (run % 4));
            let indices = vectors!(4, |i| {
                indices(s, low[2 * part + i / 2], i % 2, s.shift_right(high, 2 * i), 1)
            });
            let levels = fours(s, IQ3_S, indices, signs[run]);
            sink.take(s, run, levels, [odd_multiple(s, scale, groups, 4 * run, 4)]);
        }
    }
}

/// The levels of four entries of [`IQ1`]. Each moves down where its bytes have its bit, else up.
#[inline(always)]
fn ternary<S: ByteDot>(s: S, indices: [S::I; 2], down: [(S::I, u8); 4]) -> [S::I; LEVELS] {
    let entries = vectors!(2, |i| s.look_up_halves(IQ1.entries(), indices[i]));
    vectors!(LEVELS, |i| {
        let numbers = spread(s, entries[i / 4], i / 2 % 2);
        let (bits, bit) = down[i / 2];
        let lower = translate(s, numbers, IQ1.levels[i % 2], 1, IQ1_OFFSET - 1);
        let higher = translate(s, numbers, IQ1.levels[i % 2], 1, IQ1_OFFSET + 1);
        s.select_bytes(bits, each_byte(s, bit), lower, higher)
    })
}

/// The levels of four entries of 8, with a bit of `signs` for each.
#[inline(always)]
fn eights<S: ByteDot, const N: usize>(
    s: S,
    book: Codebook<N>,
    indices: [S::I; 2],
    signs: S::I,
) -> [S::I; LEVELS] {
    let entries = vectors!(2, |i| s.look_up_halves(book.entries(), indices[i]));
    vectors!(LEVELS, |i| {
        let numbers = spread(s, entries[i / 4], i / 2 % 2);
        signed(s, numbers, book.levels[i % 2], signs, i)
    })
}

/// The levels of eight entries of 4, with a bit of `signs` for each.
#[inline(always)]
fn fours<S: ByteDot, const N: usize>(
    s: S,
    book: Codebook<N>,
    indices: [S::I; 4],
    signs: S::I,
) -> [S::I; LEVELS] {
    let entries = vectors!(4, |i| s.look_up_halves(book.entries(), indices[i]));
    vectors!(LEVELS, |i| signed(s, spread(s, entries[i / 2], i % 2), book.levels[0], signs, i))
}

/// Vector `i` of a run's levels: the magnitudes of `numbers`, negated by nibble `i` of `signs`.
#[inline(always)]
fn signed<S: ByteDot>(s: S, numbers: S::I, magnitudes: [i8; 16], signs: S::I, i: usize) -> S::I {
    let negative = translate(s, numbers, magnitudes, -1, S::WIDE_OFFSET);
    let positive = translate(s, numbers, magnitudes, 1, S::WIDE_OFFSET);
    let bits = pick_bytes(s, signs, [i as u8 / 2; 4]);
    s.select_bytes(bits, s.word(0x0804_0201 << (4 * (i % 2))), negative, positive)
}

/// Replaces each nibble with `offset` plus `sign` times its level. The table is a constant.
#[inline(always)]
fn translate<S: ByteDot>(s: S, nibbles: S::I, levels: [i8; 16], sign: i8, offset: u8) -> S::I {
    let mut table = [0; 16];
    for nibble in 0..16 {
        table[nibble] = offset.wrapping_add_signed(sign * levels[nibble]);
    }
    s.look_up(s.repeat(table), nibbles)
}

/// The nibbles of the entry in one `half` of each word, each in a byte of its own.
#[inline(always)]
fn spread<S: ByteDot>(s: S, entries: S::I, half: usize) -> S::I {
    let entry = if half == 0 { s.and(entries, s.word(0xffff)) } else { s.shift_right(entries, 16) };
    s.and(s.or(entry, s.shift_left(entry, 12)), each_byte(s, 15))
}

/// The two bytes in one `half` of each word, each in a half of its own.
#[inline(always)]
fn two_bytes<S: ByteDot>(s: S, v: S::I, half: usize) -> S::I {
    let first = 2 * half as u8;
    s.and(pick_bytes(s, v, [first, first, first + 1, first + 1]), s.word(0x00ff_00ff))
}

/// Two indices: [`two_bytes`] of `low`, under the first two fields of `bits` in `high`. What lies
/// above them is left for the look-up to ignore.
#[inline(always)]
fn indices<S: ByteDot>(s: S, low: S::I, half: usize, high: S::I, bits: usize) -> S::I {
    let first = s.and(s.shift_left(high, 8), s.word(0x0000_ff00));
    let second = s.and(s.shift_left(high, 24 - bits), s.word(0xff00_0000));
    s.or(s.or(two_bytes(s, low, half), first), second)
}

/// The first four fields of 7 bits, each in a byte of its own.
#[inline(always)]
fn sevens<S: ByteDot>(s: S, v: S::I) -> S::I {
    let bytes = vectors!(4, |i| s.and(s.shift_left(v, i), s.word(0x7f << (8 * i))));
    s.or(s.or(bytes[0], bytes[1]), s.or(bytes[2], bytes[3]))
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
