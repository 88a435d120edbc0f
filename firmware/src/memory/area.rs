//! Strided views of a bank: shared, exclusive, or without access.
//!
//! A view is range-checked once, when it is made, and can only shrink, so no index that the host
//! wrote can lead outside the banks. It owns its rows and not the gaps between them, where another
//! core may be writing other columns. So only a view without gaps becomes a slice.

use core::marker::PhantomData;
use core::ops::Range;
use core::slice;

use forebay_shared::program::Bank;

use crate::kernels::Strided;

/// Rows of bytes, a stride apart, with the access of the reference type `A`. Like that, it can be
/// copied only if it is shared.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rect<A> {
    start: *mut u8,
    rows: usize,
    /// No more than `stride`, so rows never overlap.
    row_bytes: usize,
    stride: usize,
    bank: Bank,
    access: PhantomData<A>,
}

/// Rows that stay mapped for `'a`. It gives no access to them.
pub(crate) type Span<'a> = Rect<&'a ()>;
/// Rows that nothing writes during `'a`.
pub(crate) type Area<'a> = Rect<&'a [u8]>;
/// Rows that nothing else uses during `'a`.
pub(crate) type AreaMut<'a> = Rect<&'a mut [u8]>;

// SAFETY: it gives the access that `A` gives.
unsafe impl<A: Send> Send for Rect<A> {}
// SAFETY: as above.
unsafe impl<A: Sync> Sync for Rect<A> {}

impl<A> Rect<A> {
    pub fn bank(&self) -> Bank {
        self.bank
    }

    pub fn row_count(&self) -> usize {
        self.rows
    }

    pub fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    /// Words in a row.
    pub fn width(&self) -> usize {
        self.row_bytes / 4
    }

    /// Bytes in all rows, without the gaps between them.
    pub fn dense_bytes(&self) -> usize {
        self.rows * self.row_bytes
    }

    pub fn is_dense(&self) -> bool {
        self.rows <= 1 || self.stride == self.row_bytes
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    /// From its first byte to past its last.
    pub fn addresses(&self) -> Range<usize> {
        let bytes = self.rows.checked_sub(1).map_or(0, |gaps| gaps * self.stride + self.row_bytes);
        self.start.addr()..self.start.addr() + bytes
    }

    /// Whether the two have the same rows.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let shape = |it: &Self| (it.start, it.rows, it.row_bytes, it.stride);
        shape(self) == shape(other)
    }

    /// Whether the two share no byte: one ends before the other, or lies in the other's gaps.
    pub fn is_apart_from(&self, other: &Self) -> bool {
        let [low, high] = if self.start <= other.start { [self, other] } else { [other, self] };
        if low.addresses().end <= high.start.addr() || high.addresses().is_empty() {
            return true;
        }
        let column = (high.start.addr() - low.start.addr()) % low.stride;
        low.stride == high.stride
            && low.row_bytes <= column
            && column + high.row_bytes <= low.stride
    }

    /// The same bytes as whole rows of `row_bytes`.
    pub fn in_rows_of(self, row_bytes: usize) -> Self {
        assert!(self.is_dense());
        Self { rows: self.dense_bytes() / row_bytes, row_bytes, stride: row_bytes, ..self }
    }

    /// Each row as `parts` rows, which start evenly through its stride. The last ends where it does.
    pub fn split_rows(self, parts: usize) -> Self {
        let stride = self.stride / parts;
        assert!(self.stride.is_multiple_of(parts) && (parts - 1) * stride <= self.row_bytes);
        let row_bytes = self.row_bytes - (parts - 1) * stride;
        Self { rows: self.rows * parts, row_bytes, stride, ..self }
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        Self { start: self.start.wrapping_add(rows.start * self.stride), rows: rows.len(), ..self }
    }

    pub fn row(self, row: usize) -> Self {
        self.rows(row..row + 1)
    }

    /// These bytes of each row.
    pub fn bytes(self, bytes: Range<usize>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= self.row_bytes);
        Self { start: self.start.wrapping_add(bytes.start), row_bytes: bytes.len(), ..self }
    }

    /// These words of each row.
    pub fn columns(self, words: Range<usize>) -> Self {
        self.bytes(4 * words.start..4 * words.end)
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.start
    }

    /// The same rows with any access. Each caller says why it may have that.
    fn with_access<B>(&self) -> Rect<B> {
        let Self { start, rows, row_bytes, stride, bank, .. } = *self;
        Rect { start, rows, row_bytes, stride, bank, access: PhantomData }
    }
}

impl<'a> Span<'a> {
    /// One row.
    ///
    /// # Safety
    /// The `bytes` at `start` stay mapped for `'a`.
    pub(super) unsafe fn new(start: *mut u8, bytes: usize, bank: Bank) -> Self {
        Self { start, rows: 1, row_bytes: bytes, stride: bytes, bank, access: PhantomData }
    }

