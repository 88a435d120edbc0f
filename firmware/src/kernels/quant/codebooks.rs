//! The codebooks of the low-bit types: the `grid` of each type in the `gguf` Python package, which
//! `scripts/make_codebooks.py` writes to `codebooks.bin`.
//!
//! An entry is 16 bits: the numbers of 8 levels in 2 bits each, or of 4 levels in 4 bits each.
//! Weights `i` and `i + 4` share a nibble, and nibbles 0 to 3 lie at bits 0, 8, 4 and 12, so that
//! one shift gives each a byte of its own.

#[repr(align(64))]
struct Entries([u16; 4608]);

static ENTRIES: Entries = {
    let file = include_bytes!("codebooks.bin").as_chunks().0;
    let mut entries = [0; _];
    let mut index = 0;
    while index < entries.len() {
        entries[index] = u16::from_le_bytes(file[index]);
        index += 1;
    }
    Entries(entries)
};

/// `N` consecutive entries.
#[derive(Clone, Copy)]
pub struct Codebook<const N: usize> {
    first: usize,
    /// What a nibble stands for among an entry's first four weights, and among its last four.
    pub levels: [[i8; 16]; 2],
}

/// In eighths. IQ1_S and IQ1_M then move each weight up or down by one.
pub const IQ1: Codebook<2048> = Codebook::of_eight(0, [-8, 0, 8]);
pub const IQ2_XXS: Codebook<256> = Codebook::of_eight(2048, [8, 25, 43]);
pub const IQ2_XS: Codebook<512> = Codebook::of_eight(2304, [8, 25, 43]);
pub const IQ2_S: Codebook<1024> = Codebook::of_eight(2816, [8, 25, 43]);
pub const IQ3_XXS: Codebook<256> = Codebook::of_four(3840, [4, 12, 20, 28, 36, 44, 52, 62]);
pub const IQ3_S: Codebook<512> = Codebook::of_four(4096, [1, 3, 5, 7, 9, 11, 13, 15]);

impl<const N: usize> Codebook<N> {
    const fn of_eight(first: usize, [a, b, c]: [i8; 3]) -> Self {
        let early = [a, b, c, 0, a, b, c, 0, a, b, c, 0, 0, 0, 0, 0];
        let late = [a, a, a, 0, b, b, b, 0, c, c, c, 0, 0, 0, 0, 0];
        Self { first, levels: [early, late] }
    }

    const fn of_four(first: usize, [a, b, c, d, e, f, g, h]: [i8; 8]) -> Self {
        Self { first, levels: [[a, b, c, d, e, f, g, h, 0, 0, 0, 0, 0, 0, 0, 0]; 2] }
    }

    #[inline(always)]
    pub fn entries(self) -> &'static [u16; N] {
        ENTRIES.0[self.first..].first_chunk().expect("the file holds every codebook")
    }

    /// The level of weight `i` of an entry.
    pub fn level(self, index: usize, i: usize) -> i8 {
        self.levels[i / 4][usize::from(self.entries()[index] >> [0, 8, 4, 12][i % 4] & 15)]
    }
}
