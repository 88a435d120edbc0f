//! Takes pages from the page table and gives them back. A missing page is a fault for the host.

use forebay_shared::device::{Event, Failure, Frame, Lease, PageTable};
use forebay_shared::program::PageId;
use heapless::Vec;

use super::banks::Banks;
use super::mailbox::Mailbox;
use crate::board::Board;
use crate::memory::Area;
use crate::sram::ALIGN;

/// The most pages that one job works on.
pub(super) const MAX_HELD: usize = 64;

/// A job takes no further page once it has borrowed this much, so that frames go back to the host
/// early and the disk never waits for them.
const LEASED_BYTES_PER_TASK: usize = 1 << 20;

/// A page that the device holds.
#[derive(Clone, Copy, Debug)]
pub(super) struct HeldPage<'a> {
    pub area: Area<'a>,
    page: PageId,
    lease: Lease,
}

impl HeldPage<'_> {
    /// Weights may start anywhere, but kernels take a page of state as whole vectors.
    pub fn check_aligned(&self) -> Result<(), Failure> {
        let aligned = self.area.addresses().start.is_multiple_of(ALIGN);
        aligned.then_some(()).ok_or(Failure::BadFrame(self.page))
    }
}

pub(super) type HeldPages<'a> = Vec<HeldPage<'a>, MAX_HELD>;

/// A page and its size.
pub(super) type PageRequest = (PageId, u64);

pub(super) struct Pages<'s, 'a> {
    pub board: &'a dyn Board,
    pub table: PageTable<'a>,
    pub banks: &'s Banks<'a>,
    pub mailbox: &'s mut Mailbox<'a>,
    pub stalled_ticks: u64,
}

impl<'a> Pages<'_, 'a> {
    /// Waits for a page.
    pub fn acquire(&mut self, wanted @ (page, _): PageRequest) -> Result<HeldPage<'a>, Failure> {
        if let Some(held) = self.try_acquire(wanted)? {
            return Ok(held);
        }
        let (since, table) = (self.board.ticks(), self.table);
        self.mailbox.send(&Event::PageFault(page))?;
        let found = self.mailbox.wait_for(|_| table.look_up(page).ok_or(Failure::BadStep))?;
        self.stalled_ticks += self.board.ticks() - since;
        self.hold(wanted, found)
    }

    /// Waits for the first `group` pages, and adds further whole groups that are already present.
    pub fn acquire_run(
        &mut self,
        wanted: impl Iterator<Item = Result<PageRequest, Failure>>,
        group: usize,
    ) -> Result<HeldPages<'a>, Failure> {
        let (mut run, mut borrowed) = (HeldPages::new(), 0);
        for wanted in wanted.take(MAX_HELD / group * group) {
            let held = if run.len() < group {
                Some(self.acquire(wanted?)?)
            } else if borrowed < LEASED_BYTES_PER_TASK {
                self.try_acquire(wanted?)?
            } else {
                None
            };
            let Some(held) = held else { break };
            borrowed += if held.lease.is_single_use() { held.area.dense_bytes() } else { 0 };
            run.extend([held]);
        }
        // Looking at a page takes nothing from the host, so a part of a group is simply forgotten.
        run.truncate(run.len() / group * group);
        Ok(run)
    }

    /// Adds the pages to `run` if all are present and have room there. Never waits.
    pub fn try_acquire_all(
        &mut self,
        wanted: impl Iterator<Item = Result<PageRequest, Failure>>,
        run: &mut HeldPages<'a>,
    ) -> Result<bool, Failure> {
        let before = run.len();
        for wanted in wanted {
            if self.try_acquire(wanted?)?.is_none_or(|held| run.push(held).is_err()) {
                run.truncate(before);
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Ends the use of pages that were only read.
    pub fn release(&mut self, pages: &[HeldPage<'a>]) {
        let mut any_returned = false;
        for held in pages.iter().filter(|held| held.lease.is_single_use()) {
            any_returned |= self.table.release(held.page, held.lease).is_some();
        }
        if any_returned {
            self.mailbox.ring();
        }
    }

    /// Ends the use of pages that may have been written.
    pub fn release_written(&mut self, pages: &[HeldPage<'a>]) {
        pages.iter().for_each(|held| self.board.clean(held.area.addresses()));
        self.release(pages);
    }

    fn try_acquire(&self, wanted: PageRequest) -> Result<Option<HeldPage<'a>>, Failure> {
        let found = self.table.look_up(wanted.0).ok_or(Failure::BadStep)?;
        found.map(|found| self.hold(wanted, found)).transpose()
    }

    fn hold(
        &self,
        (page, bytes): PageRequest,
        found: (Frame, Lease),
    ) -> Result<HeldPage<'a>, Failure> {
        let (frame, lease) = found;
        let area = self.banks.frame(frame, bytes).ok_or(Failure::BadFrame(page))?;
        self.board.invalidate(area.addresses());
        Ok(HeldPage { area, page, lease })
    }
}
