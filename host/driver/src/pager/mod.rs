//! The pager: demand paging and read-ahead of weights and state, from disk through the host cache
//! to frames on the device.
//!
//! It knows no operations. A step tells it which pages it will use, in order, and the plan gives
//! each page's placement. Four clients then share the disk:
//!
//! - the *preload* reads pinned weights while the first step already runs;
//! - the *weight ring*, a staging ring, streams the other weights, and reads ahead across steps;
//! - the *demand ring* stages what only a step can name or may write: embedding rows, the spilled
//!   KV cache and trained weights. It writes dirty pages back;
//! - the *expert cache* holds the most chosen MoE experts, and prefetches the next layer's.
//!
//! KV blocks that no sequence uses cache streamed weights first, and experts in what is left.
//! Prefill's buffers cache experts while the device decodes.
//!
//! A staged page is given to the device under a *lease*, and its frame is reused once the device
//! has released that. Nothing here blocks. The caller sleeps until the board or the disk has news,
//! then calls `pump`.

mod access;
mod counters;
mod disk;
mod error;
mod experts;
mod files;
mod frames;
mod huge;
mod kv_weight_cache;
mod preload;
mod staging_ring;

mod store;
mod table;

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use forebay_os::{Watchdog, WeightFile};
use forebay_shared::plan::{Chip, FrameRegion};
use forebay_shared::program::{BlockSet, ExpertSet, PageId, PrefetchList};

pub(crate) use self::access::{Access, AccessKind};
pub(crate) use self::counters::DiskTransfer;
pub use self::counters::{Counters, ExpertCounters};
pub use self::disk::Reader;
#[cfg(test)]
pub(crate) use self::disk::{Direction, IoRequest};
pub(crate) use self::disk::{Queue, default_queue};
pub use self::error::PagerError;
pub(crate) use self::experts::ExpertLayer;
use self::experts::{Experts, Lender};
use self::files::Files;
pub use self::files::can_spill;
use self::kv_weight_cache::KvWeightCache;
use self::preload::Preload;
use self::staging_ring::StagingRing;
use self::store::Store;
use crate::device::DeviceMemory;

/// A disk that has to spin up, or a network file system that has to reconnect, answers in less.
const DISK_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct Pager {
    store: Store,
    preload: Preload,
    weights: StagingRing,
    demand: StagingRing,
    experts: Experts,
    kv_weight_cache: KvWeightCache,
    /// The embedding rows that the last step read in place, from pinned pages of their table.
    aliases: Vec<PageId>,
    /// What the weight ring had yet to read ahead when the last step ended.
    paused_reads: Vec<Access>,
    disk_deadline: Watchdog,
}

/// Where a pager's bytes come from and go to.
pub(crate) struct Backing<'a> {
    pub files: &'a [WeightFile],
    pub spill_folder: Option<&'a Path>,
    pub queue: Box<dyn Queue>,
    /// Whether to try direct I/O.
    pub direct: bool,
}

impl Pager {
    /// Pinned weights load in the order of their numbers, which is the order of their use.
    pub fn new(
        chip: &Chip,
        memory: &DeviceMemory,
        backing: Backing<'_>,
        experts: Vec<ExpertLayer>,
    ) -> Result<Self, PagerError> {
        let spill = (chip.pages.spill_bytes > 0).then_some(backing.spill_folder);
        let files = Files::open(backing.files, spill, backing.direct)?;
        let store = Store::new(chip, memory, files, disk::able_to_fill(memory, backing.queue)?)?;
        let [weights, demand] =
            [chip.pages.weight_window, chip.pages.demand_window].map(StagingRing::new);
        let experts = Experts::new(&chip.pages, experts);
        Ok(Self {
            preload: Preload::new(&store),
            store,
            weights,
            demand,
            experts,
            kv_weight_cache: KvWeightCache::default(),
            aliases: Vec::new(),
            paused_reads: Vec::new(),
            disk_deadline: Watchdog::new(DISK_TIMEOUT),
        })
    }

