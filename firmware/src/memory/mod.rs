//! A board's shared memory, and the only types through which the firmware touches its banks.
//!
//! They follow Rust's rule for references. An [`Area`] is read and can be copied; an [`AreaMut`] is
//! written and is unique; [`split`] deals one out to the cores. A [`Span`] is only a range-checked
//! address, and `unsafe` turns it into either. Each kind of memory has one module that does so, and
//! the plan keeps the kinds apart:
//!
//! | memory | module of the executor | why it is exclusive |
//! |---|---|---|
//! | scratch | `parallel_for` | a row for each core number |
//! | buffers | `operands` | an operation's operands are compared, and each is given out once |
//! | frames | `pages` | a page is compared with those that are held |
//! | exchange area | `peers` | the parity of the round |
//!
//! No type binds the host. One that writes where it has promised not to (see [`Memory::new`])
//! changes numbers and nothing else: these bytes are used as floats and packed integers, never as a
//! length or a pointer. The routes of experts are indices, and are copied and checked first. That
//! keeps every access in bounds; that no two cores get one choice slot rests on the host's promise.

mod area;
mod dma;
mod realign;
pub(crate) mod split;

use core::ops::Range;
use core::slice;
use core::sync::atomic::AtomicU32;

pub(crate) use area::{Area, AreaMut, Rect, Span};
pub use dma::DmaTransfer;
use forebay_shared::device::{Control, Layout};
use forebay_shared::program::Bank;
pub use realign::DmaAlignment;

/// The memory that a board shares with its host.
#[derive(Clone, Copy, Debug)]
pub struct Memory<'a> {
    control: &'a Control,
    tables: &'a [AtomicU32],
    banks: [Span<'a>; 2],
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
    /// call of [`serve`](crate::serve) and its worker pool use them. The host leaves buffers alone
    /// during a step, and a frame for as long as its lease lasts. On a target without atomic
    /// instructions, that call is the only one in the whole program.
    pub unsafe fn new(base: *mut u8, bytes: usize, layout: Layout) -> Option<Self> {
        layout.fits(bytes as u64).then_some(())?;
        let at = |offset: u64| base.wrapping_add(offset as usize);
        let banks = Bank::ALL.map(|bank| {
            let region = layout.banks[bank.index()];
            // SAFETY: `fits` puts the bank inside the caller's bytes.
            unsafe { Span::new(at(region.offset), region.bytes as usize, bank) }
        });
        let words = layout.tables.bytes as usize / 4;
        // SAFETY: `fits` puts the aligned tables inside the caller's bytes; any bits are an atomic.
        let tables = unsafe { slice::from_raw_parts(at(layout.tables.offset).cast(), words) };
        // SAFETY: `fits` leaves room for the control block at `base`.
        Some(Self { control: unsafe { Self::control_at(base) }, tables, banks, layout })
    }

    /// Moves a bank, for a board whose cores see it elsewhere than the host's BAR does.
    ///
    /// # Safety
    /// As for [`new`](Self::new), with `base` and the bank's size.
    #[must_use]
    pub unsafe fn with_bank_at(mut self, bank: Bank, base: *mut u8) -> Self {
        let span = &mut self.banks[bank.index()];
        // SAFETY: the caller vouches for as many bytes at `base`.
        *span = unsafe { Span::new(base, span.row_bytes(), bank) };
        self
    }

    /// The control block.
    pub fn control(&self) -> &'a Control {
        self.control
    }

    pub(crate) fn tables(&self) -> &'a [AtomicU32] {
        self.tables
    }

    /// Words of the tables that hold values, unless they leave the tables. Cores reach them
    /// directly.
    pub(crate) fn table_span(&self, words: Range<u64>) -> Option<Span<'a>> {
        let words = self.tables.get(words.start.try_into().ok()?..words.end.try_into().ok()?)?;
        // SAFETY: the tables stay mapped, and atomics may be written through a shared reference.
        Some(unsafe { Span::new(words.as_ptr().cast_mut().cast(), size_of_val(words), Bank::SRAM) })
    }

    pub(crate) fn layout(&self) -> Layout {
        self.layout
    }

    /// A range of a bank, unless it leaves the bank.
    pub(crate) fn span(&self, bank: Bank, bytes: Range<u64>) -> Option<Span<'a>> {
        self.banks.get(bank.index())?.checked(bytes)
    }
}
