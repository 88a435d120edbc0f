//! Unpacks one block of each of a vector's rows, and hands its runs to a sink in ascending order.
//!
//! [`reference`](super::reference) describes the formats. Here a lane holds four bytes of a row, so
//! each operation works on four weights of every row.

use super::panel::{LEVELS, Sink};
use super::{E2M1_DOUBLED, IQ4_LEVELS};
use crate::kernels::simd::{ByteDot, LaneRows};

/// The offset of unpacked MXFP4 and NVFP4 levels.
pub const MXFP4_OFFSET: u8 = 16;

/// An array of 2, 4 or `LEVELS` vectors. A closure might not be inlined, and a loop not unrolled.
macro_rules! vectors {
    (2, |$i:ident| $value:expr) => { vectors!([0, 1], |$i| $value) };
    (4, |$i:ident| $value:expr) => { vectors!([0, 1, 2, 3], |$i| $value) };
    (LEVELS, |$i:ident| $value:expr) => { vectors!([0, 1, 2, 3, 4, 5, 6, 7], |$i| $value) };
    ([$($index:literal),*], |$i:ident| $value:expr) => {
        [$({
            let $i: usize = $index;
            $value
        }),*]
    };
}
pub(super) use vectors;

/// Runs `$body` for each of some constants, so that shifts and indices are constants in it.
macro_rules! unrolled {
    ($i:ident in [$($value:literal),*] $body:block) => {
        $({
            let $i: usize = $value;
            $body
        })*
    };
}
pub(super) use unrolled;

/// The same on x86, for constants that count from 0. Elsewhere it is a loop, since images there must
/// fit a flash slot.
macro_rules! unrolled_on_x86 {
    ($i:ident in $values:tt $body:block) => {
        #[cfg(target_arch = "x86_64")]
        { unrolled!($i in $values $body); }
        #[cfg(not(target_arch = "x86_64"))]
        for $i in 0..$values.len() $body
    };
}

#[inline(always)]
pub fn q8_0<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let bytes = block.read_eight(s, 2);
    let levels = vectors!(LEVELS, |i| s.xor(bytes[i], each_byte(s, S::WIDE_OFFSET)));
    sink.take(s, 0, levels, [s.low_f16(block.read(s, 0)[0])]);
}

#[inline(always)]
pub fn q4_0<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let scale = s.low_f16(block.read(s, 0)[0]);
    sink.take(s, 0, nibbles(s, block, 2), [scale]);
}

#[inline(always)]
pub fn q4_1<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let factors = f16_pair(s, block.read(s, 0)[0]);
    sink.take(s, 0, nibbles(s, block, 4), factors);
}

#[inline(always)]
pub fn q5_0<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let [first, second, ..] = block.read(s, 0);
    let levels = five_bits(s, nibbles(s, block, 6), [first, second], 2);
    sink.take(s, 0, levels, [s.low_f16(first)]);
}

#[inline(always)]
pub fn q5_1<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let [factors, top_bits, ..] = block.read(s, 0);
    let levels = five_bits(s, nibbles(s, block, 8), [factors, top_bits], 4);
    sink.take(s, 0, levels, f16_pair(s, factors));
}

#[inline(always)]
pub fn iq4_nl<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let levels = translate(s, nibbles(s, block, 2), IQ4_LEVELS, S::WIDE_OFFSET);
    sink.take(s, 0, levels, [s.low_f16(block.read(s, 0)[0])]);
}

#[inline(always)]
pub fn mxfp4<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let levels = translate(s, nibbles(s, block, 1), E2M1_DOUBLED, MXFP4_OFFSET);
    sink.take(s, 0, levels, [halved_e8m0(s, block.read(s, 0)[0])]);
}

/// `exponents` has the block's scale in the low byte of each lane.
#[inline(always)]
pub fn mxfp4_split<S: ByteDot>(s: S, block: LaneRows, exponents: S::I, sink: &mut impl Sink<S>) {
    let levels = translate(s, neighbours(s, block), E2M1_DOUBLED, MXFP4_OFFSET);
    sink.take(s, 0, levels, [halved_e8m0(s, exponents)]);
}

/// `scales` has the block's BF16 in the low half of each lane.
#[inline(always)]
pub fn int4<S: ByteDot>(s: S, block: LaneRows, scales: S::I, sink: &mut impl Sink<S>) {
    sink.take(s, 0, neighbours(s, block), [s.as_floats(s.shift_left(scales, 16))]);
}