    /// Before the first `pump`: caches some of a step's `weights` in unused KV blocks, and lends the
    /// rest of `kv_pages`, and `prefill_buffers`, to the expert cache.
    pub fn lend_idle_memory(
        &mut self,
        weights: &[PageId],
        kv_pages: impl Iterator<Item = PageId>,
        prefill_buffers: Option<FrameRegion>,
    ) {
        self.kv_weight_cache = KvWeightCache::new(weights, &mut self.store);
        let is_vacant =
            |&page: &PageId| self.kv_weight_cache.occupant_of(page, &self.store).is_none();
        let vacant = kv_pages.filter(is_vacant).filter_map(|page| self.store.state_region(page));
        self.experts.divide_memory(vacant, prefill_buffers, &self.store);
        self.preload = Preload::new(&self.store);
    }

    /// The bytes of weights that are cached in unused KV blocks.
    pub fn kv_cached_weight_bytes(&self) -> u64 {
        self.kv_weight_cache.bytes()
    }

    /// Whether a page has to be named for a step that uses it, or is always in place.
    pub fn is_streamed(&self, page: PageId) -> bool {
        self.store.is_off_device(page)
            || self.kv_weight_cache.contains(page)
            || self.kv_weight_cache.occupant_of(page, &self.store).is_some()
            || self.experts.has_borrowed(Lender::State(page))
    }

    /// Evicts the weights and experts that are cached in these pages of state, while the device is
    /// idle. Returns false until it has.
    pub fn make_room(&mut self, mut pages: impl Iterator<Item = PageId>) -> bool {
        (self.kv_weight_cache.bytes() == 0 && !self.experts.are_paged())
            || pages.all(|page| {
                self.experts.give_back(Lender::State(page), &self.store)
                    && self.kv_weight_cache.evict(page, &mut self.store, &mut self.preload)
            })
    }

    /// No sequence needs these pages of state any more, so experts may be cached in them.
    pub fn release_state(&mut self, pages: impl Iterator<Item = PageId>) {
        pages.for_each(|page| self.experts.borrow(Lender::State(page), &self.store));
    }

    /// Evicts the experts that are cached in prefill's buffers, while the device is idle. Returns
    /// false until it has.
    pub fn make_room_for_prefill(&mut self) -> bool {
        self.experts.give_back(Lender::PrefillBuffers, &self.store)
    }

    /// The next step leaves prefill's buffers alone, so experts may be cached in them.
    pub fn release_prefill_buffers(&mut self) {
        self.experts.borrow(Lender::PrefillBuffers, &self.store);
    }

    /// Whether the staging rings can take a new step: the last one's read-ahead was right or has
    /// landed.
    pub fn can_begin(&self, weights: &[PageId]) -> bool {
        self.weights.is_idle() || !self.has_wrong_read_ahead(weights)
    }

    /// A resident draft model's step leaves alone what was read ahead for the model that it serves.
    fn has_wrong_read_ahead(&self, weights: &[PageId]) -> bool {
        let mut weights = self.store.off_device(weights).peekable();
        weights.peek().is_some() && !self.weights.is_prefix_of(weights)
    }

    /// Announces a step while the device is idle. Each list is in the order of use.
    pub fn begin_step(&mut self, weights: &[PageId], demand: impl Iterator<Item = Access>) {
        if self.has_wrong_read_ahead(weights) {
            self.weights.withdraw_all(&self.store);
        }
        if self.store.off_device(weights).next().is_some() {
            // The next step is expected to read the same weights.
            let twice = self.store.off_device(weights).chain(self.store.off_device(weights));
            let reads = twice.map(|page| Access { page, kind: AccessKind::Read });
            self.weights.expect(reads.skip(self.weights.len()));
        } else {
            // While a draft model runs, the disk fills the ring for the model that it serves.
            self.weights.expect(self.paused_reads.drain(..));
        }

        self.aliases.drain(..).for_each(|page| self.store.withdraw(page));
        let store = &mut self.store;
        let aliases = &mut self.aliases;
        self.demand.expect(demand.filter(|access| match access.kind {
            AccessKind::Row { of, offset } if store.map_in_place(access.page, of, offset) => {
                aliases.push(access.page);
                false
            }
            _ => store.is_off_device(access.page),
        }));
    }

    /// Takes the values that the next step's inputs are filled from.
    pub fn set_input_values(&mut self, values: Arc<[f32]>) {
        self.store.input_values = values;
    }

    /// Collects the step's last frames, and makes sure that all that was read is the checkpoint's.
    pub fn end_step(&mut self) -> Result<(), PagerError> {
        self.store.input_values = Arc::default();
        self.pump()?;
        self.paused_reads.clear();
        self.paused_reads.extend(self.weights.pause());
        self.store.check_files()
    }

