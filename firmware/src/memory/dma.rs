//! DMA descriptors: strided 2D copies between a bank and a core's scratch or the bounce buffer.

use core::marker::PhantomData;
use core::ptr;

use super::area::{Area, AreaMut, Span};

/// Work for the DMA engine. Its two ends are the engine's until the firmware has waited for it.
#[derive(Debug)]
pub struct DmaTransfer<'a> {
    pub(super) from: (*const u8, usize),
    pub(super) to: (*mut u8, usize),
    pub(super) rows: usize,
    pub(super) row_bytes: usize,
    pub(super) borrowed: PhantomData<&'a mut [u8]>,
}

impl<'a> DmaTransfer<'a> {
    /// Gathers the rows of an area into `to`, with no gaps.
    pub(crate) fn gather(from: Area<'a>, to: &'a mut [u8]) -> Self {
        assert_eq!(to.len(), from.dense_bytes());
        Self {
            from: (from.start(), from.stride()),
            to: (to.as_mut_ptr(), from.row_bytes()),
            rows: from.row_count(),
            row_bytes: from.row_bytes(),
            borrowed: PhantomData,
        }
    }

    /// Scatters `from`, which has no gaps, over the rows of an area.
    pub(crate) fn scatter(from: &'a [u8], to: AreaMut<'a>) -> Self {
        assert_eq!(from.len(), to.dense_bytes());
        Self {
            from: (from.as_ptr(), to.row_bytes()),
            to: (to.start(), to.stride()),
            rows: to.row_count(),
            row_bytes: to.row_bytes(),
            borrowed: PhantomData,
        }
    }

    /// Copies between spans of one shape, and makes no reference to either.
    ///
    /// # Safety
    /// They are apart, and until the transfer ends nothing writes `from` or uses `to`.
    pub(crate) unsafe fn between(from: Span<'a>, to: Span<'a>) -> Self {
        assert!(from.row_count() == to.row_count() && from.row_bytes() == to.row_bytes());
        Self {
            from: (from.start(), from.stride()),
            to: (to.start(), to.stride()),
            rows: to.row_count(),
            row_bytes: to.row_bytes(),
            borrowed: PhantomData,
        }
    }
}

impl DmaTransfer<'_> {
    /// The first source row, and the bytes from one to the next.
    pub fn source(&self) -> (*const u8, usize) {
        self.from
    }

    /// The first destination row, and the bytes from one to the next.
    pub fn destination(&self) -> (*mut u8, usize) {
        self.to
    }

    /// The number of rows, and the bytes in each.
    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.row_bytes)
    }

    /// The transfer with both its addresses as the DMA engine sees them.
    ///
    /// # Safety
    /// What `translate` returns reaches the same bytes as what it is given.
    #[must_use]
    pub unsafe fn translated(mut self, translate: impl Fn(*mut u8) -> *mut u8) -> Self {
        (self.from.0, self.to.0) = (translate(self.from.0.cast_mut()), translate(self.to.0));
        self
    }

    /// Does the transfer with the calling core.
    pub fn copy_now(self) {
        let Self { from: (from, from_stride), to: (to, to_stride), rows, row_bytes, .. } = self;
        let dense = from_stride == row_bytes && to_stride == row_bytes;
        let (rows, row_bytes) = if dense { (1, rows * row_bytes) } else { (rows, row_bytes) };
        for row in 0..rows {
            // SAFETY: both ends have this shape, and the destination is borrowed exclusively.
            unsafe {
                ptr::copy_nonoverlapping(
                    from.add(row * from_stride),
                    to.add(row * to_stride),
                    row_bytes,
                );
            }
        }
    }
}
