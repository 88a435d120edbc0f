//! The expert cache: pages in the MoE experts that the device has chosen, keeps the most useful,
//! and prefetches those that the next layer is likely to choose.
//!
//! A missing expert is admitted to the cache if it is worth more than another. Otherwise it passes
//! through a staging ring page by page, so any cache will do, even none. Either way it is read once
//! for a step.
//!
//! **Eviction** happens in [`Experts::choose`], before the missing expert is published. The
//! device cannot leave the layer without that one, so it cannot be using any that it did not
//! announce. Or it happens between steps, when the next one needs memory that the cache has
//! borrowed: a KV block, or prefill's buffers.
//!
//! **Prefetch** reads into spare cache slots while the disk has nothing else to start on. A
//! prefetched expert stays hidden from the device until it is chosen, so a wrong one can be dropped
//! at any time.

mod borrowed;
mod hints;
mod history;
mod policy;
mod size_classes;

use std::collections::{BTreeMap, VecDeque};

use forebay_shared::device::Frame;
use forebay_shared::plan::{FrameRegion, PagePlan};
use forebay_shared::program::{ExpertSet, PageId, PrefetchList, WeightRecord};

use self::borrowed::Borrowed;
pub(super) use self::borrowed::Lender;
use self::hints::{Hint, Hints};
use self::policy::{Admission, Usage};
use self::size_classes::{SizeClass, SlotExtent};
use super::access::{Access, AccessKind};
use super::counters::ExpertCounters;
use super::frames;
use super::staging_ring::StagingRing;
use super::store::{Progress, Store};

/// Enough to keep a disk busy, and little enough that pages land in the order of their use.
const MAX_BYTES_IN_FLIGHT: u64 = 4 << 20;
const MAX_IN_FLIGHT: usize = 32;
/// A read that the device will wait for queues behind the prefetches in flight, so those stay few.
const MAX_BYTES_BEFORE_PREFETCH: u64 = 768 << 10;
/// A disk that gets its next read only once it has finished the last is slower by a fifth.
const MIN_IN_FLIGHT: usize = 2;

/// The stacks of one layer's experts, in the order of their use. The first one's first page names
/// the layer.
#[derive(Clone, Debug, Default)]
pub struct ExpertLayer(pub Vec<WeightRecord>);

impl ExpertLayer {
    fn pages_of(&self, stack: usize, expert: usize) -> impl Iterator<Item = PageId> + use<> {
        let [first, end] = [0, 1].map(|next| self.0[stack].page(expert as u32 + next, 0));
        (first.0..end.0).map(PageId)
    }

    fn pages(&self, expert: usize) -> impl Iterator<Item = PageId> {
        (0..self.0.len()).flat_map(move |stack| self.pages_of(stack, expert))
    }

    fn experts(&self) -> usize {
        self.0[0].matrices as usize
    }
}

struct Layer {
    stacks: ExpertLayer,
    /// The number of its first expert among all of the chip's.
    first: usize,
    size_class: usize,
    hints: Hints,
}

/// The memory of one expert in the cache.
#[derive(Clone, Copy, Debug)]
struct CacheSlot {
    frame: Frame,
    /// How many of its pages have been asked for.
    started: usize,
    is_hidden: bool,
}

/// A page on its way into the cache.
#[derive(Clone, Copy, Debug)]
struct Fill {
    expert: usize,
    page: PageId,
    frame: Frame,
}

pub(super) struct Experts {
    layers: Vec<Layer>,
    by_name: BTreeMap<PageId, usize>,
    /// The memory that the plan gives the cache for good.
    own_memory: FrameRegion,
    size_classes: Vec<SizeClass>,
    borrowed: Borrowed,
    cache_slots: Vec<Option<CacheSlot>>,
    usage: Usage,
    ring: StagingRing,
    /// For each page that the device will wait for, its expert.
    demanded: VecDeque<usize>,
    /// The experts that are still to be prefetched, the likeliest first.
    prefetch_queue: VecDeque<usize>,
    /// Those in a spare cache slot, and whether their layer has since chosen without them.
    hidden: Vec<(usize, bool)>,
    in_flight: Vec<Fill>,
    counters: ExpertCounters,
}

