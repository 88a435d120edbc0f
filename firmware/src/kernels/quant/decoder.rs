//! Turns the codebook indices and sign bits of a block's runs into levels, for a sink.
//!
//! AVX-512 and NEON look up entries of 16 bits and expand them, run by run. AVX2 has no wide
//! permutation and slow gather instructions, so it [gathers](crate::kernels::simd::Words::GATHERS)
//! expanded entries by scalar indices, once the whole block's indices are stored.

use super::codebooks::{Codebook, Expanded, IQ1};
use super::formats::{each_byte, pick_bytes, vectors};
use super::panel::{LEVELS, Sink};
use crate::kernels::simd::{ByteDot, IndexPairs, lane_words};

/// The offset of unpacked IQ1_S and IQ1_M levels.
pub const IQ1_OFFSET: u8 = 16;

/// Runs in a block.
const RUNS: usize = 8;

/// A run that awaits its look-ups.
#[derive(Clone, Copy)]
pub struct CodedRun<S: ByteDot, const N: usize, const PAIRS: usize, const GROUPS: usize> {
    indices: [IndexPairs<S, N>; PAIRS],
    signs: S::I,
    scales: [S::F; GROUPS],
}

impl<S: ByteDot, const N: usize, const PAIRS: usize, const GROUPS: usize>
    CodedRun<S, N, PAIRS, GROUPS>
{
    #[inline(always)]
    pub fn zero(s: S) -> Self {
        let indices = [IndexPairs::new(s, s.word(0)); PAIRS];
        Self { indices, signs: s.word(0), scales: [s.splat(0.0); GROUPS] }
    }
}

/// A codebook of `N` entries, of which a run has `PAIRS` pairs, and what the sign bits mean.
pub trait Coding<const N: usize, const PAIRS: usize>: Copy {
    /// A run's levels, from the compact entries.
    fn look_up<S: ByteDot>(self, s: S, indices: [S::I; PAIRS], signs: S::I) -> [S::I; LEVELS];

    /// Hands run `index` to `sink`, from the expanded entries.
    fn gather<S: ByteDot, const GROUPS: usize>(
        self,
        s: S,
        index: usize,
        run: &CodedRun<S, N, PAIRS, GROUPS>,
        sink: &mut impl Sink<S>,
    );
}

/// Decodes one block.
pub struct Decoder<'a, S: ByteDot, C, K, const N: usize, const PAIRS: usize, const GROUPS: usize> {
    pub s: S,
    pub coding: C,
    pub sink: &'a mut K,
    /// Borrowed, since an array that is indexed in a loop would keep all the fields in memory.
    pub pending: &'a mut [CodedRun<S, N, PAIRS, GROUPS>; RUNS],
}

/// A [`Decoder`] whose pending runs live until the end of the caller's block.
macro_rules! decoder {
    ($s:ident, $coding:expr, $sink:ident) => {
        Decoder { s: $s, coding: $coding, sink: $sink, pending: &mut [CodedRun::zero($s); _] }
    };
}
pub(super) use decoder;

impl<S, C, K, const N: usize, const PAIRS: usize, const GROUPS: usize>
    Decoder<'_, S, C, K, N, PAIRS, GROUPS>
where
    S: ByteDot,
    C: Coding<N, PAIRS>,
    K: Sink<S>,
{
    /// Takes run `index`. The runs come in order, and after the last the sink has had them all.
    /// Bits of an index from `N` up are ignored.
    #[inline(always)]
    pub fn take(
        &mut self,
        index: usize,
        indices: [S::I; PAIRS],
        signs: S::I,
        scales: [S::F; GROUPS],
    ) {
        let s = self.s;
        if !S::GATHERS {
            return self.sink.take(s, index, self.coding.look_up(s, indices, signs), scales);
        }
        let run = &mut self.pending[index];
        for i in 0..PAIRS {
            run.indices[i] = IndexPairs::new(s, indices[i]);
        }
        run.signs = signs;
        run.scales = scales;
        if index == RUNS - 1 {
            for (index, run) in self.pending.iter().enumerate() {
                self.coding.gather(s, index, run, self.sink);
            }
        }
    }
}

/// Four entries of [`IQ1`]. Each moves down if the signs have the bit at its place, and else up.
#[derive(Clone, Copy)]
pub struct Ternary {
    pub places: [u8; 4],
}

/// The entries, moved down.
const IQ1_EXPANDED: &Expanded<2048, 8> = &IQ1.expanded(IQ1_OFFSET as i8 - 1);

impl Coding<2048, 2> for Ternary {
    #[inline(always)]
    fn look_up<S: ByteDot>(self, s: S, indices: [S::I; 2], signs: S::I) -> [S::I; LEVELS] {
        let entries = vectors!(2, |i| s.look_up_halves(IQ1.entries(), indices[i]));
        vectors!(LEVELS, |i| {
            let numbers = spread(s, entries[i / 4], i / 2 % 2);
            let lower = translate(s, numbers, IQ1.levels[i % 2], 1, IQ1_OFFSET - 1);
            let higher = translate(s, numbers, IQ1.levels[i % 2], 1, IQ1_OFFSET + 1);
            self.select(s, signs, i / 2, lower, higher)
        })
    }

