//! The page table and its leases: which frame holds each page, and who may touch it.
//!
//! A page's lease is either *persistent* or *single-use*. A single-use lease has a generation. The
//! device releases it by writing that generation back, after which the page counts as absent and
//! the frame is the host's again. So no frame is reused while it is read, and the host never has to
//! interrupt the device to get one back. Between steps the device holds nothing, and the host may
//! withdraw any page.
//!
//! Experts have persistent leases, and yet are evicted during a step. The device announces the
//! experts that it will use, and touches no others before it has used every page of these. So for as
//! long as the host owes it one of those pages, the host may withdraw any expert that was not
//! announced.

use core::num::NonZeroU32;

use super::Table;
use super::atomic::{AtomicU32, Ordering};
use crate::program::{Bank, PageId};

const ABSENT: u32 = 0;
const PERSISTENT: u32 = u32::MAX;

/// Where a page's first byte lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The bank. The device must check that it is a known one.
    pub bank: Bank,
    /// Bytes from the start of the bank.
    pub offset: u64,
}

/// The terms on which the device may use a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease(pub(super) NonZeroU32);

impl Lease {
    /// Until the host withdraws the page.
    pub const PERSISTENT: Self = Self(NonZeroU32::MAX);

    /// The single-use lease of the next generation. The first follows
    /// [`PERSISTENT`](Self::PERSISTENT).
    pub fn next_single_use(self) -> Self {
        let next = self.0.checked_add(1).filter(|next| next.get() != PERSISTENT);
        Self(next.unwrap_or(NonZeroU32::MIN))
    }

    /// Whether the device must release the page after one use.
    pub fn is_single_use(self) -> bool {
        self != Self::PERSISTENT
    }
}

/// One side's view of the page table. Each method is `None` for a page outside it.
#[derive(Clone, Copy, Debug)]
pub struct PageTable<'a> {
    words: &'a [AtomicU32],
    entries: Table<[u32; 4]>,
    releases: Table<u32>,
}

impl<'a> PageTable<'a> {
    /// The host writes `entries` (lease, bank, offset low, offset high), the device `releases`.
    pub fn new(words: &'a [AtomicU32], entries: Table<[u32; 4]>, releases: Table<u32>) -> Self {
        Self { words, entries, releases }
    }

    /// Host: hands over a frame that it has filled. The page must be absent.
    pub fn publish(&self, page: PageId, frame: Frame, lease: Lease) -> Option<()> {
        let [state, bank, low, high] = self.entry(page)?;
        bank.store(bytemuck::cast(frame.bank), Ordering::Relaxed);
        low.store(frame.offset as u32, Ordering::Relaxed);
        high.store((frame.offset >> 32) as u32, Ordering::Relaxed);
        state.store(lease.0.get(), Ordering::Release);
        Some(())
    }

    /// Host: makes a page absent. Only while the device cannot be using it.
    pub fn withdraw(&self, page: PageId) -> Option<()> {
        self.entry(page).map(|[state, ..]| state.store(ABSENT, Ordering::Release))
    }

    /// Host: whether the device has released this single-use lease.
    pub fn is_released(&self, page: PageId, lease: Lease) -> bool {
        self.release_word(page).is_some_and(|word| word.load(Ordering::Acquire) == lease.0.get())
    }

    /// Device: the page's frame and lease, if it is present.
    pub fn look_up(&self, page: PageId) -> Option<Option<(Frame, Lease)>> {
        let [state, bank, low, high] = self.entry(page)?;
        let released = self.release_word(page)?.load(Ordering::Relaxed);
        let state = NonZeroU32::new(state.load(Ordering::Acquire));
        Some(state.filter(|state| state.get() != released).map(|state| {
            let [bank, low, high] = [bank, low, high].map(|word| word.load(Ordering::Relaxed));
            let offset = u64::from(high) << 32 | u64::from(low);
            (Frame { bank: bytemuck::cast(bank), offset }, Lease(state))
        }))
    }

    /// Device: releases a single-use lease, and publishes what it wrote to the frame.
    pub fn release(&self, page: PageId, lease: Lease) -> Option<()> {
        self.release_word(page).map(|word| word.store(lease.0.get(), Ordering::Release))
    }

    fn entry(&self, page: PageId) -> Option<&'a [AtomicU32; 4]> {
        self.words.get(self.entries.start_of(page.0)?..)?.first_chunk()
    }

    fn release_word(&self, page: PageId) -> Option<&'a AtomicU32> {
        self.words.get(self.releases.start_of(page.0)?)
    }
}