    /// The device waits for `page`. Streamed pages are on their way already, in order.
    pub fn fault(&mut self, page: PageId) {
        self.preload.prioritize(page);
    }

    /// Whether the device has to announce its experts, and whether prefetch hints are of use.
    pub fn wants_experts(&self) -> (bool, bool) {
        (self.experts.are_paged(), self.experts.can_prefetch())
    }

    pub fn expert_capacity(&self) -> usize {
        self.experts.capacity()
    }

    /// The device will use these experts of the layer that `layer` names, and no others.
    pub fn choose_experts(&mut self, layer: PageId, experts: ExpertSet) {
        self.experts.choose(layer, experts, &mut self.store);
    }

    /// Sparse attention will read these blocks, counted from the one in page `first`, and no others.
    pub fn choose_blocks(&mut self, first: PageId, blocks: BlockSet) {
        self.demand.choose(first, blocks);
    }

    pub fn prefetch_experts(&mut self, layer: PageId, experts: PrefetchList) {
        self.experts.prefetch(layer, experts);
    }

    /// Whether the device can take `page` now.
    pub fn is_present(&self, page: PageId) -> bool {
        self.store.table().is_present(page)
    }

    /// Does all that can be done now. Returns whether the device has been given a page.
    pub fn pump(&mut self) -> Result<bool, PagerError> {
        let published = self.store.published();
        while let Some(page) = self.store.next_finished()? {
            let taken = self.weights.finished(page, &mut self.store)
                || self.demand.finished(page, &mut self.store)
                || self.experts.finished(page, &mut self.store);
            if !taken {
                self.preload.finished(page, &mut self.store);
            }
        }
        for ring in [&mut self.demand, &mut self.weights] {
            if let Some(awaited) = ring.advance(&mut self.store) {
                self.preload.prioritize(awaited);
            }
        }
        if let Some(awaited) = self.experts.advance(&mut self.store) {
            self.preload.prioritize(awaited);
        }
        self.preload.advance(&mut self.store);
        self.store.submit()?;
        Ok(self.store.published() != published)
    }

    /// Whether every dirty page has been written back. Weights may still be in flight.
    pub fn is_settled(&self) -> bool {
        self.demand.len() == 0
    }

    /// Overwrites a page of state in whichever tier it is, while the device is idle.
    pub fn write_state(&mut self, page: PageId, bytes: &[u8]) -> Result<(), PagerError> {
        assert!(self.is_settled());
        self.store.write_state(page, bytes)
    }

    /// Copies out a page of state from whichever tier it is in, while the device is idle.
    pub fn read_state(&mut self, page: PageId, bytes: &mut [u8]) -> Result<(), PagerError> {
        assert!(self.is_settled());
        self.store.read_state(page, bytes)
    }

    /// Readable when a transfer has finished.
    pub fn poll_fd(&self) -> BorrowedFd<'_> {
        self.store.disk().poll_fd()
    }

    pub fn is_waiting_for_disk(&self) -> bool {
        self.store.disk().in_flight() > 0
    }

    /// After a sleep: fails if the disk has had work, and has finished none of it for too long.
    pub fn watch_disk(&mut self) -> Result<(), PagerError> {
        if !self.is_waiting_for_disk() {
            self.disk_deadline.reset();
        }
        let is_stalled = self.disk_deadline.has_expired(self.counters().transfers as u32);
        if is_stalled { Err(PagerError::Stalled(DISK_TIMEOUT.as_secs())) } else { Ok(()) }
    }

    /// Whether the host's half of the page table has only ever held what the host wrote.
    pub fn is_page_table_intact(&self) -> bool {
        self.store.table().is_intact()
    }

    pub fn reader(&self) -> Reader {
        self.store.disk().reader(self.store.files().are_direct())
    }

    pub fn counters(&self) -> Counters {
        let streamed_bytes =
            self.store.disk().counters().streamed_bytes - self.preload.loaded_bytes();
        Counters {
            streamed_bytes,
            experts: self.experts.counters(),
            ..self.store.disk().counters()
        }
    }

    pub fn host_cache_bytes(&self) -> u64 {
        self.store.host_cache_bytes()
    }

    /// The transfers since the last call. The first call starts the record.
    pub fn take_transfers(&mut self) -> Vec<DiskTransfer> {
        self.store.take_transfers()
    }
}
