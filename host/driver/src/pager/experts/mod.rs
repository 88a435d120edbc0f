//! Brings in the experts that the device has chosen, and keeps the most useful.
//!
//! A missing expert goes into the cache if it is worth another's place. Otherwise it passes through
//! a window page by page, so any cache will do, even none. Either way it is read once for a step.
//!
//! **Eviction** happens only in [`Experts::choose`], before the missing expert is shown. The device
//! cannot leave the layer without that one, so it cannot be using any that it did not announce.
//!
//! **Guesses** are read into spare places while the disk has nothing else to start on, and stay hidden until they are
//! chosen. So a wrong one can be dropped at any time.

mod policy;
mod shelves;

use std::collections::{BTreeMap, VecDeque};

use forebay_shared::device::Frame;
use forebay_shared::plan::PagePlan;
use forebay_shared::program::{Bank, ExpertSet, Guess, PageId, WeightRecord};

use self::policy::{Admission, Usage};
use self::shelves::Shelf;
use super::lane::Lane;
use super::store::{Progress, Store};
use super::{Access, AccessKind};

/// Enough to keep a disk busy, and little enough that pages land in the order of their use.
const MOST_BYTES_IN_FLIGHT: u64 = 4 << 20;
const MOST_IN_FLIGHT: usize = 32;
/// A disk that gets its next read only once it has finished the last is slower by a fifth.
const MOST_BYTES_BEFORE_A_GUESS: u64 = 2 << 20;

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

/// What became of the experts that steps have chosen. One counts once for each step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct ExpertCounters {
    /// They were in the cache.
    pub hits: u64,
    /// They were not.
    pub misses: u64,
    /// The misses whose reads a guess had started.
    pub foreseen: u64,
    /// Experts that were read for a guess, wholly or in part, and then not chosen.
    pub wasted_reads: u64,
}

impl std::ops::Sub for ExpertCounters {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            hits: self.hits - earlier.hits,
            misses: self.misses - earlier.misses,
            foreseen: self.foreseen - earlier.foreseen,
            wasted_reads: self.wasted_reads - earlier.wasted_reads,
        }
    }
}

struct Layer {
    stacks: ExpertLayer,
    /// The number of its first expert among all of the chip's.
    first: usize,
    shelf: usize,
}

/// An expert's place in the cache.
#[derive(Clone, Copy, Debug)]
struct Place {
    offset: u64,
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
    bank: Bank,
    shelves: Vec<Shelf>,
    places: Vec<Option<Place>>,
    usage: Usage,
    window: Lane,
    /// For each page that the device will wait for, its expert.
    owed: VecDeque<usize>,
    /// The guessed experts that are still to be read, the likeliest first.
    guessed: VecDeque<usize>,
    /// Those with a spare place, and whether their layer has since chosen without them.
    hidden: Vec<(usize, bool)>,
    in_flight: Vec<Fill>,
    counters: ExpertCounters,
}

impl Experts {
    pub fn new(plan: &PagePlan, all: Vec<ExpertLayer>) -> Self {
        let (mut layers, mut first) = (Vec::new(), 0);
        let (mut sizes, mut kinds) = (Vec::new(), Vec::new());
        for stacks in all {
            let pages = |expert| stacks.pages(expert).map(|page| &plan.pages[page.index()]);
            let size: u64 = pages(0).map(|page| u64::from(page.bytes)).sum();
            let shelf = sizes.iter().position(|&known| known == size).unwrap_or_else(|| {
                sizes.push(size);
                kinds.push((0, 0));
                sizes.len() - 1
            });
            let (count, (experts, bytes)) = (stacks.experts(), &mut kinds[shelf]);
            let spans = (0..count).map(|expert| pages(expert).map(|page| page.span_bytes()).sum());
            (*experts, *bytes) = (*experts + count, spans.fold(*bytes, u64::max));
            layers.push(Layer { stacks, first, shelf });
            first += count;
        }
        let cache = plan.expert_cache;
        Self {
            by_name: layers.iter().map(|layer| layer.stacks.0[0].first_page).zip(0..).collect(),
            layers,
            bank: cache.bank,
            shelves: shelves::divide(cache.offset..cache.offset + cache.bytes, &kinds),
            places: vec![None; first],
            usage: Usage::new(first),
            window: Lane::new(plan.expert_window),
            owed: VecDeque::new(),
            guessed: VecDeque::new(),
            hidden: Vec::new(),
            in_flight: Vec::new(),
            counters: ExpertCounters::default(),
        }
    }

