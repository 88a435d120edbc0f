//! Cuts weights into pages of whole rows, and numbers every page of a chip.

use std::ops::Range;

use forebay_shared::kv::window_blocks;
use forebay_shared::plan::{Content, PagePlacement, PlannedPage};
use forebay_shared::program::{PageId, PageSetRecord, TERM_GROUP, WeightId, WeightRecord};
use forebay_shared::weight::KV_BLOCK_POSITIONS;

use crate::graph::{Graph, PageSetKind, RECURRENT_SNAPSHOTS, Weight};
use crate::liveness::Analysis;

/// The most sliding windows that a sequence keeps: its last, and two snapshots.
pub(super) const MAX_WINDOWS: u32 = 3;

/// How many pages each kind of set needs.
#[derive(Clone, Copy, Debug)]
pub(super) struct SetSizes {
    pub context: u32,
    pub sequences: u32,
    /// Whether recurrent state has snapshots to roll back to.
    pub snapshots: bool,
    /// The sliding windows that a sequence keeps. `None` keeps every block, as release 0.1.0 does.
    pub windows: Option<u32>,
    pub chunk: u32,
}

impl SetSizes {
    /// The KV blocks of one full context.
    pub fn context_blocks(&self) -> u32 {
        self.context.div_ceil(KV_BLOCK_POSITIONS as u32)
    }

    /// Those that one sequence keeps in the sliding-window layers of `graph`.
    pub fn window_quota(&self, graph: &Graph) -> u32 {
        let kept = graph.sliding_window().zip(self.windows);
        let kept = kept.map_or(u32::MAX, |(window, count)| count * window_blocks(window));
        kept.min(self.context_blocks())
    }

