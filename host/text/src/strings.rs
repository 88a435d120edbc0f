//! Many short byte strings in two allocations: four bytes of overhead each, where a `String` has
//! 50.

/// An append-only list of byte strings, of 4 GiB at most in all.
#[derive(Default)]
pub(crate) struct Strings {
    bytes: Vec<u8>,
    ends: Vec<u32>,
}

impl Strings {
    /// The most that a reader may put into one table. The largest tokenizers hold about 3 MB.
    pub const MAX_BYTES: usize = 1 << 30;

    /// Room for `count` strings of `bytes` in all.
    pub fn with_capacity(count: usize, bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), ends: Vec::with_capacity(count) }
    }

    pub fn push(&mut self, string: impl AsRef<[u8]>) {
        self.bytes.extend_from_slice(string.as_ref());
        self.ends.push(self.bytes.len() as u32);
    }

    /// The string at `index`; empty past the end.
    pub fn get(&self, index: u32) -> &[u8] {
        let Some(&end) = self.ends.get(index as usize) else { return &[] };
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before as usize]);
        &self.bytes[start as usize..end as usize]
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.len() as u32).map(|index| self.get(index))
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn heap_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(self.ends.as_slice())
    }
}

impl<S: AsRef<[u8]>> FromIterator<S> for Strings {
    fn from_iter<I: IntoIterator<Item = S>>(strings: I) -> Self {
        let mut table = Self::default();
        strings.into_iter().for_each(|string| table.push(string));
        table.bytes.shrink_to_fit();
        table.ends.shrink_to_fit();
        table
    }
}