    #[inline(always)]
    fn gather<S: ByteDot, const GROUPS: usize>(
        self,
        s: S,
        index: usize,
        run: &CodedRun<S, 2048, 2, GROUPS>,
        sink: &mut impl Sink<S>,
    ) {
        let lower = eights(s, IQ1_EXPANDED, &run.indices);
        let levels = vectors!(LEVELS, |i| {
            s.add_words(lower[i], self.select(s, run.signs, i / 2, s.word(0), each_byte(s, 2)))
        });
        sink.take(s, index, levels, run.scales);
    }
}

impl Ternary {
    /// `down` in the lanes whose `entry` moves down, and `up` in the others.
    #[inline(always)]
    fn select<S: ByteDot>(self, s: S, signs: S::I, entry: usize, down: S::I, up: S::I) -> S::I {
        let place = self.places[entry];
        s.select_bytes(
            pick_bytes(s, signs, [place / 8; 4]),
            each_byte(s, 1 << (place % 8)),
            down,
            up,
        )
    }
}

/// Entries of `WEIGHTS` magnitudes, with a sign bit for each weight.
#[derive(Clone, Copy)]
pub struct Signed<const N: usize, const WEIGHTS: usize> {
    pub book: Codebook<N>,
    pub expanded: &'static Expanded<N, WEIGHTS>,
}

/// The [`Signed`] of a codebook. An image whose kernels do not gather holds no expanded entries.
macro_rules! signed {
    ($book:ident) => {
        const { Signed { book: $book, expanded: &$book.expanded(0) } }
    };
}
pub(super) use signed;

impl<const N: usize> Coding<N, 2> for Signed<N, 8> {
    #[inline(always)]
    fn look_up<S: ByteDot>(self, s: S, indices: [S::I; 2], signs: S::I) -> [S::I; LEVELS] {
        let entries = vectors!(2, |i| s.look_up_halves(self.book.entries(), indices[i]));
        vectors!(LEVELS, |i| {
            let numbers = spread(s, entries[i / 4], i / 2 % 2);
            signed_levels(s, numbers, self.book.levels[i % 2], signs, i)
        })
    }

    #[inline(always)]
    fn gather<S: ByteDot, const GROUPS: usize>(
        self,
        s: S,
        index: usize,
        run: &CodedRun<S, N, 2, GROUPS>,
        sink: &mut impl Sink<S>,
    ) {
        sink.take_signed(s, index, eights(s, self.expanded, &run.indices), run.signs, run.scales);
    }
}

impl<const N: usize> Coding<N, 4> for Signed<N, 4> {
    #[inline(always)]
    fn look_up<S: ByteDot>(self, s: S, indices: [S::I; 4], signs: S::I) -> [S::I; LEVELS] {
        let entries = vectors!(4, |i| s.look_up_halves(self.book.entries(), indices[i]));
        vectors!(LEVELS, |i| {
            signed_levels(s, spread(s, entries[i / 2], i % 2), self.book.levels[0], signs, i)
        })
    }

    #[inline(always)]
    fn gather<S: ByteDot, const GROUPS: usize>(
        self,
        s: S,
        index: usize,
        run: &CodedRun<S, N, 4, GROUPS>,
        sink: &mut impl Sink<S>,
    ) {
        let pairs = vectors!(4, |i| {
            let entries = run.indices[i].entries(&self.expanded.0);
            vectors!(2, |half| lane_words::<S, _>(entries[half], 0))
        });
        let magnitudes = vectors!(LEVELS, |i| pairs[i / 2][i % 2]);
        sink.take_signed(s, index, magnitudes, run.signs, run.scales);
    }
}

/// Gathers a run's four entries of 8.
#[inline(always)]
fn eights<S: ByteDot, const N: usize>(
    s: S,
    table: &Expanded<N, 8>,
    indices: &[IndexPairs<S, N>; 2],
) -> [S::I; LEVELS] {
    let words = vectors!(2, |i| {
        let entries = indices[i].entries(&table.0);
        vectors!(2, |half| s.gather_eights(entries[half]))
    });
    vectors!(LEVELS, |i| words[i / 4][i / 2 % 2][i % 2])
}

/// Vector `i` of a run's levels: the magnitudes of `numbers`, negated by nibble `i` of `signs`.
#[inline(always)]
fn signed_levels<S: ByteDot>(
    s: S,
    numbers: S::I,
    magnitudes: [i8; 16],
    signs: S::I,
    i: usize,
) -> S::I {
    let negative = translate(s, numbers, magnitudes, -1, S::WIDE_OFFSET);
    let positive = translate(s, numbers, magnitudes, 1, S::WIDE_OFFSET);
    let (bits, mask) = sign_bits(s, signs, i);
    s.select_bytes(bits, mask, negative, positive)
}

/// Negates the bytes of `v`, which is vector `i` of a run, by nibble `i` of `signs`.
#[inline(always)]
pub fn with_signs<S: ByteDot>(s: S, v: S::I, signs: S::I, i: usize) -> S::I {
    let (bits, mask) = sign_bits(s, signs, i);
    s.negate_where(v, bits, mask)
}

/// For each weight of vector `i` of a run, the byte that has its sign, and the mask of that bit.
#[inline(always)]
fn sign_bits<S: ByteDot>(s: S, signs: S::I, i: usize) -> (S::I, S::I) {
    (pick_bytes(s, signs, [i as u8 / 2; 4]), s.word(0x0804_0201 << (4 * (i % 2))))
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
