//! Demand paging on the device: acquires pages from the page table and releases their leases. A
//! missing page is a page fault for the host.
//!
//! The host names the frames, so each is compared with those that are held: one that is written
//! overlaps no other.

use core::ops::Range;

use forebay_shared::device::{Event, Failure, Frame, Lease, PageTable};
use forebay_shared::program::{Access, PageId};
use heapless::Vec;

use super::banks::Banks;
use super::mailbox::Mailbox;
use crate::board::Board;
use crate::memory::{Area, AreaMut, Span};
use crate::sram::ALIGN;
use crate::work_counter::Work;

/// The most pages that one parallel-for works on.
pub(super) const MAX_HELD: usize = 64;

/// The same for KV blocks, which are small beside the barriers of many cores. Bare metal has no
/// stack for more.
pub(super) const MAX_HELD_BLOCKS: usize = if cfg!(target_os = "none") { MAX_HELD } else { 256 };

/// An operation may also hold a few vectors, such as attention sinks.
const MAX_FRAMES_IN_USE: usize = MAX_HELD_BLOCKS + 4;

/// A parallel-for gets no further page once it has this much on single-use leases, so that frames
/// go back to the host early and the disk never waits for them.
const LEASED_BYTES_PER_TASK: usize = 1 << 20;

/// The same for a matrix engine, whose pipeline drains at the end of each parallel-for. It is enough
/// for the next page to upload while this one is multiplied.
const LEASED_BYTES_PER_PIPELINE: usize = 8 << 20;

/// A page that the device holds. Its bytes are borrowed from it, so they are not used after its
/// release.
#[derive(Debug)]
pub(super) struct HeldPage<'s> {
    span: Span<'s>,
    access: Access,
    page: PageId,
    lease: Lease,
}

impl HeldPage<'_> {
    pub fn id(&self) -> PageId {
        self.page
    }

    pub fn area(&self) -> Area<'_> {
        // SAFETY: the lease keeps the host out, `Pages::hold` lets no other held page write here,
        // and `self` is borrowed.
        unsafe { self.span.assume_shared() }
    }

    /// It panics unless the page was acquired for writing.
    pub fn area_mut(&mut self) -> AreaMut<'_> {
        assert!(self.access == Access::Write);
        // SAFETY: the lease keeps the host out, `Pages::hold` lets no other held page overlap this
        // one, and `self` is borrowed exclusively.
        unsafe { self.span.assume_exclusive() }
    }

    /// Weights may start anywhere, but kernels take a page of state as whole vectors.
    pub fn check_aligned(&self) -> Result<(), Failure> {
        let aligned = self.span.addresses().start.is_multiple_of(ALIGN);
        aligned.then_some(()).ok_or(Failure::BadFrame(self.page))
    }

    fn frame_use(&self) -> FrameUse {
        FrameUse { addresses: self.span.addresses(), access: self.access }
    }
}

pub(super) type HeldPages<'s> = Vec<HeldPage<'s>, MAX_HELD>;

/// A page and its size.
#[derive(Clone, Copy)]
pub(super) struct PageRequest {
    pub page: PageId,
    pub bytes: u64,
}

#[derive(PartialEq)]
struct FrameUse {
    addresses: Range<usize>,
    access: Access,
}

impl FrameUse {
    fn conflicts_with(&self, other: &Self) -> bool {
        (self.access == Access::Write || other.access == Access::Write)
            && self.addresses.start < other.addresses.end
            && other.addresses.start < self.addresses.end
    }
}

/// There is one at a time, since it borrows the mailbox. So does every page that it hands out.
pub(super) struct Pages<'s, 'a> {
    pub board: &'a dyn Board,
    pub mailbox: &'s mut Mailbox<'a>,
    pub stalled_ticks: u64,
    table: PageTable<'a>,
    banks: &'s Banks<'a>,
    /// One for each [`HeldPage`].
    in_use: Vec<FrameUse, MAX_FRAMES_IN_USE>,
    /// Covers all of `in_use`. Frames mostly come in order, and then need no search of that.
    bounds: Range<usize>,
}

impl<'s, 'a> Pages<'s, 'a> {
    pub fn new(
        board: &'a dyn Board,
        table: PageTable<'a>,
        banks: &'s Banks<'a>,
        mailbox: &'s mut Mailbox<'a>,
    ) -> Self {
        Self { board, mailbox, stalled_ticks: 0, table, banks, in_use: Vec::new(), bounds: 0..0 }
    }