/// The same with an F16.
#[inline(always)]
pub fn int4_f16<S: ByteDot>(s: S, block: LaneRows, scales: S::I, sink: &mut impl Sink<S>) {
    sink.take(s, 0, neighbours(s, block), [s.low_f16(scales)]);
}

#[inline(always)]
pub fn nvfp4<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let scales = e4m3_magnitudes(s, block.read(s, 0)[0]);
    unrolled!(run in [0, 1] {
        let words = block.read(s, 4 + 16 * run);
        let indices = vectors!(LEVELS, |i| fields(s, words[i / 4 * 2 + i % 2], i / 2 % 2 * 4, 4, 0));
        let levels = translate(s, indices, E2M1_DOUBLED, MXFP4_OFFSET);
        sink.take(s, run, levels, vectors!(2, |half| halved_e4m3(s, scales, 2 * run + half)));
    });
}

/// `scales` has the block's two in the low half of each lane.
#[inline(always)]
pub fn nvfp4_split<S: ByteDot>(s: S, block: LaneRows, scales: S::I, sink: &mut impl Sink<S>) {
    let scales = e4m3_magnitudes(s, scales);
    let levels = translate(s, neighbours(s, block), E2M1_DOUBLED, MXFP4_OFFSET);
    sink.take(s, 0, levels, vectors!(2, |half| halved_e4m3(s, scales, half)));
}

#[inline(always)]
pub fn q2_k<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let groups = block.read(s, 0);
    let [scale, minimum] = f16_pair(s, block.read(s, 68)[3]);
    // A run has a scale and a minimum for one group, and then for the other. Each nibble is
    // converted where it lies, and its multiplier undoes its place, which is exact.
    let multipliers = vectors!(4, |i| {
        let place = (1 << (4 * i)) as f32;
        s.mul([scale, minimum][i % 2], s.splat([1.0, -1.0][i % 2] / place))
    });
    unrolled_on_x86!(half in [0, 1] {
        let low = block.read_eight(s, 16 + 32 * half);
        unrolled_on_x86!(part in [0, 1, 2, 3] {
            let run = 4 * half + part;
            let nibbles = s.shift_right(groups[run / 2], 16 * (run % 2));
            let factors = vectors!([0, 2, 1, 3], |i| {
                s.mul(multipliers[i], s.to_floats(s.and(nibbles, s.word(15 << (4 * i)))))
            });
            let levels = vectors!(LEVELS, |i| fields(s, low[i], 2 * part, 2, 0));
            sink.take(s, run, levels, factors);
        });
    });
}

#[inline(always)]
pub fn q3_k<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let top = block.read_eight(s, 0);
    let scale = s.mul(f16_pair(s, block.read(s, 94)[3])[1], s.splat(0.25));
    let packed = block.read(s, 92);
    // Signed bytes of four times each group's scale, which the quarter above undoes.
    let groups = vectors!(4, |i| {
        let low = fields(s, packed[1 + i % 2], 4 * (i / 2), 4, 2);
        s.xor(s.or(low, fields(s, packed[3], 2 * i, 2, 6)), each_byte(s, 128))
    });
    unrolled_on_x86!(half in [0, 1] {
        let low = block.read_eight(s, 32 + 32 * half);
        unrolled_on_x86!(part in [0, 1, 2, 3] {
            let run = 4 * half + part;
            let levels = vectors!(LEVELS, |i| {
                s.or(fields(s, low[i], 2 * part, 2, 0), fields(s, top[i], run, 1, 2))
            });
            sink.take(s, run, levels, group_scales(s, scale, groups, run));
        });
    });
}

#[inline(always)]
pub fn q4_k<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    q4_or_q5_k(s, block, None, 16, sink);
}

#[inline(always)]
pub fn q5_k<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    q4_or_q5_k(s, block, Some(block.read_eight(s, 16)), 48, sink);
}

