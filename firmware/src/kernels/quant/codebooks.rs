//! The codebooks of the low-bit types: the `grid` of each type in the `gguf` Python package, which
//! `scripts/make_codebooks.py` writes to `codebooks.bin`.
//!
//! An entry is 16 bits: the numbers of 8 levels in 2 bits each, or of 4 levels in 4 bits each.
//! Weights `i` and `i + 4` share a nibble, and nibbles 0 to 3 lie at bits 0, 8, 4 and 12, so that
//! one shift gives each a byte of its own. Instruction sets that gather read an [`Expanded`] copy.

#[repr(align(64))]
struct Entries<const N: usize>([u16; N]);

/// `N` entries of the file, from entry `first`.
const fn entries<const N: usize>(first: usize) -> Entries<N> {
    let file = include_bytes!("codebooks.bin").as_chunks().0;
    let mut entries = [0; N];
    let mut index = 0;
    while index < N {
        entries[index] = u16::from_le_bytes(file[first + index]);
        index += 1;
    }
    Entries(entries)
}

// Each is a symbol of its own, so that an image holds only those of its types.
static IQ1_ENTRIES: Entries<2048> = entries(0);
static IQ2_XXS_ENTRIES: Entries<256> = entries(2048);
static IQ2_XS_ENTRIES: Entries<512> = entries(2304);
static IQ2_S_ENTRIES: Entries<1024> = entries(2816);
static IQ3_XXS_ENTRIES: Entries<256> = entries(3840);
static IQ3_S_ENTRIES: Entries<512> = entries(4096);

/// `N` entries, and what they stand for.
#[derive(Clone, Copy)]
pub struct Codebook<const N: usize> {
    entries: &'static Entries<N>,
    /// What a nibble stands for among an entry's first four weights, and among its last four.
    pub levels: [[i8; 16]; 2],
}

/// In eighths. IQ1_S and IQ1_M then move each weight up or down by one.
pub const IQ1: Codebook<2048> = Codebook::of_eight(&IQ1_ENTRIES, [-8, 0, 8]);
pub const IQ2_XXS: Codebook<256> = Codebook::of_eight(&IQ2_XXS_ENTRIES, [8, 25, 43]);
pub const IQ2_XS: Codebook<512> = Codebook::of_eight(&IQ2_XS_ENTRIES, [8, 25, 43]);
pub const IQ2_S: Codebook<1024> = Codebook::of_eight(&IQ2_S_ENTRIES, [8, 25, 43]);
pub const IQ3_XXS: Codebook<256> =
    Codebook::of_four(&IQ3_XXS_ENTRIES, [4, 12, 20, 28, 36, 44, 52, 62]);
pub const IQ3_S: Codebook<512> = Codebook::of_four(&IQ3_S_ENTRIES, [1, 3, 5, 7, 9, 11, 13, 15]);

impl<const N: usize> Codebook<N> {
    const fn of_eight(entries: &'static Entries<N>, [a, b, c]: [i8; 3]) -> Self {
        let early = [a, b, c, 0, a, b, c, 0, a, b, c, 0, 0, 0, 0, 0];
        let late = [a, a, a, 0, b, b, b, 0, c, c, c, 0, 0, 0, 0, 0];
        Self { entries, levels: [early, late] }
    }

    const fn of_four(entries: &'static Entries<N>, [a, b, c, d, e, f, g, h]: [i8; 8]) -> Self {
        Self { entries, levels: [[a, b, c, d, e, f, g, h, 0, 0, 0, 0, 0, 0, 0, 0]; 2] }
    }

    #[inline(always)]
    pub const fn entries(self) -> &'static [u16; N] {
        &self.entries.0
    }

    /// The level of weight `i` of an entry.
    pub const fn level(self, index: usize, i: usize) -> i8 {
        self.levels[i / 4][(self.entries()[index] >> [0, 8, 4, 12][i % 4] & 15) as usize]
    }

    /// The levels of every entry, plus `offset`.
    pub const fn expanded<const WEIGHTS: usize>(self, offset: i8) -> Expanded<N, WEIGHTS> {
        let mut entries = [[0; WEIGHTS]; N];
        let mut at = 0;
        while at < N * WEIGHTS {
            entries[at / WEIGHTS][at % WEIGHTS] = offset + self.level(at / WEIGHTS, at % WEIGHTS);
            at += 1;
        }
        Expanded(entries)
    }
}

/// A codebook with a byte for each weight. No entry crosses a cache line.
#[repr(align(64))]
pub struct Expanded<const N: usize, const WEIGHTS: usize>(pub [[i8; WEIGHTS]; N]);