    /// Waits for a page.
    pub fn acquire(
        &mut self,
        wanted: PageRequest,
        access: Access,
    ) -> Result<HeldPage<'s>, Failure> {
        if let Some(held) = self.try_acquire(wanted, access)? {
            return Ok(held);
        }
        let since = self.board.ticks();
        let table = self.table;
        self.mailbox.send(&Event::PageFault(wanted.page))?;
        let (frame, lease) =
            self.mailbox.wait_for(|_| table.look_up(wanted.page).ok_or(Failure::BadStep))?;
        self.stalled_ticks += self.board.ticks() - since;
        self.hold(wanted, access, frame, lease)
    }

    /// Waits for the first `group` pages, and adds further whole groups that are already present.
    /// It fills an empty `run`, since returning one would copy all of its capacity.
    pub fn acquire_run<const N: usize>(
        &mut self,
        wanted: impl Iterator<Item = Result<PageRequest, Failure>>,
        group: usize,
        access: Access,
        run: &mut Vec<HeldPage<'s>, N>,
    ) -> Result<(), Failure> {
        self.acquire_leasing(LEASED_BYTES_PER_TASK, wanted, group, access, run)
    }

    /// As [`acquire_run`](Self::acquire_run), of weights for a matrix engine.
    pub fn acquire_long_run(
        &mut self,
        wanted: impl Iterator<Item = Result<PageRequest, Failure>>,
        group: usize,
        run: &mut HeldPages<'s>,
    ) -> Result<(), Failure> {
        self.acquire_leasing(LEASED_BYTES_PER_PIPELINE, wanted, group, Access::Read, run)
    }

    fn acquire_leasing<const N: usize>(
        &mut self,
        max_leased_bytes: usize,
        wanted: impl Iterator<Item = Result<PageRequest, Failure>>,
        group: usize,
        access: Access,
        run: &mut Vec<HeldPage<'s>, N>,
    ) -> Result<(), Failure> {
        assert!(run.is_empty());
        let mut leased = 0;
        for wanted in wanted.take(N / group * group) {
            let held = if run.len() < group {
                Some(self.acquire(wanted?, access)?)
            } else if leased < max_leased_bytes {
                self.try_acquire(wanted?, access)?
            } else {
                None
            };
            let Some(held) = held else { break };
            leased += if held.lease.is_single_use() { held.span.dense_bytes() } else { 0 };
            run.extend([held]);
        }
        let whole_groups = run.len() / group * group;
        self.truncate(run, whole_groups);
        Ok(())
    }

    /// Adds the pages to `run`, for reading, if all are present and have room there. Never waits.
    pub fn try_acquire_all(
        &mut self,
        wanted: impl Iterator<Item = Result<PageRequest, Failure>>,
        run: &mut HeldPages<'s>,
    ) -> Result<bool, Failure> {
        let before = run.len();
        for wanted in wanted {
            let held = if run.is_full() { None } else { self.try_acquire(wanted?, Access::Read)? };
            let Some(held) = held else {
                self.truncate(run, before);
                return Ok(false);
            };
            run.extend([held]);
        }
        Ok(true)
    }

    /// Whether a page could be acquired without waiting.
    pub fn is_present(&self, page: PageId) -> bool {
        self.table.look_up(page).flatten().is_some()
    }

    /// Ends the use of a page.
    pub fn release(&mut self, page: HeldPage<'s>) {
        self.forget(&page);
        if self.end_use(&page) {
            self.mailbox.ring();
        }
    }

    /// Ends the use of all these pages, and rings once.
    pub fn release_run<const N: usize>(&mut self, run: &mut Vec<HeldPage<'s>, N>) {
        run.iter().rev().for_each(|held| self.forget(held));
        let mut any_released = false;
        for page in run.iter() {
            any_released |= self.end_use(page);
        }
        run.clear();
        if any_released {
            self.mailbox.ring();
        }
    }

    /// Returns whether the host got a frame back. The caller forgets and drops the page.
    fn end_use(&mut self, held: &HeldPage<'s>) -> bool {
        if held.access == Access::Write {
            self.board.clean(held.span.addresses());
        }
        held.lease.is_single_use() && self.table.release(held.page, held.lease).is_some()
    }

    /// Looking a page up takes nothing from the host, so an unused one is dropped with its lease
    /// intact.
    fn truncate<const N: usize>(&mut self, run: &mut Vec<HeldPage<'s>, N>, length: usize) {
        run[length..].iter().rev().for_each(|held| self.forget(held));
        run.truncate(length);
    }

    /// Fastest for the latest page.
    fn forget(&mut self, held: &HeldPage<'s>) {
        let frame_use = held.frame_use();
        if let Some(index) = self.in_use.iter().rposition(|other| *other == frame_use) {
            self.in_use.swap_remove(index);
        }
    }

    fn try_acquire(
        &mut self,
        wanted: PageRequest,
        access: Access,
    ) -> Result<Option<HeldPage<'s>>, Failure> {
        let found = self.table.look_up(wanted.page).ok_or(Failure::BadStep)?;
        found.map(|(frame, lease)| self.hold(wanted, access, frame, lease)).transpose()
    }

    fn hold(
        &mut self,
        PageRequest { page, bytes }: PageRequest,
        access: Access,
        frame: Frame,
        lease: Lease,
    ) -> Result<HeldPage<'s>, Failure> {
        let span = self.banks.frame(frame, bytes).ok_or(Failure::BadFrame(page))?;
        let held = HeldPage { span, access, page, lease };
        let frame_use = held.frame_use();
        let Range { start, end } = frame_use.addresses;
        if self.in_use.is_empty() {
            self.bounds = start..end;
        }
        let is_within = start < self.bounds.end && self.bounds.start < end;
        if is_within && self.in_use.iter().any(|other| other.conflicts_with(&frame_use)) {
            return Err(Failure::BadFrame(page));
        }
        self.bounds = start.min(self.bounds.start)..end.max(self.bounds.end);
        self.in_use.push(frame_use).or(Err(Failure::BadStep))?;
        self.board.invalidate(span.addresses());
        if !cfg!(target_os = "none")
            && let Some(counter) = self.board.work_counter()
        {
            counter.add(Work::Page);
        }
        Ok(held)
    }
}
