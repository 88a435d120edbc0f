//! A strided matrix view that, unlike a slice, lays no claim to the gaps between its rows.

use core::marker::PhantomData;
use core::slice;

/// `rows` rows of `width` values, each a `&'a [T]`. Another core may write between them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strided<'a, T> {
    start: *const T,
    /// Values from one row to the next.
    stride: usize,
    rows: usize,
    width: usize,
    borrowed: PhantomData<&'a [T]>,
}

impl<'a, T> Strided<'a, T> {
    /// Rows from the start of `values`. It panics if they leave it.
    #[inline(always)]
    pub fn new(values: &'a [T], stride: usize, rows: usize, width: usize) -> Self {
        assert!(
            rows == 0 || (rows - 1).saturating_mul(stride).saturating_add(width) <= values.len()
        );
        Self { start: values.as_ptr(), stride, rows, width, borrowed: PhantomData }
    }

    /// # Safety
    /// Each row is aligned and readable, and nothing writes it during `'a`.
    pub unsafe fn from_raw_parts(
        start: *const T,
        stride: usize,
        rows: usize,
        width: usize,
    ) -> Self {
        Self { start, stride, rows, width, borrowed: PhantomData }
    }

    /// The first value. Only those within the rows may be read through it.
    #[inline(always)]
    pub fn as_ptr(&self) -> *const T {
        self.start
    }

    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.stride
    }

    /// Whether it has at least so many rows, of at least this width.
    #[inline(always)]
    pub fn holds(&self, rows: usize, width: usize) -> bool {
        rows <= self.rows && width <= self.width
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [T] {
        assert!(row < self.rows);
        // SAFETY: this is one of the rows that the view was made of.
        unsafe { slice::from_raw_parts(self.start.add(row * self.stride), self.width) }
    }
}

impl<'a> Strided<'a, u8> {
    /// The same rows as floats. It panics unless they are aligned.
    pub fn as_floats(self) -> Strided<'a, f32> {
        let start = self.start.cast::<f32>();
        assert!(start.is_aligned() && self.stride.is_multiple_of(4));
        // SAFETY: the rows are the same and aligned, and any bits are a float.
        unsafe { Strided::from_raw_parts(start, self.stride / 4, self.rows, self.width / 4) }
    }
}