#[inline(always)]
fn q4_or_q5_k<S: ByteDot>(
    s: S,
    block: LaneRows,
    top: Option<[S::I; LEVELS]>,
    planes_at: usize,
    sink: &mut impl Sink<S>,
) {
    let head = block.read(s, 0);
    let [scale, minimum] = f16_pair(s, head[0]);
    let minimum = s.mul(minimum, s.splat(-1.0));
    let early = vectors!(2, |i| fields(s, head[1 + i], 0, 6, 0));
    let late =
        vectors!(2, |i| s.or(fields(s, head[3], 4 * i, 4, 0), fields(s, head[1 + i], 6, 2, 4)));
    unrolled_on_x86!(pair in [0, 1, 2, 3] {
        let low = block.read_eight(s, planes_at + 32 * pair);
        let [scales, minimums] = if pair < 2 { early } else { late };
        unrolled!(part in [0, 1] {
            let run = 2 * pair + part;
            let levels = vectors!(LEVELS, |i| {
                let low = fields(s, low[i], 4 * part, 4, 0);
                match top {
                    Some(top) => s.or(low, s.shift_left(fields(s, top[i], run, 1, 0), 4)),
                    None => low,
                }
            });
            let factors = [
                s.mul(scale, unsigned(s, scales, 8 * (run % 4), 8)),
                s.mul(minimum, unsigned(s, minimums, 8 * (run % 4), 8)),
            ];
            sink.take(s, run, levels, factors);
        });
    });
}

#[inline(always)]
pub fn q6_k<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let scale = f16_pair(s, block.read(s, 194)[3])[1];
    let groups = block.read(s, 192);
    unrolled_on_x86!(half in [0, 1] {
        let top = block.read_eight(s, 128 + 32 * half);
        let low = [block.read_eight(s, 64 * half), block.read_eight(s, 64 * half + 32)];
        unrolled!(part in [0, 1, 2, 3] {
            let levels = vectors!(LEVELS, |i| {
                let low = fields(s, low[part % 2][i], 4 * (part / 2), 4, 0);
                s.or(low, fields(s, top[i], 2 * part, 2, 4))
            });
            let scales = group_scales(s, scale, groups, 4 * half + part);
            sink.take(s, 4 * half + part, levels, scales);
        });
    });
}

#[inline(always)]
pub fn iq4_xs<S: ByteDot>(s: S, block: LaneRows, sink: &mut impl Sink<S>) {
    let [first, low_bits, ..] = block.read(s, 0);
    let scale = s.low_f16(first);
    for run in 0..8 {
        let high = s.add(unsigned(s, first, 16 + 2 * run, 2), s.splat(-2.0));
        let group = s.mul_add(high, s.splat(16.0), unsigned(s, low_bits, 4 * run, 4));
        let levels = translate(s, nibbles(s, block, 8 + 16 * run), IQ4_LEVELS, S::WIDE_OFFSET);
        sink.take(s, run, levels, [s.mul(scale, group)]);
    }
}

/// The low nibbles of the 16 bytes at `at`, and then their high nibbles.
#[inline(always)]
fn nibbles<S: ByteDot>(s: S, block: LaneRows, at: usize) -> [S::I; LEVELS] {
    let words = block.read(s, at);
    vectors!(LEVELS, |i| fields(s, words[i % 4], 4 * (i / 4), 4, 0))
}

/// The nibbles of a block of 16 bytes, each of which holds two consecutive weights.
#[inline(always)]
fn neighbours<S: ByteDot>(s: S, block: LaneRows) -> [S::I; LEVELS] {
    let words = block.read(s, 0);
    // With the rows' first halves together, and their second halves, interleaving the low and high
    // nibbles leaves each row in its lane.
    let halves_together = s.repeat([0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15]);
    let pairs = vectors!(4, |i| {
        let bytes = s.look_up(words[i], halves_together);
        s.interleave_bytes(fields(s, bytes, 0, 4, 0), fields(s, bytes, 4, 4, 0))
    });
    vectors!(LEVELS, |i| pairs[i / 2][i % 2])
}

/// Puts above nibble `i` bit `i` of the four bytes from byte `at` of `head`.
#[inline(always)]
fn five_bits<S: ByteDot>(
    s: S,
    nibbles: [S::I; LEVELS],
    head: [S::I; 2],
    at: usize,
) -> [S::I; LEVELS] {
    vectors!(LEVELS, |i| {
        let byte = at + i / 2;
        let copies = pick_bytes(s, head[byte / 4], [byte as u8 % 4; 4]);
        s.add_sixteen_where(nibbles[i], copies, i % 2)
    })
}

