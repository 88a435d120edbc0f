//! The staging ring: streams pages through a ring of frames, in the order in which the device will
//! use them. Each is filled, leased to the device, and written back if it is dirty.
//!
//! ```text
//! expected ─► Filling ─► Leased ─► WritingBack (if dirty) ─► Done
//! ```
//!
//! A page is in a ring once at most, so it is never read in while a newer version is still being
//! written back. A block that sparse attention may skip holds up those behind it until the device
//! has chosen.

use std::collections::VecDeque;

use forebay_shared::device::{Frame, Lease};
use forebay_shared::plan::FrameRegion;
use forebay_shared::program::{BlockSet, PageId};

use super::access::{Access, AccessKind};
use super::frames::FrameAllocator;
use super::store::{Progress, Store};

/// With all rings and the preload, this stays inside the disk's queue.
const MAX_IN_FLIGHT: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Filling,
    Leased(Lease),
    WritingBack,
    Done,
}

#[derive(Debug)]
struct StagedPage {
    access: Access,
    frame: Frame,
    stage: Stage,
}

#[derive(Debug)]
pub(super) struct StagingRing {
    region: FrameRegion,
    frames: FrameAllocator,
    expected: VecDeque<Access>,
    /// The device's choices among the expected blocks, in their order, each with its first page.
    choices: VecDeque<(PageId, BlockSet)>,
    staged: VecDeque<StagedPage>,
    /// Kept to about half the ring. Many disks report a whole queue at once, and with every
    /// frame in that queue they would then stand idle until the device has given some back.
    filling_bytes: u64,
}

impl StagingRing {
    pub fn new(region: FrameRegion) -> Self {
        Self {
            region,
            frames: FrameAllocator::new(region.bytes),
            expected: VecDeque::new(),
            choices: VecDeque::new(),
            staged: VecDeque::new(),
            filling_bytes: 0,
        }
    }

    /// Pages that have a frame.
    pub fn len(&self) -> usize {
        self.staged.len()
    }

    /// Whether the pages that have a frame are the first of `pages`.
    pub fn is_prefix_of(&self, mut pages: impl Iterator<Item = PageId>) -> bool {
        self.staged.iter().all(|staged_page| pages.next() == Some(staged_page.access.page))
    }

    /// Whether the disk has none of its frames.
    pub fn is_idle(&self) -> bool {
        self.staged
            .iter()
            .all(|staged_page| matches!(staged_page.stage, Stage::Leased(_) | Stage::Done))
    }

    /// Whether every access has a frame.
    pub fn has_started_all(&self) -> bool {
        self.expected.is_empty()
    }

    /// Replaces the accesses that have no frame yet.
    pub fn expect(&mut self, accesses: impl IntoIterator<Item = Access>) {
        self.expected.clear();
        self.expected.extend(accesses);
        self.choices.clear();
    }

    /// Decides the [`AccessKind::IfChosen`] that count from page `first`.
    pub fn choose(&mut self, first: PageId, blocks: BlockSet) {
        // Each true choice decides an access at least, so a faulty device cannot pile them up.
        if self.choices.len() <= self.expected.len() {
            self.choices.push_back((first, blocks));
        }
    }

    /// The next access to give a frame, past any blocks that the device has not chosen.
    fn next_expected(&mut self) -> Option<Access> {
        loop {
            let access = *self.expected.front()?;
            let AccessKind::IfChosen { first, index } = access.kind else { return Some(access) };
            while self.choices.pop_front_if(|(page, _)| *page != first).is_some() {}
            if self.choices.front()?.1.contains(index) {
                return Some(Access { kind: AccessKind::Read, ..access });
            }
            self.expected.pop_front();
        }
    }

    /// Takes out the accesses that have no frame yet.
    pub fn pause(&mut self) -> impl Iterator<Item = Access> {
        self.expected.drain(..)
    }

    /// Takes back every frame. The ring and the device must be idle.
    pub fn withdraw_all(&mut self, store: &Store) {
        assert!(self.is_idle());
        for staged_page in self.staged.drain(..) {
            store.withdraw(staged_page.access.page);
            self.frames.free_oldest();
        }
    }

    /// Handles a finished transfer, if it is this ring's.
    pub fn finished(&mut self, page: PageId, store: &mut Store) -> bool {
        let Some(staged_page) =
            self.staged.iter_mut().find(|staged_page| staged_page.access.page == page)
        else {
            return false;
        };
        staged_page.stage = match staged_page.stage {
            Stage::Filling => {
                self.filling_bytes -= store.page(page).span_bytes();
                Stage::Leased(store.lease(staged_page.access, staged_page.frame))
            }
            _ => Stage::Done,
        };
        true
    }

    /// Frees the frames whose leases have ended, and fills as many as it can. Returns a page that
    /// is waiting for the preload.
    pub fn advance(&mut self, store: &mut Store) -> Option<PageId> {
        for StagedPage { access, frame, stage } in &mut self.staged {
            if matches!(*stage, Stage::Leased(lease) if store.table().reclaim(access.page, lease)) {
                let is_dirty = matches!(access.kind, AccessKind::Update | AccessKind::Create);
                let is_writing_back =
                    is_dirty && store.write_back(access.page, *frame) == Progress::Started;
                *stage = if is_writing_back { Stage::WritingBack } else { Stage::Done };
            }
        }
        while self.staged.pop_front_if(|staged_page| staged_page.stage == Stage::Done).is_some() {
            self.frames.free_oldest();
        }

        while let Some(access) = self.next_expected() {
            if self.staged.len() == MAX_IN_FLIGHT
                || self.filling_bytes >= self.region.bytes / 2
                || self.staged.iter().any(|staged_page| staged_page.access.page == access.page)
            {
                break;
            }
            if store.awaits_preload(access.page) {
                return Some(access.page);
            }
            let Some(offset) = self.frames.allocate(store.page(access.page).span_bytes()) else {
                break;
            };
            let frame = Frame { bank: self.region.bank, offset: self.region.offset + offset };
            let stage = match store.fill(access, frame) {
                Progress::Started => {
                    self.filling_bytes += store.page(access.page).span_bytes();
                    Stage::Filling
                }
                Progress::Finished => Stage::Leased(store.lease(access, frame)),
            };
            self.staged.push_back(StagedPage { access, frame, stage });
            self.expected.pop_front();
        }
        None
    }
}
