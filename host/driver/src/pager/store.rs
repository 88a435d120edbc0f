//! Moves one page's bytes between its file, its placement and a frame, and publishes it in the page
//! table.
//!
//! A file's tensors are not aligned to blocks, so every copy of a page of weights is its whole
//! aligned span, and the device is told where in that span the page starts.

use std::sync::Arc;

use forebay_os::{SharedMemory, Span};
use forebay_shared::device::{Frame, Lease};
use forebay_shared::plan::{
    BLOCK_BYTES, Chip, Content, FrameRegion, PagePlacement, PlannedPage, block_span,
};
use forebay_shared::program::{Bank, PageId};

use super::access::{Access, AccessKind};
use super::counters::DiskTransfer;
use super::disk::{Direction, Disk, FileId, IoRequest, Queue};
use super::error::PagerError;
use super::files::Files;
use super::huge::HugePages;
use super::table::HostTable;
use crate::device::DeviceMemory;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    /// The disk will report the page.
    Started,
    Finished,
}

#[derive(Clone, Copy, Debug)]
struct PageState {
    planned: PlannedPage,
    last_lease: Lease,
    is_loaded: bool,
}

/// The bytes that an access wants: a run of a page.
struct Extent {
    page: PageId,
    /// Where the run starts in its file, or 0 for state.
    offset: u64,
    bytes: u64,
}

pub(super) struct Store {
    pages: Vec<PageState>,
    table: HostTable,
    memory: DeviceMemory,
    host_cache_memory: SharedMemory,
    host_cache: Span,
    huge_banks: [HugePages; 2],
    huge_host_cache: HugePages,
    files: Files,
    /// Why a transfer could not be started, for the next `submit` to report.
    failure: Option<PagerError>,
    disk: Disk,
    published: u64,
    /// What [`AccessKind::Input`] reads.
    pub input_values: Arc<[f32]>,
}

impl Store {
    pub fn new(
        chip: &Chip,
        memory: &DeviceMemory,
        files: Files,
        queue: Box<dyn Queue>,
    ) -> Result<Self, PagerError> {
        let host_cache = SharedMemory::new(chip.pages.host_cache_bytes)
            .and_then(|shared| Ok((shared.map()?, shared)));
        let (span, shared) =
            host_cache.map_err(|source| PagerError::Setup { what: "the host's cache", source })?;
        let state = |&planned: &PlannedPage| PageState {
            planned,
            last_lease: Lease::PERSISTENT,
            is_loaded: false,
        };
        let mut store = Self {
            pages: chip.pages.pages.iter().map(state).collect(),
            table: HostTable::new(&chip.plan, memory),
            memory: memory.clone(),
            huge_banks: Bank::ALL.map(Bank::index).map(|bank| {
                HugePages::new(memory.banks[bank].part(0, chip.plan.banks[bank].bytes))
            }),
            huge_host_cache: HugePages::new(span.clone()),
            host_cache_memory: shared,
            host_cache: span,
            files,
            failure: None,
            disk: Disk::new(queue),
            published: 0,
            input_values: Arc::default(),
        };
        for FrameRegion { bank, offset, bytes } in
            [chip.pages.weight_window, chip.pages.demand_window, chip.pages.expert_window]
        {
            if bytes > 0 {
                store.huge_banks[bank.index()].cover(0, offset + bytes);
            }
        }
        // Training touches all of its buffers and pinned pages, and no preload announces them.
        if chip.has_phases() {
            for (huge, bank) in store.huge_banks.iter_mut().zip(chip.plan.banks) {
                if bank.bytes > bank.buffers {
                    huge.cover(0, bank.bytes);
                }
            }
        }
        for page in store.page_ids() {
            if store.page(page).content == Content::State {
                store.finish_preload(page);
            }
        }
        Ok(store)
    }

    pub fn page_ids(&self) -> impl Iterator<Item = PageId> + use<> {
        (0..self.pages.len() as u32).map(PageId)
    }

