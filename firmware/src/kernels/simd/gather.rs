//! Table look-ups with one scalar index at a time, which beats the gather instructions of AVX2.

use bytemuck::Pod;

use super::{MAX_LANES, Words};

/// Two indices in each lane, a half each, that are known to be below `N`.
///
/// The look-ups load them from memory. Such a load waits long for a vector that was only just
/// stored, so indices should be made well before their turn.
#[derive(Clone, Copy)]
pub struct IndexPairs<S: Words, const N: usize>(S::I);

impl<S: Words, const N: usize> IndexPairs<S, N> {
    /// Keeps the bits below `N`, a power of two, of each half.
    #[inline(always)]
    pub fn new(s: S, halves: S::I) -> Self {
        const { assert!(N.is_power_of_two() && N <= 1 << 16) };
        Self(s.and(halves, s.word((N as u32 - 1) * 0x0001_0001)))
    }

    /// For each of its indices, the entry of each lane.
    #[inline(always)]
    pub fn entries<'a, T>(&self, table: &'a [T; N]) -> [[&'a T; MAX_LANES]; 2] {
        let words: &[u32] = bytemuck::cast_slice(core::slice::from_ref(&self.0));
        let mut entries = [[&table[0]; MAX_LANES]; 2];
        for lane in 0..S::LANES {
            // One load for both indices is faster than two, so this one must not be split.
            // SAFETY: it reads through a reference.
            let word = unsafe { (&raw const words[lane]).read_volatile() } as usize;
            // SAFETY: `new` made both halves less than `N`.
            unsafe {
                entries[0][lane] = table.get_unchecked(word & 0xffff);
                entries[1][lane] = table.get_unchecked(word >> 16);
            }
        }
        entries
    }
}

/// The vector with word `word` of each lane's entry.
#[inline(always)]
pub fn lane_words<S: Words, T: Pod>(entries: [&T; MAX_LANES], word: usize) -> S::I {
    let mut words = [0_u32; MAX_LANES];
    for lane in 0..S::LANES {
        words[lane] =
            bytemuck::pod_read_unaligned(&bytemuck::bytes_of(entries[lane])[4 * word..][..4]);
    }
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words[..S::LANES]))
}