    /// These bytes of a single row, unless they leave it.
    pub fn checked(self, bytes: Range<u64>) -> Option<Self> {
        let inside = bytes.start <= bytes.end && bytes.end <= self.row_bytes as u64;
        inside.then(|| self.bytes(bytes.start as usize..bytes.end as usize))
    }

    /// # Safety
    /// Nothing writes these rows while the result, or anything made from it, is in use.
    pub unsafe fn assume_shared(self) -> Area<'a> {
        self.with_access()
    }

    /// # Safety
    /// Nothing else uses these rows while the result, or anything made from it, is in use.
    pub unsafe fn assume_exclusive(self) -> AreaMut<'a> {
        self.with_access()
    }
}

impl<'a> Area<'a> {
    /// Its bytes. It panics if there are gaps among them.
    pub fn as_slice(self) -> &'a [u8] {
        assert!(self.is_dense(), "the gaps between rows are not the area's");
        // SAFETY: these bytes are all in its rows, which nothing writes.
        unsafe { slice::from_raw_parts(self.start, self.dense_bytes()) }
    }

    /// Its rows, for a kernel that takes a stride.
    pub fn as_strided(self) -> Strided<'a, u8> {
        // SAFETY: nothing writes its rows.
        unsafe { Strided::from_raw_parts(self.start, self.stride, self.rows, self.row_bytes) }
    }
}

impl<'a> AreaMut<'a> {
    /// The same rows, to read while `self` is borrowed.
    pub fn shared(&self) -> Area<'_> {
        self.with_access()
    }

    /// The same rows, to write while `self` is borrowed.
    pub fn reborrow(&mut self) -> AreaMut<'_> {
        self.with_access()
    }

    /// The same rows, without access.
    pub fn span(&self) -> Span<'a> {
        self.with_access()
    }

    /// Cuts off its first `count` rows, and returns them.
    pub fn split_off_rows(&mut self, count: usize) -> Self {
        let first = self.with_access().rows(0..count);
        *self = self.with_access().rows(count..self.rows);
        first
    }

    /// Cuts off the first `count` words of each row, and returns them.
    pub fn split_off_columns(&mut self, count: usize) -> Self {
        let first = self.with_access().columns(0..count);
        *self = self.with_access().columns(count..self.width());
        first
    }

    /// Its bytes. It panics if there are gaps among them.
    pub fn into_slice(self) -> &'a mut [u8] {
        assert!(self.is_dense(), "the gaps between rows are not the area's");
        // SAFETY: these bytes are all in its rows, which nothing else uses.
        unsafe { slice::from_raw_parts_mut(self.start, self.dense_bytes()) }
    }

    /// A local array, in rows of `row_bytes`.
    #[cfg(test)]
    pub fn of(bytes: &'a mut [u8], row_bytes: usize) -> Self {
        // SAFETY: the bytes are borrowed exclusively for `'a`.
        unsafe { Span::new(bytes.as_mut_ptr(), bytes.len(), Bank::SRAM).assume_exclusive() }
            .in_rows_of(row_bytes)
    }
}

// If `AreaMut` could be cloned, both impls would apply, and this would not compile.
const _: () = {
    trait Unique<Impl> {
        const HOLDS: () = ();
    }
    impl<T> Unique<()> for T {}
    impl<T: Clone> Unique<bool> for T {}
    <AreaMut<'static> as Unique<_>>::HOLDS
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic = "gaps between rows"]
    fn no_slice_covers_the_gaps_between_rows() {
        AreaMut::of(&mut [0; 32], 16).shared().columns(0..2).as_slice();
    }

    #[test]
    fn a_strided_view_has_its_rows_and_no_more() {
        let mut bytes: [u8; 12] = core::array::from_fn(|at| at as u8);
        let area = AreaMut::of(&mut bytes, 4);
        let strided = area.shared().rows(1..3).bytes(1..3).as_strided();
        assert_eq!([strided.row(0), strided.row(1)], [[5, 6], [9, 10]]);
    }

    #[test]
    fn views_are_apart_only_if_they_share_no_byte() {
        let mut bytes = [0; 24];
        let whole = AreaMut::of(&mut bytes, 24).span();
        let ranges = |end: usize| (0..end).flat_map(move |a| (a + 1..=end).map(move |b| a..b));
        let mut views = Vec::new();
        for stride in [4, 6] {
            for rows in ranges(24 / stride) {
                let rows = whole.in_rows_of(stride).rows(rows);
                views.extend(ranges(stride).map(|bytes| rows.bytes(bytes)));
            }
        }
        let mask = |view: &Span<'_>| {
            let addresses = (0..view.row_count()).flat_map(|row| view.row(row).addresses());
            addresses.fold(0u32, |mask, address| mask | 1 << (address - whole.addresses().start))
        };
        for a in &views {
            for b in &views {
                let share_nothing = mask(a) & mask(b) == 0;
                // Views of different strides that interleave are refused, though they may be apart.
                let may_refuse = a.stride() != b.stride() && !a.is_apart_from(b);
                assert!(a.is_apart_from(b) == share_nothing || may_refuse, "{a:?} {b:?}");
            }
        }
    }
}