    pub fn page(&self, page: PageId) -> &PlannedPage {
        &self.pages[page.index()].planned
    }

    /// Whether the page is placed anywhere but on the device.
    pub fn is_off_device(&self, page: PageId) -> bool {
        !matches!(self.page(page).home, PagePlacement::Device(..))
    }

    /// Those of `pages` that are.
    pub fn off_device(&self, pages: &[PageId]) -> impl Iterator<Item = PageId> {
        pages.iter().copied().filter(|&page| self.is_off_device(page))
    }

    /// The memory of a page of state, if it is on the device.
    pub fn state_region(&self, page: PageId) -> Option<FrameRegion> {
        let page = self.page(page);
        let (Content::State, PagePlacement::Device(bank, offset)) = (page.content, page.home)
        else {
            return None;
        };
        Some(FrameRegion { bank, offset, bytes: page.span_bytes() })
    }

    /// The disk that a page of weights is read from.
    pub fn device(&self, page: PageId) -> Option<u64> {
        let Content::Weights { file, .. } = self.page(page).content else { return None };
        Some(self.files.device(file))
    }

    pub fn awaits_preload(&self, page: PageId) -> bool {
        let state = &self.pages[page.index()];
        !state.is_loaded
            && matches!(state.planned.home, PagePlacement::Device(..) | PagePlacement::Host(_))
    }

    pub fn start_preload(&mut self, page: PageId) {
        let Some(placement) = self.resident_span(page) else { return };
        match self.page(page).home {
            PagePlacement::Device(bank, offset) => {
                self.huge_banks[bank.index()].cover(offset, placement.len())
            }
            PagePlacement::Host(offset) => self.huge_host_cache.cover(offset, placement.len()),
            PagePlacement::Spill(_) | PagePlacement::Source => {}
        }
        self.read(page, &self.whole(page), placement);
    }

    pub fn finish_preload(&mut self, page: PageId) {
        self.pages[page.index()].is_loaded = true;
        if let PagePlacement::Device(bank, offset) = self.page(page).home {
            self.publish(page, Frame { bank, offset }, self.whole(page).offset, Lease::PERSISTENT);
        }
    }

    /// Gives a page of weights another placement, which is empty. The disk must not be filling the
    /// old one.
    pub fn set_placement(&mut self, page: PageId, placement: PagePlacement) {
        self.withdraw(page);
        let state = &mut self.pages[page.index()];
        (state.planned.home, state.is_loaded) = (placement, false);
    }

    /// Points `row` at its bytes inside the page `of`, if that is on the device.
    pub fn map_in_place(&mut self, row: PageId, of: PageId, offset: u32) -> bool {
        let PagePlacement::Device(bank, placement) = self.page(of).home else { return false };
        if self.pages[of.index()].is_loaded {
            let frame = Frame { bank, offset: placement + u64::from(offset) };
            self.publish(row, frame, self.whole(of).offset, Lease::PERSISTENT);
        }
        self.pages[of.index()].is_loaded
    }

    /// Brings what `access` wants into `frame`.
    pub fn fill(&mut self, access: Access, frame: Frame) -> Progress {
        if access.kind == AccessKind::Create {
            return Progress::Finished;
        }
        let extent = self.extent(access);
        let span = block_span(extent.offset, extent.bytes);
        let to = self.frame(frame, span.end - span.start);
        if access.kind == AccessKind::Blank {
            to.copy_in(&vec![0; to.len() as usize]);
            return Progress::Finished;
        }
        if let AccessKind::Input { first } = access.kind {
            let values = &self.input_values[first..][..extent.bytes as usize / size_of::<f32>()];
            to.part(0, extent.bytes).copy_in(bytemuck::cast_slice(values));
            return Progress::Finished;
        }
        if let AccessKind::FileRow { file, offset } = access.kind {
            let needed = span.start..offset + extent.bytes;
            self.start(access.page, FileId::Weights(file), Direction::Read, needed, to);
            return Progress::Started;
        }
        match self.resident_span(extent.page).filter(|_| self.pages[extent.page.index()].is_loaded)
        {
            Some(placement) => {
                let first_block = self.whole(extent.page).offset / BLOCK_BYTES * BLOCK_BYTES;
                to.copy_from(&placement.part(span.start - first_block, to.len()));
                Progress::Finished
            }
            None => {
                self.read(access.page, &extent, to);
                Progress::Started
            }
        }
    }

