//! Liveness analysis, and what else a graph needs whatever the budget: the order in which weights
//! are used, and the least scratch.

use forebay_shared::program::{
    Bank, BufferId, BufferRecord, Demands, Op, PageId, PageSetId, PageSetRecord, PageUse, Tables,
    WeightId, WeightRecord,
};

use crate::error::PlanError;
use crate::graph::{Graph, NgramTable, PageSetKind, Value};
use crate::request::Workload;

/// When a value is used.
#[derive(Clone, Copy, Debug)]
pub(super) struct LiveRange {
    pub first_op: u32,
    pub last_op: u32,
    /// Operands that name it.
    pub uses: u32,
}

#[derive(Debug)]
pub(super) struct Analysis<'a> {
    pub workload: Workload<'a>,
    /// Indexed by `BufferId`.
    pub live_ranges: Vec<LiveRange>,
    /// The weights that steps read whole, in the order of their first use.
    pub streamed: Vec<WeightId>,
    /// The tables of which steps only look up rows.
    pub looked_up: Vec<WeightId>,
    /// The n-gram tables that count as this chip's. All chips read them, and the first counts them.
    pub counted_ngram_tables: &'a [NgramTable],
    /// The stacks of which steps read only the experts that they choose.
    pub experts: Vec<WeightId>,
    /// The weights that operations may write, in the order of their ids. They are in no other list.
    pub mutable: Vec<WeightId>,
    pub scratch_bytes: u64,
    /// The weights with ids below this are held by every chip, so streaming one would cost each a
    /// read.
    pub spine_weights: usize,
}

pub(super) fn row_bytes(value: &Value) -> u32 {
    value.width.saturating_mul(4).min(1 << 31).next_multiple_of(64)
}

/// What one of a graph's operations needs. A malformed one is named by the last value before it.
pub(super) fn demands(graph: &Graph, op: &Op) -> Result<Demands, PlanError> {
    op.check(&Unplaced(graph)).map_err(|error| {
        let earlier = graph.ops.iter().map_while(|op| op.check(&Unplaced(graph)).ok());
        let newest = earlier.flat_map(|it| it.operands).map(|it| it.view.buffer.index()).max();
        let name = graph.values.get(newest.unwrap_or(0)).map(|value| value.name.clone());
        PlanError::Graph { name: name.unwrap_or_default(), op: op.name(), error }
    })
}

impl<'a> Analysis<'a> {
    pub fn of(workload: &Workload<'a>) -> Result<Self, PlanError> {
        let graph = workload.graph;
        let mut live_ranges =
            vec![LiveRange { first_op: 0, last_op: 0, uses: 0 }; graph.values.len()];
        let mut streamed = Vec::new();
        let mut experts = Vec::new();
        let mut scratch_bytes = 0;
        let mut is_listed = vec![false; graph.weights.len()];
        let mut list = |list: &mut Vec<WeightId>, id: WeightId| {
            if !std::mem::replace(&mut is_listed[id.index()], true) {
                list.push(id);
            }
        };
        let mut mutable = Vec::new();
        for (weight, id) in graph.weights.iter().zip(0..) {
            if weight.is_mutable() {
                list(&mut mutable, WeightId(id));
            }
        }
        for (op, index) in graph.ops.iter().zip(0..) {
            let demands = demands(graph, op)?;
            scratch_bytes = scratch_bytes.max(demands.scratch_bytes as u64);
            for buffer in demands.operands.iter().map(|operand| operand.view.buffer.index()) {
                let live_range = &mut live_ranges[buffer];
                let first_op = if live_range.uses == 0 { index } else { live_range.first_op };
                *live_range = LiveRange { first_op, last_op: index, uses: live_range.uses + 1 };
            }
            for used in demands.pages {
                match used {
                    PageUse::Weight(id, _) => list(&mut streamed, id),
                    PageUse::Experts(id, _) => list(&mut experts, id),
                    PageUse::Set(..) => {}
                }
            }
        }
        if let Some(result) = live_ranges.get_mut(graph.result.buffer.index()) {
            result.last_op = graph.ops.len() as u32;
        }
        extend_for_host(graph, &mut live_ranges);
        // Buffers are listed by first use, also those that a chip skips or gets late from another.
        let mut next_first_op = graph.ops.len() as u32;
        for live_range in live_ranges.iter_mut().rev() {
            next_first_op = if live_range.uses == 0 {
                next_first_op
            } else {
                next_first_op.min(live_range.first_op)
            };
            live_range.first_op = next_first_op;
            live_range.last_op = live_range.last_op.max(next_first_op);
        }
        let mut looked_up = Vec::new();
        for set in &graph.page_sets {
            if let PageSetKind::Lookup { table, .. } = set.kind {
                list(&mut looked_up, table);
            }
        }
        Ok(Self {
            workload: *workload,
            live_ranges,
            streamed,
            looked_up,
            counted_ngram_tables: &graph.ngram_tables,
            experts,
            mutable,
            scratch_bytes,
            spine_weights: 0,
        })
    }

    /// Every weight that has pages, in the order of their numbers.
    pub fn weights(&self) -> impl Iterator<Item = &WeightId> {
        self.streamed.iter().chain(&self.looked_up).chain(&self.experts).chain(&self.mutable)
    }

    pub fn graph(&self) -> &'a Graph {
        self.workload.graph
    }
}

/// The host writes and reads between steps. What it reads lives to the end of its phase, and what
/// it writes lives throughout.
fn extend_for_host(graph: &Graph, live_ranges: &mut [LiveRange]) {
    // A model's step is one phase.
    for op in graph.ops.iter().filter(|_| !graph.has_phases()) {
        if let Op::Share(export) = op {
            live_ranges[export.values.buffer.index()].last_op = graph.ops.len() as u32;
        }
    }
    for phase in &graph.phases {
        for op in &graph.ops[phase.start as usize..phase.end as usize] {
            let Op::Share(sync) = op else { continue };
            let live_range = &mut live_ranges[sync.values.buffer.index()];
            if sync.to_host == 1 {
                live_range.last_op = live_range.last_op.max(phase.end - 1);
            } else {
                live_range.first_op = 0;
                live_range.last_op = graph.ops.len() as u32;
            }
        }
    }
}

/// A graph's tables before anything is placed, which is enough to check its operations.
struct Unplaced<'a>(&'a Graph);

impl Tables for Unplaced<'_> {
    fn buffer(&self, id: BufferId) -> Option<BufferRecord> {
        let value = self.0.values.get(id.index())?;
        let rows = value.rows;
        let row_bytes = row_bytes(value);
        Some(BufferRecord { bank: Bank::SRAM, rows, row_bytes, ..bytemuck::Zeroable::zeroed() })
    }

    fn weight(&self, id: WeightId) -> Option<WeightRecord> {
        let weight = self.0.weights.get(id.index())?;
        Some(weight.record(weight.rows, PageId(0)))
    }

    fn page_set(&self, id: PageSetId) -> Option<PageSetRecord> {
        let page_bytes = self.0.page_sets.get(id.index())?.page_bytes;
        Some(PageSetRecord { first_page: PageId(0), pages: 1, page_bytes })
    }

    fn constant(&self, index: u32) -> Option<f32> {
        self.0.constants.get(index as usize).copied()
    }
}
