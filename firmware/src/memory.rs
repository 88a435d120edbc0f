//! Every access to a board's shared memory.
//!
//! An [`Area`] is range-checked once, when it is made, and can only shrink, so no index that the
//! host wrote can lead outside the banks. Whether its bytes hold still is a matter of three rules:
//!
//! 1. The host leaves buffers alone during a step, and a frame for as long as its lease lasts.
//! 2. An operation writes no byte that it reads through another operand (`Op::check`, the verifier),
//!    and scratch, buffers and frames are apart (`Banks`).
//! 3. The cores of one job write disjoint tiles (`Tiles`).
//!
//! A host that breaks the first rule changes numbers and nothing else: these bytes are only ever
//! used as floats and packed integers, never as a length, an index or a pointer. The routes
//! of experts are the exception, and are copied and checked first.

use core::marker::PhantomData;
use core::ops::Range;
use core::sync::atomic::AtomicU32;
use core::{ptr, slice};

use forebay_shared::device::{Control, Layout};
use forebay_shared::program::Bank;

/// The memory that a board shares with its host.
#[derive(Clone, Copy, Debug)]
pub struct Memory<'a> {
    control: &'a Control,
    tables: &'a [AtomicU32],
    banks: [Area<'a>; 2],
    layout: Layout,
}

impl<'a> Memory<'a> {
    /// The control block at the start of a board's memory, which may hold a boot request.
    ///
    /// # Safety
    /// `base` is aligned to 64 bytes, and starts a control block that stays mapped for `'a`.
    pub unsafe fn control_at(base: *mut u8) -> &'a Control {
        // SAFETY: the caller vouches for the place; `Control` is atomics, valid with any bits.
        unsafe { &*base.cast() }
    }

    /// The memory at `base`, unless `layout` does not fit its `bytes`.
    ///
    /// # Safety
    /// `base` is aligned to 64 bytes, and its `bytes` stay mapped for `'a`. On this side, only one
    /// call of [`serve`](crate::serve) and its crew use them.
    pub unsafe fn new(base: *mut u8, bytes: usize, layout: Layout) -> Option<Self> {
        layout.fits(bytes as u64).then_some(())?;
        let at = |offset: u64| base.wrapping_add(offset as usize);
        let banks = Bank::ALL.map(|bank| {
            let region = layout.banks[bank.index()];
            Area::run(at(region.offset), region.bytes as usize, bank)
        });
        let words = layout.tables.bytes as usize / 4;
        // SAFETY: `fits` puts the aligned tables inside the caller's bytes; any bits are an atomic.
        let tables = unsafe { slice::from_raw_parts(at(layout.tables.offset).cast(), words) };
        // SAFETY: `fits` leaves room for the control block at `base`.
        Some(Self { control: unsafe { Self::control_at(base) }, tables, banks, layout })
    }

    /// Moves a bank, for a board whose cores see it elsewhere than the host's window does.
    ///
    /// # Safety
    /// As for [`new`](Self::new), with `base` and the bank's size.
    #[must_use]
    pub unsafe fn with_bank_at(mut self, bank: Bank, base: *mut u8) -> Self {
        self.banks[bank.index()].start = base;
        self
    }

    /// The control block.
    pub fn control(&self) -> &'a Control {
        self.control
    }

    pub(crate) fn tables(&self) -> &'a [AtomicU32] {
        self.tables
    }

    /// Words of the tables that hold values, unless they leave the tables. Cores reach them, as SRAM.
    pub(crate) fn table_area(&self, words: Range<u64>) -> Option<Area<'a>> {
        let words = self.tables.get(words.start.try_into().ok()?..words.end.try_into().ok()?)?;
        Some(Area::run(words.as_ptr().cast_mut().cast(), size_of_val(words), Bank::SRAM))
    }

    pub(crate) fn layout(&self) -> Layout {
        self.layout
    }

    /// A run of a bank, unless it leaves the bank.
    pub(crate) fn area(&self, bank: Bank, bytes: Range<u64>) -> Option<Area<'a>> {
        self.banks.get(bank.index())?.checked(bytes)
    }
}

/// Rows of bytes inside a bank, a stride apart.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Area<'a> {
    start: *mut u8,
    rows: usize,
    row_bytes: usize,
    stride: usize,
    bank: Bank,
    memory: PhantomData<&'a [u8]>,
}

// SAFETY: an area is an address; the module's rules say which core may touch its bytes.
unsafe impl Send for Area<'_> {}
// SAFETY: as above.
unsafe impl Sync for Area<'_> {}

impl<'a> Area<'a> {
    fn run(start: *mut u8, bytes: usize, bank: Bank) -> Self {
        Self { start, rows: 1, row_bytes: bytes, stride: bytes, bank, memory: PhantomData }
    }

    /// These bytes of a single row, unless they leave it.
    pub fn checked(self, bytes: Range<u64>) -> Option<Self> {
        let inside = bytes.start <= bytes.end && bytes.end <= self.row_bytes as u64;
        inside.then(|| self.bytes(bytes.start as usize..bytes.end as usize))
    }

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

    /// The bytes of an operand that the running operation only reads, gaps included.
    pub fn borrow(self) -> &'a [u8] {
        // SAFETY: the range lies in a bank, and by rules 1 and 2 nothing writes it meanwhile.
        unsafe { slice::from_raw_parts(self.start, self.addresses().len()) }
    }

    /// Lends out the bytes of a dense tile that this core has claimed.
    pub fn edit<R>(self, edit: impl FnOnce(&mut [u8]) -> R) -> R {
        assert!(self.is_dense());
        // SAFETY: the range lies in a bank, and by rules 1 to 3 nothing else touches it meanwhile.
        edit(unsafe { slice::from_raw_parts_mut(self.start, self.dense_bytes()) })
    }

    /// A transfer of the area's rows to `to`, with no gaps.
    pub fn transfer_to(self, to: &mut [u8]) -> DmaTransfer<'_> {
        assert_eq!(to.len(), self.dense_bytes());
        self.transfer((self.start, self.stride), (to.as_mut_ptr(), self.row_bytes))
    }

    /// A transfer of `from`, which has no gaps, to the area's rows.
    pub fn transfer_from(self, from: &[u8]) -> DmaTransfer<'_> {
        assert_eq!(from.len(), self.dense_bytes());
        self.transfer((from.as_ptr(), self.row_bytes), (self.start, self.stride))
    }

    fn transfer<'t>(self, from: (*const u8, usize), to: (*mut u8, usize)) -> DmaTransfer<'t> {
        DmaTransfer { from, to, rows: self.rows, row_bytes: self.row_bytes, borrowed: PhantomData }
    }
}

/// A job for the copy engine: rows of bytes, between a bank and a core's scratch or the tables.
#[derive(Debug)]
pub struct DmaTransfer<'a> {
    from: (*const u8, usize),
    to: (*mut u8, usize),
    rows: usize,
    row_bytes: usize,
    borrowed: PhantomData<&'a mut [u8]>,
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

    /// The transfer with both its addresses as the copy engine sees them.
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
            // SAFETY: one end is a borrowed slice of scratch and the other an area, both of this
            // shape, and by rule 2 they are apart.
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