    /// The entries of a step's block tables. A window pool doubles them.
    pub fn block_table_entries(&self, models: &[Analysis<'_>]) -> u64 {
        let has_pool =
            models.iter().any(|it| self.window_quota(it.graph()) < self.context_blocks());
        (u64::from(self.context_blocks()) * u64::from(self.sequences)) << u32::from(has_pool)
    }

    /// The pages of each of a graph's sets.
    pub fn pages(self, graph: &Graph) -> impl Iterator<Item = u64> {
        let window_quota = self.window_quota(graph);
        let for_each = move |blocks: u32| u64::from(blocks) * u64::from(self.sequences);
        graph.page_sets.iter().map(move |set| match set.kind {
            PageSetKind::KvCache { sliding_window: None } => for_each(self.context_blocks()),
            PageSetKind::KvCache { .. } => for_each(window_quota),
            PageSetKind::Recurrent if !self.snapshots => self.sequences.into(),
            PageSetKind::Recurrent => u64::from(self.sequences) * (1 + RECURRENT_SNAPSHOTS as u64),
            PageSetKind::Lookup { .. } | PageSetKind::Ngram { .. } | PageSetKind::Input => {
                self.chunk.into()
            }
        })
    }

    /// The pages of all of a graph's sets.
    pub fn all_pages(&self, graph: &Graph) -> u64 {
        self.pages(graph).sum()
    }
}

/// The pages of one model.
#[derive(Clone, Debug, Default)]
pub(super) struct ModelPages {
    /// Indexed by `WeightId`.
    pub weights: Vec<WeightRecord>,
    /// Indexed by `PageSetId`.
    pub sets: Vec<PageSetRecord>,
    /// The weights of an MTP head whose pages are its model's.
    pub shared: Vec<WeightId>,
}

impl ModelPages {
    pub fn of_weight(&self, id: WeightId) -> Range<usize> {
        let record = &self.weights[id.index()];
        record.first_page.index()..record.page(record.matrices, 0).index()
    }
}

/// Every page of a chip. None is placed yet.
#[derive(Clone, Debug, Default)]
pub(super) struct Inventory {
    pub pages: Vec<PlannedPage>,
    pub models: Vec<ModelPages>,
}

/// Pages of about equal size and near `page_bytes`, in whole register blocks where there is room.
fn rows_per_page(weight: &Weight, page_bytes: u64) -> u32 {
    if weight.is_mutable() {
        // Sized as F32, so that a weight and its gradient are cut alike. A backward GEMM needs
        // whole groups of terms.
        let groups = page_bytes / (4 * u64::from(weight.columns).max(1)) / TERM_GROUP as u64;
        return (groups.max(1) * TERM_GROUP as u64).min(weight.rows.into()) as u32;
    }
    let max = (page_bytes / weight.row_bytes().max(1)).clamp(1, weight.rows.max(1).into()) as u32;
    let even = weight.rows.div_ceil(weight.rows.div_ceil(max).max(1)).max(1);
    let shared = weight.ty.rows_per_scale() as u32;
    if shared > 1 {
        let rows = if even >= shared { even / shared * shared } else { 1 << even.ilog2() };
        // The firmware knows of no phase, so each page of such a matrix lies under one row of scales.
        let phases = weight.matrices.iter().fold(0, |all, stored| all | stored.scale_phase);
        return if phases == 0 { rows } else { rows.min(1 << phases.trailing_zeros()) };
    }
    let multiple = [64, 16, 4].into_iter().find(|multiple| even >= 2 * multiple).unwrap_or(1);
    even.next_multiple_of(multiple)
}

/// How many pages of about `page_bytes` a model's weights make.
pub(super) fn weight_pages(model: &Analysis<'_>, page_bytes: u64) -> u64 {
    let pages = model.weights().map(|id| {
        let weight = &model.graph().weights[id.index()];
        let record = weight.record(rows_per_page(weight, page_bytes), PageId(0));
        u64::from(record.matrices) * u64::from(record.runs()) * u64::from(record.planes())
    });
    pages.sum()
}

/// The weight of `model` that has the bytes and the shape of `weight`.
fn same_weight(model: &Analysis<'_>, weight: &Weight) -> Option<WeightId> {
    model.weights().copied().find(|id| {
        let own = &model.graph().weights[id.index()];
        (own.ty, own.rows, own.columns) == (weight.ty, weight.rows, weight.columns)
            && own.matrices == weight.matrices
    })
}

impl Inventory {
    pub fn new(models: &[Analysis<'_>], page_bytes: u64, sizes: SetSizes) -> Self {
        Self::cut(models, sizes, |_, _, weight| rows_per_page(weight, page_bytes))
    }

    /// `rows_per_page` is asked about each weight, with its model's number and its own.
    pub fn cut(
        models: &[Analysis<'_>],
        sizes: SetSizes,
        rows_per_page: impl Fn(usize, WeightId, &Weight) -> u32,
    ) -> Self {
        let mut inventory = Self::default();
        for (index, model) in models.iter().enumerate() {
            let graph = model.graph();
            let mut pages = ModelPages::default();
            pages.weights.resize(graph.weights.len(), bytemuck::Zeroable::zeroed());
            for id in model.weights() {
                let weight = &graph.weights[id.index()];
                if model.workload.is_mtp_head()
                    && let Some(same) = same_weight(&models[0], weight)
                    && let Some(target) = inventory.models.first()
                {
                    pages.weights[id.index()] = target.weights[same.index()];
                    pages.shared.push(*id);
                    continue;
                }
                let rows = rows_per_page(index, *id, weight);
                pages.weights[id.index()] =
                    inventory.add_weight(weight, rows, model.workload.first_file);
            }
            for (set, count) in graph.page_sets.iter().zip(sizes.pages(graph)) {
                let page_bytes = set.page_bytes;
                pages.sets.push(PageSetRecord {
                    first_page: inventory.next_page(),
                    pages: count as u32,
                    page_bytes,
                });
                let content = if set.kind.is_by_row() { Content::Row } else { Content::State };
                (0..count).for_each(|_| inventory.add(content, page_bytes));
            }
            inventory.models.push(pages);
        }
        inventory
    }

    fn add_weight(&mut self, weight: &Weight, rows_per_page: u32, first_file: u32) -> WeightRecord {
        let record = weight.record(rows_per_page, self.next_page());
        for stored in &weight.matrices {
            for first in (0..weight.rows).step_by(record.rows_per_page as usize) {
                let end = weight.rows.min(first + record.rows_per_page);
                let data =
                    u64::from(first) * weight.row_bytes()..u64::from(end) * weight.row_bytes();
                let [first, end] = [first, end].map(|row| (row + stored.scale_phase) as usize);
                let scales = weight.ty.scale_span(first..end, weight.columns as usize);
                let planes = [Some((stored.data, data)), stored.scales.map(|at| (at, scales))];
                for (at, span) in planes.into_iter().flatten() {
                    let content = if weight.is_mutable() {
                        Content::State
                    } else {
                        Content::Weights {
                            file: first_file + at.file as u32,
                            offset: at.offset + span.start,
                        }
                    };
                    self.add(content, (span.end - span.start) as u32);
                }
            }
        }
        record
    }

    fn add(&mut self, content: Content, bytes: u32) {
        self.pages.push(PlannedPage { content, bytes, home: PagePlacement::Source });
    }

    fn next_page(&self) -> PageId {
        PageId(self.pages.len() as u32)
    }
}