    /// Leases a filled frame to the device.
    pub fn lease(&mut self, access: Access, frame: Frame) -> Lease {
        let last_lease = &mut self.pages[access.page.index()].last_lease;
        *last_lease = last_lease.next_single_use();
        let lease = *last_lease;
        self.publish(access.page, frame, self.extent(access).offset, lease);
        lease
    }

    /// Leaves a filled frame with the device until its page is withdrawn.
    pub fn publish_persistent(&mut self, page: PageId, frame: Frame) {
        self.publish(page, frame, self.whole(page).offset, Lease::PERSISTENT);
    }

    pub fn table(&self) -> &HostTable {
        &self.table
    }

    pub fn withdraw(&self, page: PageId) {
        self.table.withdraw(page);
    }

    /// Writes a dirty page back from `frame` to its placement.
    pub fn write_back(&mut self, page: PageId, frame: Frame) -> Progress {
        let from = self.frame(frame, self.page(page).span_bytes());
        if let Some(placement) = self.resident_span(page) {
            placement.copy_from(&from);
            return Progress::Finished;
        }
        self.transfer(page, page, Direction::Write, 0..from.len(), from);
        Progress::Started
    }

    /// Backs a frame that is about to be filled for the first time with huge pages.
    pub fn prepare(&mut self, frame: Frame, bytes: u64) {
        self.huge_banks[frame.bank.index()].cover(frame.offset, bytes);
    }

    /// Copies out a page of state that is in no staging ring.
    pub fn read_state(&mut self, page: PageId, into: &mut [u8]) -> Result<(), PagerError> {
        let from = self.resident_span(page).map_or_else(|| self.spill_buffer(page), Ok)?;
        self.move_spilled(page, Direction::Read, &from)?;
        from.part(0, into.len() as u64).copy_out(into);
        Ok(())
    }

    /// Overwrites a page of state that is in no staging ring.
    pub fn write_state(&mut self, page: PageId, bytes: &[u8]) -> Result<(), PagerError> {
        let to = self.resident_span(page).map_or_else(|| self.spill_buffer(page), Ok)?;
        to.part(0, bytes.len() as u64).copy_in(bytes);
        self.move_spilled(page, Direction::Write, &to)
    }

    fn spill_buffer(&self, page: PageId) -> Result<Span, PagerError> {
        SharedMemory::new(self.page(page).span_bytes())
            .and_then(|shared| shared.map())
            .map_err(|source| PagerError::Setup { what: "a buffer for spilled state", source })
    }

    /// Waits for the transfer, if the page is placed in the spill file.
    fn move_spilled(
        &mut self,
        page: PageId,
        direction: Direction,
        memory: &Span,
    ) -> Result<(), PagerError> {
        let PagePlacement::Spill(offset) = self.page(page).home else { return Ok(()) };
        let file = self.files.get(FileId::Spill)?;
        IoRequest::new(
            page,
            FileId::Spill,
            file,
            direction,
            offset..offset + memory.len(),
            memory.clone(),
        )
        .run_to_end()
        .map_err(|error| self.files.explain_error(FileId::Spill, offset, error))
    }

    /// Counts the pages that the device has been given.
    pub fn published(&self) -> u64 {
        self.published
    }

    pub fn submit(&mut self) -> Result<(), PagerError> {
        self.failure.take().map_or(Ok(()), Err)?;
        self.disk.submit().map_err(|source| PagerError::Setup { what: "a read", source })
    }