impl Experts {
    /// The cache has no cache slots until [`Self::divide_memory`].
    pub fn new(plan: &PagePlan, all: Vec<ExpertLayer>) -> Self {
        let mut layers = Vec::new();
        let mut first = 0;
        let mut sizes = Vec::new();
        let mut size_classes = Vec::new();
        for stacks in all {
            let pages = |expert| stacks.pages(expert).map(|page| &plan.pages[page.index()]);
            let size: u64 = pages(0).map(|page| u64::from(page.bytes)).sum();
            let size_class = sizes.iter().position(|&known| known == size).unwrap_or_else(|| {
                sizes.push(size);
                size_classes.push(SizeClass::default());
                sizes.len() - 1
            });
            let count = stacks.experts();
            let SizeClass { experts, slot_bytes, .. } = &mut size_classes[size_class];
            let spans = (0..count).map(|expert| pages(expert).map(|page| page.span_bytes()).sum());
            *experts += count;
            *slot_bytes = spans.fold(*slot_bytes, u64::max);
            layers.push(Layer { stacks, first, size_class, hints: Hints::new() });
            first += count;
        }
        Self {
            by_name: layers.iter().map(|layer| layer.stacks.0[0].first_page).zip(0..).collect(),
            layers,
            own_memory: plan.expert_cache,
            size_classes,
            borrowed: Borrowed::default(),
            cache_slots: vec![None; first],
            usage: Usage::new(first, 0),
            ring: StagingRing::new(plan.expert_window),
            demanded: VecDeque::new(),
            prefetch_queue: VecDeque::new(),
            hidden: Vec::new(),
            in_flight: Vec::new(),
            counters: ExpertCounters::default(),
        }
    }

    /// Cuts the cache's own memory and all that it can borrow into cache slots. Called once.
    pub fn divide_memory(
        &mut self,
        unused_kv: impl Iterator<Item = FrameRegion>,
        prefill_buffers: Option<FrameRegion>,
        store: &Store,
    ) {
        let memory = unused_kv.chain(prefill_buffers).chain([self.own_memory]);
        let slots = size_classes::divide(&frames::merged(memory.collect()), &self.size_classes);
        slots.iter().for_each(|slot| self.size_classes[slot.size_class].add_slot(slot.frame));
        self.usage = Usage::new(self.cache_slots.len(), slots.iter().map(|slot| slot.bytes).sum());
        self.borrowed = Borrowed::new(slots, prefill_buffers, store);
    }

    /// Whether experts may be cached in a lender's memory.
    pub fn has_borrowed(&self, lender: Lender) -> bool {
        self.borrowed.contains(lender)
    }

    /// Takes a lender's memory again, once nothing needs its contents.
    pub fn borrow(&mut self, lender: Lender, store: &Store) {
        for slot in self.borrowed.borrow(lender, store) {
            self.size_classes[slot.size_class].add_slot(slot.frame);
        }
    }

    /// Gives up the cache slots in a lender's memory, while the device is idle. Returns false if the
    /// disk has yet to finish with the cache.
    pub fn give_back(&mut self, lender: Lender, store: &Store) -> bool {
        if !self.has_borrowed(lender) {
            return true;
        }
        self.prefetch_queue.clear();
        if !self.in_flight.is_empty() || !self.demanded.is_empty() {
            return false;
        }
        // A smaller cache may have fewer spare cache slots than there are prefetches.
        for (expert, is_wrong) in std::mem::take(&mut self.hidden) {
            self.counters.wasted_reads += u64::from(!is_wrong);
            self.vacate(expert);
        }
        for slot in self.borrowed.give_back(lender, store) {
            self.remove_slot(slot, store);
        }
        true
    }

    pub fn are_paged(&self) -> bool {
        !self.layers.is_empty()
    }

    pub fn can_prefetch(&self) -> bool {
        !self.hidden.is_empty() || self.size_classes.iter().any(SizeClass::has_prefetch_slot)
    }

    /// The most experts that the cache holds, without its spare cache slots.
    pub fn capacity(&self) -> usize {
        self.size_classes.iter().map(SizeClass::capacity).sum()
    }

    pub fn counters(&self) -> ExpertCounters {
        self.counters
    }