/// Replaces nibbles with their entries in `table`, plus `offset`.
#[inline(always)]
fn translate<S: ByteDot>(
    s: S,
    nibbles: [S::I; LEVELS],
    table: [i8; 16],
    offset: u8,
) -> [S::I; LEVELS] {
    let table = s.repeat(table.map(|level| offset.wrapping_add_signed(level)));
    vectors!(LEVELS, |i| s.look_up(table, nibbles[i]))
}

/// In each byte, moves the field of `bits` at bit `from` to bit `to`, and clears the rest.
#[inline(always)]
pub fn fields<S: ByteDot>(s: S, v: S::I, from: usize, bits: usize, to: usize) -> S::I {
    let moved = if from < to { s.shift_left(v, to - from) } else { s.shift_right(v, from - to) };
    s.and(moved, each_byte(s, ((1 << bits) - 1) << to))
}

/// In each lane, the bytes with these indices.
#[inline(always)]
pub fn pick_bytes<S: ByteDot>(s: S, v: S::I, indices: [u8; 4]) -> S::I {
    let first = u32::from_le_bytes(indices);
    let lanes = [first, first + 0x0404_0404, first + 0x0808_0808, first + 0x0c0c_0c0c];
    s.look_up(v, s.repeat(bytemuck::cast(lanes)))
}

#[inline(always)]
pub fn each_byte<S: ByteDot>(s: S, byte: u8) -> S::I {
    s.word(u32::from_le_bytes([byte; 4]))
}

/// The value of the field of `bits` at bit `from` of each lane.
#[inline(always)]
pub fn unsigned<S: ByteDot>(s: S, v: S::I, from: usize, bits: usize) -> S::F {
    s.to_floats(s.and(s.shift_right(v, from), s.word((1 << bits) - 1)))
}

/// The scales of a run's two groups: `scale` times two of 16 signed bytes.
#[inline(always)]
fn group_scales<S: ByteDot>(s: S, scale: S::F, groups: [S::I; 4], run: usize) -> [S::F; 2] {
    // At the top of a word a byte has its sign, and is 2^24 times too large.
    let scale = s.mul(scale, s.splat(1.0 / (1 << 24) as f32));
    vectors!(2, |i| {
        let byte = (run % 2 * 2 + i) as u8;
        s.mul(scale, s.to_floats(pick_bytes(s, groups[run / 2], [128, 128, 128, byte])))
    })
}

#[inline(always)]
fn f16_pair<S: ByteDot>(s: S, v: S::I) -> [S::F; 2] {
    [s.low_f16(v), s.low_f16(s.shift_right(v, 16))]
}

/// Half of the power of two that the low byte of each lane stands for.
#[inline(always)]
fn halved_e8m0<S: ByteDot>(s: S, v: S::I) -> S::F {
    // The byte is an exponent field, except that 0 stands for the subnormal 2^-127, and 255 for 2^128.
    let power = s.as_floats(s.shift_left(s.and(v, s.word(0xff)), 23));
    let half = s.mul(s.max(power, s.splat(f32::MIN_POSITIVE / 2.0)), s.splat(0.5));
    s.min(half, s.splat(f32::from_bits(254 << 23)))
}

/// Clears the sign of the E4M3 in each byte, and all of a NaN.
#[inline(always)]
fn e4m3_magnitudes<S: ByteDot>(s: S, v: S::I) -> S::I {
    let magnitudes = s.and(v, each_byte(s, 0x7f));
    // Only a NaN carries into its top bit.
    let carried = s.add_words(magnitudes, each_byte(s, 1));
    s.select_bytes(carried, each_byte(s, 0x80), s.word(0), magnitudes)
}

/// Half of the E4M3 in one `byte` of each lane of `magnitudes`.
#[inline(always)]
fn halved_e4m3<S: ByteDot>(s: S, magnitudes: S::I, byte: usize) -> S::F {
    let from = 8 * byte;
    let moved = if from < 20 {
        s.shift_left(magnitudes, 20 - from)
    } else {
        s.shift_right(magnitudes, from - 20)
    };
    let normal = s.as_floats(s.add_words(s.and(moved, s.word(0x7f << 20)), s.word(119 << 23)));
    // A subnormal has no leading one and twice the step. That reading is the smaller only for it, and
    // no F32 on the way is subnormal, which would be slow.
    s.min(normal, s.mul_add(normal, s.splat(2.0), s.splat(-1.0 / 128.0)))
}
