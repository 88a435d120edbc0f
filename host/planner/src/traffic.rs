//! The bytes of weights in each tier, and so what each forward pass must move.

use forebay_shared::plan::{PagePlan, Tier};

use crate::liveness::Analysis;
use crate::paging::ModelPages;

/// The bytes of all weights, by placement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// On the device.
    pub pinned: u64,
    /// In the host cache.
    pub on_host: u64,
    /// Read for every pass.
    pub on_disk: u64,
    /// Tables on disk, of which a pass reads only its rows.
    pub by_row: u64,
    /// Experts on disk, of which a pass reads those that it chooses and has not cached.
    pub by_choice: u64,
    /// N-gram tables, which stay on disk at any budget. They are no part of the total.
    pub ngram_tables: u64,
}

impl Traffic {
    pub(super) fn of(models: &[Analysis<'_>], numbers: &[ModelPages], plan: &PagePlan) -> Self {
        let mut traffic = Self::default();
        for (model, pages) in models.iter().zip(numbers) {
            traffic.ngram_tables +=
                model.counted_ngram_tables.iter().map(|it| it.bytes()).sum::<u64>();
            for &id in model.weights().filter(|id| !pages.shared.contains(id)) {
                let is_table = model.looked_up.contains(&id);
                let is_expert = model.experts.contains(&id);
                for page in &plan.pages[pages.of_weight(id)] {
                    *match page.home.tier() {
                        Tier::Disk if is_table => &mut traffic.by_row,
                        Tier::Disk if is_expert => &mut traffic.by_choice,
                        Tier::Disk => &mut traffic.on_disk,
                        Tier::Host => &mut traffic.on_host,
                        _ => &mut traffic.pinned,
                    } += u64::from(page.bytes);
                }
            }
        }
        traffic
    }

    /// The bytes of all weights that a larger budget could pin.
    pub fn total(&self) -> u64 {
        self.pinned + self.on_host + self.on_disk + self.by_row + self.by_choice
    }
}

impl std::iter::Sum for Traffic {
    fn sum<I: Iterator<Item = Self>>(chips: I) -> Self {
        chips.fold(Self::default(), |all, one| Self {
            pinned: all.pinned + one.pinned,
            on_host: all.on_host + one.on_host,
            on_disk: all.on_disk + one.on_disk,
            by_row: all.by_row + one.by_row,
            by_choice: all.by_choice + one.by_choice,
            ngram_tables: all.ngram_tables + one.ngram_tables,
        })
    }
}