    /// The device has announced a layer's experts.
    pub fn choose(&mut self, name: PageId, chosen: ExpertSet, store: &mut Store) {
        let Some(&index) = self.by_name.get(&name) else { return };
        let first = self.layers[index].first;
        let count = self.layers[index].stacks.experts();
        let chosen =
            chosen.iter().take_while(|&expert| expert < count).map(|expert| first + expert);
        self.usage.record(first..first + count, chosen.clone());
        let is_missing = |&expert: &usize| {
            self.cache_slots[expert].is_none_or(|cache_slot| cache_slot.is_hidden)
        };
        let missing: Vec<_> = chosen.clone().filter(is_missing).collect();
        self.counters.hits += (chosen.count() - missing.len()) as u64;
        self.counters.misses += missing.len() as u64;
        self.layers[index].hints.learn(&missing);

        missing.iter().for_each(|&expert| self.make_room(expert, store));
        missing.iter().for_each(|&expert| self.publish(expert, store));
        self.prefetch_queue.clear();
        for (_, is_wrong) in &mut self.hidden {
            self.counters.wasted_reads += u64::from(!std::mem::replace(is_wrong, true));
        }

        // The device takes one stack of all its experts before the next.
        let stacks = &self.layers[index].stacks;
        let mut uncached = Vec::new();
        let mut before = 0;
        for stack in 0..stacks.0.len() {
            for &expert in &missing {
                for (number, page) in (before..).zip(stacks.pages_of(stack, expert - first)) {
                    match self.cache_slots[expert] {
                        Some(cache_slot) if number < cache_slot.started => {}
                        Some(_) => self.demanded.push_back(expert),
                        None => uncached.push(Access { page, kind: AccessKind::Read }),
                    }
                }
            }
            before += stacks.pages_of(stack, 0).count();
        }
        self.ring.expect(uncached);
    }

    /// The device expects a layer to choose these experts.
    pub fn prefetch(&mut self, name: PageId, experts: PrefetchList) {
        let Some(&index) = self.by_name.get(&name) else { return };
        let Layer { stacks, first, hints, .. } = &mut self.layers[index];
        let ranked = experts.into_iter().map(usize::from).enumerate();
        let missing = ranked
            .filter(|&(_, expert)| expert < stacks.experts())
            .map(|(rank, expert)| Hint { expert: *first + expert, rank })
            .filter(|hint| self.cache_slots[hint.expert].is_none());
        self.prefetch_queue = hints.select(missing).collect();
    }

    /// Handles a finished read, if it is an expert's.
    pub fn finished(&mut self, page: PageId, store: &mut Store) -> bool {
        let Some(index) = self.in_flight.iter().position(|fill| fill.page == page) else {
            return self.ring.finished(page, store);
        };
        let fill = self.in_flight.swap_remove(index);
        self.land(fill, store);
        true
    }

    /// Starts as many reads as it should. Returns a page that is waiting for the preload to bring
    /// it to the host cache.
    pub fn advance(&mut self, store: &mut Store) -> Option<PageId> {
        let awaited = self.ring.advance(store);
        while let Some(&expert) =
            self.demanded.front().filter(|_| self.has_room(store, MAX_BYTES_IN_FLIGHT))
        {
            match self.next_fill(expert, store) {
                Some(fill) if store.awaits_preload(fill.page) => return Some(fill.page),
                fill => fill.into_iter().for_each(|fill| self.start(fill, store)),
            }
            self.demanded.pop_front();
        }
        self.drop_wrong_prefetches();
        while self.is_disk_free(store) && self.prefetch_page(store).is_some() {}
        awaited
    }

    /// Whether no read that the device needs is still to be started, and the disk is about to idle.
    fn is_disk_free(&self, store: &Store) -> bool {
        self.demanded.is_empty()
            && self.ring.has_started_all()
            && (self.in_flight.len() < MIN_IN_FLIGHT
                || self.has_room(store, MAX_BYTES_BEFORE_PREFETCH))
    }

    fn has_room(&self, store: &Store, max_bytes: u64) -> bool {
        let bytes: u64 = self.in_flight.iter().map(|fill| store.page(fill.page).span_bytes()).sum();
        self.in_flight.len() < MAX_IN_FLIGHT && bytes < max_bytes
    }

    fn layer_of(&self, expert: usize) -> &Layer {
        &self.layers[self.layers.partition_point(|layer| layer.first <= expert) - 1]
    }

