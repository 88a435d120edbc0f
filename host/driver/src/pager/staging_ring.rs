//! Passes pages through one window, in the order in which the device will use them.
//!
//! ```text
//! expected ─► Filling ─► Lent ─► Draining (if written) ─► Done
//! ```
//!
//! A page is in a lane once at most, so it is never read from its home while a newer version is
//! still on its way there.

use std::collections::VecDeque;

use forebay_shared::device::{Frame, Lease};
use forebay_shared::plan::FrameRegion;
use forebay_shared::program::PageId;

use super::frames::FrameAllocator;
use super::store::{Progress, Store};
use super::{Access, AccessKind};

/// With all lanes and the preload, this stays inside the disk's queue.
const MAX_IN_FLIGHT: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Filling,
    Leased(Lease),
    Draining,
    Done,
}

#[derive(Debug)]
struct InFlight {
    access: Access,
    frame: Frame,
    stage: Stage,
}

#[derive(Debug)]
pub(super) struct StagingRing {
    region: FrameRegion,
    frames: FrameAllocator,
    expected: VecDeque<Access>,
    flights: VecDeque<InFlight>,
    /// Kept to about half the window. Many disks report a whole queue at once, and with every
    /// frame in that queue they would then stand idle until the device has given some back.
    filling_bytes: u64,
}

impl StagingRing {
    pub fn new(region: FrameRegion) -> Self {
        Self {
            region,
            frames: FrameAllocator::new(region.bytes),
            expected: VecDeque::new(),
            flights: VecDeque::new(),
            filling_bytes: 0,
        }
    }

    /// Pages that have a frame.
    pub fn len(&self) -> usize {
        self.flights.len()
    }

    /// Whether the pages that have a frame are the first of `pages`.
    pub fn is_prefix_of(&self, mut pages: impl Iterator<Item = PageId>) -> bool {
        self.flights.iter().all(|flight| pages.next() == Some(flight.access.page))
    }

    /// Whether the disk has none of its frames.
    pub fn is_idle(&self) -> bool {
        self.flights.iter().all(|flight| matches!(flight.stage, Stage::Leased(_) | Stage::Done))
    }

    /// Whether every access has a frame.
    pub fn has_started_all(&self) -> bool {
        self.expected.is_empty()
    }

    /// Replaces the accesses that have no frame yet.
    pub fn expect(&mut self, accesses: impl IntoIterator<Item = Access>) {
        self.expected.clear();
        self.expected.extend(accesses);
    }

    /// Takes back every frame. The lane and the device must be idle.
    pub fn withdraw_all(&mut self, store: &Store) {
        assert!(self.is_idle());
        for flight in self.flights.drain(..) {
            store.withdraw(flight.access.page);
            self.frames.free_oldest();
        }
    }

    /// Takes the news of a finished transfer, if it is this lane's.
    pub fn finished(&mut self, page: PageId, store: &mut Store) -> bool {
        let Some(flight) = self.flights.iter_mut().find(|flight| flight.access.page == page) else {
            return false;
        };
        flight.stage = match flight.stage {
            Stage::Filling => {
                self.filling_bytes -= store.page(page).span_bytes();
                Stage::Leased(store.lease(flight.access, flight.frame))
            }
            _ => Stage::Done,
        };
        true
    }

    /// Frees the frames that have come back, and fills as many as it can. Returns a page that it
    /// waits for the preload to bring home.
    pub fn advance(&mut self, store: &mut Store) -> Option<PageId> {
        for InFlight { access, frame, stage } in &mut self.flights {
            if matches!(*stage, Stage::Leased(lease) if store.table().reclaim(access.page, lease)) {
                let is_written = matches!(access.kind, AccessKind::Update | AccessKind::Create);
                let is_draining =
                    is_written && store.write_back(access.page, *frame) == Progress::Started;
                *stage = if is_draining { Stage::Draining } else { Stage::Done };
            }
        }
        while self.flights.pop_front_if(|flight| flight.stage == Stage::Done).is_some() {
            self.frames.free_oldest();
        }

        while let Some(&access) = self.expected.front() {
            if self.flights.len() == MAX_IN_FLIGHT
                || self.filling_bytes >= self.region.bytes / 2
                || self.flights.iter().any(|flight| flight.access.page == access.page)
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
            self.flights.push_back(InFlight { access, frame, stage });
            self.expected.pop_front();
        }
        None
    }
}