    pub fn are_paged(&self) -> bool {
        !self.layers.is_empty()
    }

    pub fn can_use_guesses(&self) -> bool {
        !self.hidden.is_empty() || self.shelves.iter().any(Shelf::has_spare)
    }

    /// The most experts that the cache holds, without its spare places.
    pub fn capacity(&self) -> usize {
        self.shelves.iter().map(|shelf| shelf.capacity).sum()
    }

    pub fn counters(&self) -> ExpertCounters {
        self.counters
    }

    /// The device has announced a layer's experts.
    pub fn choose(&mut self, name: PageId, chosen: ExpertSet, store: &mut Store) {
        let Some(&index) = self.by_name.get(&name) else { return };
        let (first, count) = (self.layers[index].first, self.layers[index].stacks.experts());
        let chosen =
            chosen.iter().take_while(|&expert| expert < count).map(|expert| first + expert);
        self.usage.note(first..first + count, chosen.clone());
        let is_missing = |&expert: &usize| self.places[expert].is_none_or(|place| place.is_hidden);
        let missing: Vec<_> = chosen.clone().filter(is_missing).collect();
        self.counters.hits += (chosen.count() - missing.len()) as u64;
        self.counters.misses += missing.len() as u64;

        missing.iter().for_each(|&expert| self.make_room(expert, store));
        missing.iter().for_each(|&expert| self.show(expert, store));
        self.guessed.clear();
        for (_, is_wrong) in &mut self.hidden {
            self.counters.wasted_reads += u64::from(!std::mem::replace(is_wrong, true));
        }

        // The device takes one stack of all its experts before the next.
        let (stacks, mut passing, mut before) = (&self.layers[index].stacks, Vec::new(), 0);
        for stack in 0..stacks.0.len() {
            for &expert in &missing {
                for (number, page) in (before..).zip(stacks.pages_of(stack, expert - first)) {
                    match self.places[expert] {
                        Some(place) if number < place.started => {}
                        Some(_) => self.owed.push_back(expert),
                        None => passing.push(Access { page, kind: AccessKind::Read }),
                    }
                }
            }
            before += stacks.pages_of(stack, 0).count();
        }
        self.window.expect(passing);
    }

    /// The device expects a layer to choose these experts.
    pub fn guess(&mut self, name: PageId, experts: Guess) {
        let Some(layer) = self.by_name.get(&name).map(|&index| &self.layers[index]) else { return };
        let known =
            experts.into_iter().map(usize::from).filter(|&expert| expert < layer.stacks.experts());
        self.guessed = known.map(|expert| layer.first + expert).collect();
        self.guessed.retain(|&expert| self.places[expert].is_none());
    }

    /// Takes the news of a finished read, if it is an expert's.
    pub fn finished(&mut self, page: PageId, store: &mut Store) -> bool {
        let Some(index) = self.in_flight.iter().position(|fill| fill.page == page) else {
            return self.window.finished(page, store);
        };
        let fill = self.in_flight.swap_remove(index);
        self.land(fill, store);
        true
    }

    /// Starts as many reads as it should. Returns a page that it waits for the preload to bring to
    /// the host's cache.
    pub fn advance(&mut self, store: &mut Store) -> Option<PageId> {
        let awaited = self.window.advance(store);
        while let Some(&expert) =
            self.owed.front().filter(|_| self.has_room(store, MOST_BYTES_IN_FLIGHT))
        {
            match self.next_fill(expert, store) {
                Some(fill) if store.awaits_preload(fill.page) => return Some(fill.page),
                fill => fill.into_iter().for_each(|fill| self.start(fill, store)),
            }
            self.owed.pop_front();
        }
        self.drop_wrong_guesses();
        while self.is_disk_free(store) && self.read_ahead(store).is_some() {}
        awaited
    }

    /// Whether no read that the device needs is still to be started, and the disk is about to idle.
    fn is_disk_free(&self, store: &Store) -> bool {
        self.owed.is_empty()
            && self.window.has_started_all()
            && self.has_room(store, MOST_BYTES_BEFORE_A_GUESS)
    }

    fn has_room(&self, store: &Store, most_bytes: u64) -> bool {
        let bytes: u64 = self.in_flight.iter().map(|fill| store.page(fill.page).span_bytes()).sum();
        self.in_flight.len() < MOST_IN_FLIGHT && bytes < most_bytes
    }