    /// An expert's pages, and their frames in its cache slot.
    fn fills<'a>(
        &'a self,
        expert: usize,
        cache_slot: CacheSlot,
        store: &'a Store,
    ) -> impl Iterator<Item = Fill> {
        let layer = self.layer_of(expert);
        layer.stacks.pages(expert - layer.first).scan(cache_slot.frame.offset, move |next, page| {
            let offset = std::mem::replace(next, *next + store.page(page).span_bytes());
            Some(Fill { expert, page, frame: Frame { offset, ..cache_slot.frame } })
        })
    }

    fn next_fill(&self, expert: usize, store: &Store) -> Option<Fill> {
        let cache_slot = self.cache_slots[expert]?;
        self.fills(expert, cache_slot, store).nth(cache_slot.started)
    }

    /// Gives a missing expert a cache slot, if it deserves one.
    fn make_room(&mut self, expert: usize, store: &Store) {
        let size_class = self.layer_of(expert).size_class;
        let is_prefetched = self.cache_slots[expert].is_some();
        let capacity = self.size_classes[size_class].capacity();
        let held = &mut self.size_classes[size_class].held;
        match self.usage.admit(expert, is_prefetched, held, capacity) {
            Admission::Refused => return,
            Admission::Free => {}
            Admission::Evict(victim) => self.evict(victim, store),
        }
        if is_prefetched {
            self.counters.prefetch_hits += 1;
            self.hidden.retain(|&(hidden, _)| hidden != expert);
        } else {
            self.occupy(expert);
        }
    }

    /// Evicts the expert in a cache slot, and as many more as keep the spare cache slots free.
    fn remove_slot(&mut self, SlotExtent { frame, size_class, .. }: SlotExtent, store: &Store) {
        let is_in_slot =
            |expert: &mut usize| self.cache_slots[*expert].is_some_and(|it| it.frame == frame);
        let occupant = self.size_classes[size_class].held.extract_if(.., is_in_slot).next();
        if let Some(occupant) = occupant {
            self.evict(occupant, store);
        }
        self.size_classes[size_class].remove_slot(frame);
        let capacity = self.size_classes[size_class].capacity();
        for victim in self.usage.shrink(&mut self.size_classes[size_class].held, capacity) {
            self.evict(victim, store);
        }
    }

    fn evict(&mut self, expert: usize, store: &Store) {
        let layer = self.layer_of(expert);
        layer.stacks.pages(expert - layer.first).for_each(|page| store.withdraw(page));
        self.vacate(expert);
    }

    fn occupy(&mut self, expert: usize) {
        let size_class = self.layer_of(expert).size_class;
        let frame = self.size_classes[size_class]
            .free
            .pop()
            .expect("a size class has a cache slot for all it admits");
        self.cache_slots[expert] = Some(CacheSlot { frame, started: 0, is_hidden: true });
    }

    fn vacate(&mut self, expert: usize) {
        let size_class = self.layer_of(expert).size_class;
        self.size_classes[size_class]
            .free
            .extend(self.cache_slots[expert].take().map(|cache_slot| cache_slot.frame));
    }

    /// Lets the device see those pages of an expert that have landed, and the others as they do.
    fn publish(&mut self, expert: usize, store: &mut Store) {
        let Some(cache_slot) = self.cache_slots[expert] else { return };
        self.cache_slots[expert] = Some(CacheSlot { is_hidden: false, ..cache_slot });
        let mut landed: Vec<_> =
            self.fills(expert, cache_slot, store).take(cache_slot.started).collect();
        landed.retain(|fill| self.in_flight.iter().all(|flying| flying.page != fill.page));
        landed.into_iter().for_each(|fill| self.land(fill, store));
    }

    fn start(&mut self, fill: Fill, store: &mut Store) {
        self.cache_slots[fill.expert].iter_mut().for_each(|cache_slot| cache_slot.started += 1);
        store.prepare(fill.frame, store.page(fill.page).span_bytes());
        match store.fill(Access { page: fill.page, kind: AccessKind::Read }, fill.frame) {
            Progress::Started => self.in_flight.push(fill),
            Progress::Finished => self.land(fill, store),
        }
    }

    fn land(&self, fill: Fill, store: &mut Store) {
        if self.cache_slots[fill.expert].is_some_and(|cache_slot| !cache_slot.is_hidden) {
            store.publish_persistent(fill.page, fill.frame);
        }
    }

    /// Starts on one more page of the likeliest expert to prefetch, or moves on to the next expert.
    fn prefetch_page(&mut self, store: &mut Store) -> Option<()> {
        let &expert = self.prefetch_queue.front()?;
        if self.cache_slots[expert].is_none() {
            self.size_classes[self.layer_of(expert).size_class].has_prefetch_slot().then_some(())?;
            self.occupy(expert);
            self.hidden.push((expert, false));
        }
        match self.next_fill(expert, store).filter(|fill| !store.awaits_preload(fill.page)) {
            Some(fill) => self.start(fill, store),
            None => drop(self.prefetch_queue.pop_front()),
        }
        Some(())
    }

    fn drop_wrong_prefetches(&mut self) {
        let is_idle = |expert| self.in_flight.iter().all(|fill| fill.expert != expert);
        let wrong =
            self.hidden.extract_if(.., |&mut (expert, is_wrong)| is_wrong && is_idle(expert));
        for (expert, _) in wrong.collect::<Vec<_>>() {
            self.vacate(expert);
        }
    }
}