    pub fn next_finished(&mut self) -> Result<Option<PageId>, PagerError> {
        let Some((request, outcome)) = self.disk.next_finished() else { return Ok(None) };
        self.files.note_read(request.file_id);
        outcome
            .map_err(|error| self.files.explain_error(request.file_id, request.offset, error))?;
        Ok(Some(request.page))
    }

    pub fn check_files(&mut self) -> Result<(), PagerError> {
        self.files.check_unchanged()
    }

    pub fn files(&self) -> &Files {
        &self.files
    }

    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    pub fn take_transfers(&mut self) -> Vec<DiskTransfer> {
        self.disk.take_transfers()
    }

    pub fn host_cache_bytes(&self) -> u64 {
        self.host_cache_memory.resident_bytes()
    }

    fn whole(&self, page: PageId) -> Extent {
        let PlannedPage { content, bytes, .. } = *self.page(page);
        let offset = if let Content::Weights { offset, .. } = content { offset } else { 0 };
        Extent { page, offset, bytes: bytes.into() }
    }

    fn extent(&self, access: Access) -> Extent {
        let whole = self.whole(access.page);
        match access.kind {
            AccessKind::Row { of, offset } => {
                Extent { page: of, offset: self.whole(of).offset + u64::from(offset), ..whole }
            }
            AccessKind::FileRow { offset, .. } => Extent { offset, ..whole },
            _ => whole,
        }
    }

    /// The page's aligned span in memory, if that is where it is placed.
    fn resident_span(&self, page: PageId) -> Option<Span> {
        let page = self.page(page);
        match page.home {
            PagePlacement::Device(bank, offset) => {
                Some(self.frame(Frame { bank, offset }, page.span_bytes()))
            }
            PagePlacement::Host(offset) => Some(self.host_cache.part(offset, page.span_bytes())),
            PagePlacement::Spill(_) | PagePlacement::Source => None,
        }
    }

    fn frame(&self, frame: Frame, bytes: u64) -> Span {
        self.memory.banks[frame.bank.index()].part(frame.offset, bytes)
    }

    fn read(&mut self, report_as: PageId, extent: &Extent, to: Span) {
        let first_block = extent.offset / BLOCK_BYTES * BLOCK_BYTES;
        self.transfer(
            report_as,
            extent.page,
            Direction::Read,
            first_block..extent.offset + extent.bytes,
            to,
        );
    }

    /// `needed` counts from the start of the weights' file, or of the state's page.
    fn transfer(
        &mut self,
        report_as: PageId,
        page: PageId,
        direction: Direction,
        needed: std::ops::Range<u64>,
        memory: Span,
    ) {
        let (file_id, base) = match (self.page(page).content, self.page(page).home) {
            (Content::Weights { file, .. }, _) => (FileId::Weights(file), 0),
            (_, PagePlacement::Spill(offset)) => (FileId::Spill, offset),
            _ => unreachable!("the verifier gives all state a placement"),
        };
        self.start(report_as, file_id, direction, base + needed.start..base + needed.end, memory);
    }

    fn start(
        &mut self,
        report_as: PageId,
        file_id: FileId,
        direction: Direction,
        needed: std::ops::Range<u64>,
        memory: Span,
    ) {
        let file = match self.files.get(file_id) {
            Ok(file) => file,
            Err(error) => return self.failure = Some(error),
        };
        self.disk.start(IoRequest::new(report_as, file_id, file, direction, needed, memory));
    }

    /// `frame` holds an aligned span, and the page starts where `file_offset` does within a block.
    fn publish(&mut self, page: PageId, frame: Frame, file_offset: u64, lease: Lease) {
        let frame = Frame { offset: frame.offset + file_offset % BLOCK_BYTES, ..frame };
        self.table.publish(page, frame, lease);
        self.published += 1;
    }
}
