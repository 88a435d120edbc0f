//! Records in an array of words, copied in and out one word at a time.

use core::fmt;
use core::marker::PhantomData;
use core::ops::Range;

use bytemuck::Pod;
use serde::{Deserialize, Serialize};

use super::atomic::{AtomicU32, Ordering};

/// Words that records can be copied out of: a private copy, or memory that the other side shares.
pub trait Words {
    /// Fills `out` from the word at `first` on, unless that leaves the array.
    fn copy_out(&self, first: usize, out: &mut [u32]) -> Option<()>;

    /// The record that starts at word `first`.
    fn record<T: Pod>(&self, first: usize) -> Option<T> {
        let mut record = T::zeroed();
        self.copy_out(first, bytemuck::cast_slice_mut(core::slice::from_mut(&mut record)))?;
        Some(record)
    }
}

impl Words for [u32] {
    fn copy_out(&self, first: usize, out: &mut [u32]) -> Option<()> {
        out.copy_from_slice(self.get(first..)?.get(..out.len())?);
        Some(())
    }
}

impl Words for [AtomicU32] {
    fn copy_out(&self, first: usize, out: &mut [u32]) -> Option<()> {
        let words = self.get(first..)?.get(..out.len())?;
        out.iter_mut().zip(words).for_each(|(out, word)| *out = word.load(Ordering::Relaxed));
        Some(())
    }
}

/// Copies `record` to the start of `words`, unless it is longer.
pub(super) fn copy_in<T: Pod>(words: &[AtomicU32], record: &T) -> Option<()> {
    let values: &[u32] = bytemuck::cast_slice(core::slice::from_ref(record));
    let words = words.get(..values.len())?;
    words.iter().zip(values).for_each(|(word, &value)| word.store(value, Ordering::Relaxed));
    Some(())
}

/// Where an array of `T` lies among a board's tables.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Table<T> {
    first_word: u32,
    len: u32,
    #[serde(skip)]
    record: PhantomData<fn() -> T>,
}

impl<T: Pod> Table<T> {
    const RECORD_WORDS: u64 = size_of::<T>() as u64 / 4;

    /// `len` records, from the word at `first_word`.
    pub const fn new(first_word: u32, len: u32) -> Self {
        Self { first_word, len, record: PhantomData }
    }

    /// The number of records.
    pub const fn capacity(&self) -> u32 {
        self.len
    }

    /// The words that the table takes.
    pub const fn words(&self) -> Range<u64> {
        self.first_word as u64..self.first_word as u64 + self.len as u64 * Self::RECORD_WORDS
    }

    /// Copies a record out.
    pub fn get<W: Words + ?Sized>(&self, words: &W, index: u32) -> Option<T> {
        words.record(self.start_of(index)?)
    }

    /// Copies a record in, unless it lies outside the table or the words.
    #[must_use]
    pub fn set(&self, words: &[AtomicU32], index: u32, record: &T) -> Option<()> {
        copy_in(words.get(self.start_of(index)?..)?, record)
    }

    pub(super) fn start_of(&self, index: u32) -> Option<usize> {
        let word = u64::from(self.first_word) + u64::from(index) * Self::RECORD_WORDS;
        usize::try_from(word).ok().filter(|_| index < self.len)
    }
}

impl<T> fmt::Debug for Table<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} records at word {}", self.len, self.first_word)
    }
}
