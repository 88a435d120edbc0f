//! Lets streamed weights rest in the homes of state that no sequence has reached yet.
//!
//! The plan sets room aside for a full context, and most sequences stay far shorter. Until a step
//! first names a page of that room, the weights that lodge there cost no read. Then they move out,
//! for good, and stream as planned.

use std::collections::{BTreeMap, HashSet};

use forebay_shared::plan::{Content, Home};
use forebay_shared::program::{Bank, PageId};

use super::preload::Preload;
use super::store::Store;

/// 2^32 over the golden ratio. Sorted by multiples of it, any first few of a list are evenly spread.
const SCATTER: u32 = 0x9e37_79b9;

/// A bank's index, and an offset in it.
type Place = (usize, u64);

#[derive(Debug, Default)]
pub(super) struct Lodgers {
    /// By where they start.
    places: BTreeMap<Place, PageId>,
    pages: HashSet<PageId>,
    bytes: u64,
}

impl Lodgers {
    /// Houses what fits of `weights`, which are in the order of their use. The state that sequences
    /// reach last lies last, so that is filled first.
    pub fn new(weights: &[PageId], store: &mut Store) -> Self {
        let on_disk = weights.iter().filter(|&&page| store.page(page).home == Home::Source);
        let mut waiting: Vec<_> = (0u32..).zip(on_disk.copied()).collect();
        waiting.sort_by_key(|(index, _)| index.wrapping_mul(SCATTER));

        let mut lodgers = Self::default();
        for ((bank, start), mut end) in rooms(store).into_iter().rev() {
            for &(_, page) in &waiting {
                let bytes = store.page(page).span_bytes();
                if bytes <= end - start && lodgers.pages.insert(page) {
                    end -= bytes;
                    store.move_home(page, Home::Device(Bank::ALL[bank], end));
                    lodgers.places.insert((bank, end), page);
                    lodgers.bytes += u64::from(store.page(page).bytes);
                }
            }
        }
        lodgers
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn contains(&self, page: PageId) -> bool {
        self.pages.contains(&page)
    }

    /// A lodger in the home of a page of state.
    pub fn in_home_of(&self, state: PageId, store: &Store) -> Option<(Place, PageId)> {
        let ((bank, start), end) = home(state, store).filter(|_| !self.places.is_empty())?;
        let (&place, &page) = self.places.range((bank, 0)..(bank, end)).next_back()?;
        (place.1 + store.page(page).span_bytes() > start).then_some((place, page))
    }

    /// Moves them all out of that home, while the device is idle. Returns false if the disk has yet
    /// to finish with one.
    pub fn clear(&mut self, state: PageId, store: &mut Store, preload: &mut Preload) -> bool {
        while let Some((place, page)) = self.in_home_of(state, store) {
            if store.awaits_preload(page) && !preload.cancel(page) {
                return false;
            }
            store.move_home(page, Home::Source);
            self.places.remove(&place);
            self.pages.remove(&page);
            self.bytes -= u64::from(store.page(page).bytes);
        }
        true
    }
}

/// Where a page of state starts and ends, if it rests on the device.
fn home(page: PageId, store: &Store) -> Option<(Place, u64)> {
    let page = store.page(page);
    let (Content::State, Home::Device(bank, start)) = (page.content, page.home) else {
        return None;
    };
    Some(((bank.index(), start), start + page.span_bytes()))
}

/// The runs of such homes that follow each other.
fn rooms(store: &Store) -> Vec<(Place, u64)> {
    let mut rooms: Vec<_> = store.page_ids().filter_map(|page| home(page, store)).collect();
    rooms.sort_unstable();
    rooms.dedup_by(|(next, next_end), ((bank, _), end)| {
        let follows = *next == (*bank, *end);
        *end = if follows { *next_end } else { *end };
        follows
    });
    rooms
}