    fn layer_of(&self, expert: usize) -> &Layer {
        &self.layers[self.layers.partition_point(|layer| layer.first <= expert) - 1]
    }

    /// An expert's pages, and their frames in its place.
    fn fills<'a>(
        &'a self,
        expert: usize,
        place: Place,
        store: &'a Store,
    ) -> impl Iterator<Item = Fill> {
        let layer = self.layer_of(expert);
        layer.stacks.pages(expert - layer.first).scan(place.offset, move |next, page| {
            let offset = std::mem::replace(next, *next + store.page(page).span_bytes());
            Some(Fill { expert, page, frame: Frame { bank: self.bank, offset } })
        })
    }

    fn next_fill(&self, expert: usize, store: &Store) -> Option<Fill> {
        let place = self.places[expert]?;
        self.fills(expert, place, store).nth(place.started)
    }

    /// Gives a missing expert a place, if it deserves one.
    fn make_room(&mut self, expert: usize, store: &Store) {
        let (shelf, has_landed) = (self.layer_of(expert).shelf, self.places[expert].is_some());
        let Shelf { held, capacity, .. } = &mut self.shelves[shelf];
        match self.usage.admit(expert, has_landed, held, *capacity) {
            Admission::Refused => return,
            Admission::Free => {}
            Admission::Evict(victim) => {
                let layer = self.layer_of(victim);
                layer.stacks.pages(victim - layer.first).for_each(|page| store.withdraw(page));
                self.vacate(victim);
            }
        }
        if has_landed {
            self.counters.foreseen += 1;
            self.hidden.retain(|&(hidden, _)| hidden != expert);
        } else {
            self.occupy(expert);
        }
    }

    fn occupy(&mut self, expert: usize) {
        let shelf = self.layer_of(expert).shelf;
        let offset = self.shelves[shelf].free.pop().expect("a shelf has a place for all it admits");
        self.places[expert] = Some(Place { offset, started: 0, is_hidden: true });
    }

    fn vacate(&mut self, expert: usize) {
        let shelf = self.layer_of(expert).shelf;
        self.shelves[shelf].free.extend(self.places[expert].take().map(|place| place.offset));
    }

    /// Lets the device see those pages of an expert that have landed, and the others as they do.
    fn show(&mut self, expert: usize, store: &mut Store) {
        let Some(place) = self.places[expert] else { return };
        self.places[expert] = Some(Place { is_hidden: false, ..place });
        let mut landed: Vec<_> = self.fills(expert, place, store).take(place.started).collect();
        landed.retain(|fill| self.in_flight.iter().all(|flying| flying.page != fill.page));
        landed.into_iter().for_each(|fill| self.land(fill, store));
    }

    fn start(&mut self, fill: Fill, store: &mut Store) {
        self.places[fill.expert].iter_mut().for_each(|place| place.started += 1);
        store.prepare(fill.frame, store.page(fill.page).span_bytes());
        match store.fill(Access { page: fill.page, kind: AccessKind::Read }, fill.frame) {
            Progress::Started => self.in_flight.push(fill),
            Progress::Finished => self.land(fill, store),
        }
    }

    fn land(&self, fill: Fill, store: &mut Store) {
        if self.places[fill.expert].is_some_and(|place| !place.is_hidden) {
            store.keep(fill.page, fill.frame);
        }
    }

    /// Starts on one more page of the likeliest guess, or moves on to the next guess.
    fn read_ahead(&mut self, store: &mut Store) -> Option<()> {
        let &expert = self.guessed.front()?;
        if self.places[expert].is_none() {
            self.shelves[self.layer_of(expert).shelf].has_spare().then_some(())?;
            self.occupy(expert);
            self.hidden.push((expert, false));
        }
        match self.next_fill(expert, store).filter(|fill| !store.awaits_preload(fill.page)) {
            Some(fill) => self.start(fill, store),
            None => drop(self.guessed.pop_front()),
        }
        Some(())
    }

    fn drop_wrong_guesses(&mut self) {
        let is_idle = |expert| self.in_flight.iter().all(|fill| fill.expert != expert);
        let wrong =
            self.hidden.extract_if(.., |&mut (expert, is_wrong)| is_wrong && is_idle(expert));
        for (expert, _) in wrong.collect::<Vec<_>>() {
            self.vacate(expert);
        }
    }
}
