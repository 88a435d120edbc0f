//! What a caller lets one encoding take, and the meter that holds its buffers to that.

use crate::error::TextError;

/// What an encoding with no limit takes for a byte of text, if each byte is a token or the whole
/// text is one run that cannot be cut.
pub const UNLIMITED_BYTES_PER_BYTE: usize = 24;

/// The most that one encoding may give and take. It uses only what it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// It stops at the first token beyond these.
    pub tokens: usize,
    /// The heap that it may allocate, with the ids and without the caller's text.
    pub bytes: usize,
}

impl Limits {
    /// Any text is encoded.
    pub const NONE: Self = Self { tokens: usize::MAX, bytes: usize::MAX };

    /// At most so many tokens, in so many bytes.
    pub const fn new(tokens: usize, bytes: usize) -> Self {
        Self { tokens, bytes }
    }

    /// What is left once `bytes` are held for `what`.
    pub fn less(self, bytes: usize, what: &'static str) -> Result<Self, TextError> {
        let left = self.bytes.checked_sub(bytes).ok_or(TextError::NoRoom { what })?;
        Ok(Self { bytes: left, ..self })
    }
}

/// Counts buffers before they are allocated.
pub(crate) struct Meter {
    left: usize,
}

impl Meter {
    pub fn new(bytes: usize) -> Self {
        Self { left: bytes }
    }

    pub fn charge(&mut self, bytes: usize, what: &'static str) -> Result<(), TextError> {
        self.left = self.left.checked_sub(bytes).ok_or(TextError::NoRoom { what })?;
        Ok(())
    }

    pub fn release(&mut self, bytes: usize) {
        self.left += bytes;
    }

    /// Makes room for `more` items in `list`.
    pub fn reserve<T>(
        &mut self,
        list: &mut Vec<T>,
        more: usize,
        what: &'static str,
    ) -> Result<(), TextError> {
        if more > list.capacity() - list.len() {
            let size = size_of::<T>();
            let bytes = self.regrow(list.capacity() * size, (list.len() + more) * size, what)?;
            list.reserve_exact(bytes / size - list.len());
        }
        Ok(())
    }

    /// Appends `more` to `text`.
    pub fn append(
        &mut self,
        text: &mut String,
        more: &str,
        what: &'static str,
    ) -> Result<(), TextError> {
        if more.len() > text.capacity() - text.len() {
            let bytes = self.regrow(text.capacity(), text.len() + more.len(), what)?;
            text.reserve_exact(bytes - text.len());
        }
        text.push_str(more);
        Ok(())
    }

    /// The size that a block of `old` bytes grows to. Both blocks are live while it is copied.
    fn regrow(&mut self, old: usize, needs: usize, what: &'static str) -> Result<usize, TextError> {
        let new = (2 * old).min(self.left).max(needs);
        self.charge(new, what)?;
        self.release(old);
        Ok(new)
    }
}
