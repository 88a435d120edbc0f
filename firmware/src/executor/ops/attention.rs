//! Causal attention over a paged KV cache, with grouped queries (GQA), a sliding window and sinks.
//!
//! Each sequence's blocks are acquired once, oldest first, a few at a time. New keys and values go
//! into their blocks, then every query folds those blocks into its online softmax, as in
//! FlashAttention. So the memory needed does not grow with the context, and a KV cache that has
//! spilled streams like a weight. A block that has been folded is done with, so a sliding window
//! may reuse its page later in the same step.
//!
//! A tile is some rows of one KV head. Where that would leave cores idle, [`phases`] cuts finer.

mod phases;

mod tree;

use core::ops::Range;

use forebay_shared::device::Failure;
use forebay_shared::kv::KvType;
use forebay_shared::program::{Access, Attention};
use forebay_shared::weight::KV_BLOCK_POSITIONS;
use heapless::Vec;

use super::vector::Vector;
use crate::executor::branches::{Branches, HAS_TREES};
use crate::executor::fault::TaskError;
use crate::executor::operands::Operands;
use crate::executor::pages::{HeldPage, MAX_HELD_BLOCKS};
use crate::executor::parallel_for::{IS_FOR_MANY_CORES, Workers};
use crate::executor::step::Step;
use crate::executor::tiles::Tiles;
use crate::executor::worker::Core;
use crate::kernels::{KvBlock, Softmax, nan_unless_finite};
use crate::memory::split::{ByCells, ByRowOfEach, Cuts, Grid, GridCell, RowOfEach, Walk};
use crate::memory::{Area, AreaMut};
use crate::sram::ALIGN;
use crate::work_counter::Work;

const BLOCK: u32 = KV_BLOCK_POSITIONS as u32;

/// The most queries and blocks in one call of the kernel.
const MAX_QUERIES: usize = 64;
const MAX_BLOCKS: usize = 32;

pub(super) fn attend(
    step: &mut Step<'_, '_>,
    op: &Attention,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    let cache = operands.page_set()?;
    let kv_type = op.kv_type(&cache).ok_or(Failure::BadStep)?;
    let input = step.input;
    let mut out = operands.write(op.out);
    let mut softmax = operands.write(op.softmax);
    let sinks = Vector::acquire_optional(step, operands, op.sinks)?;
    for run in input.runs() {
        let mut run = run?;
        let distinct_blocks = input.follow_window(&mut run, op.window, &cache);
        let read = |view| operands.read(view).rows(run.rows.clone());
        let sequence = Sequence {
            op,
            kv_type,
            sinks: sinks.as_ref(),
            positions: run.positions.clone(),
            branches: None,
            query: read(op.query),
            key: read(op.key),
            value: read(op.value),
        };
        let branches = input.branches(&run)?;
        let all = sequence.visible(0).start / BLOCK..run.positions.end.div_ceil(BLOCK);
        let max_held = phases::max_held(&sequence, step.workers).min(distinct_blocks);
        let mut first = all.start;
        while first < all.end {
            let wanted = (first..all.end).map(|block| input.block(&run, &cache, block));
            let mut pages = Vec::<_, MAX_HELD_BLOCKS>::new();
            step.pages.acquire_run(wanted.take(max_held), 1, Access::Write, &mut pages)?;
            pages.iter().try_for_each(HeldPage::check_aligned)?;
            let blocks = first..first + pages.len() as u32;
            first = blocks.end;
            let task = AttentionTask {
                sequence: &sequence,
                is_first: blocks.start == all.start,
                is_last: blocks.end == all.end,
                blocks,
            };
            let trunk_out = out.reborrow().rows(run.rows.clone());
            let trunk_softmax = softmax.reborrow().rows(run.rows.clone());
            task.run(step.workers, &mut pages, trunk_out, trunk_softmax)?;
            if HAS_TREES && !run.branch_rows.is_empty() {
                let read = |view| operands.read(view).rows(run.branch_rows.clone());
                let branch_rows = Sequence {
                    positions: 0..0,
                    branches: Some(&branches),
                    query: read(op.query),
                    key: read(op.key),
                    value: read(op.value),
                    ..sequence
                };
                let task = AttentionTask { sequence: &branch_rows, ..task };
                let out = out.reborrow().rows(run.branch_rows.clone());
                let softmax = softmax.reborrow().rows(run.branch_rows.clone());
                tree::attend(&task, &branches, step.workers, &mut pages, out, softmax)?;
            }
            step.pages.release_run(&mut pages);
        }
    }
    if let Some(sinks) = sinks {
        sinks.release(step);
    }
    Ok(())
}

/// One sequence's rows of the inputs: its trunk, or its branch rows.
struct Sequence<'a> {
    op: &'a Attention,
    kv_type: KvType,
    sinks: Option<&'a Vector<'a>>,
    /// Where the rows go in the cache. Empty for branch rows.
    positions: Range<u32>,
    branches: Option<&'a Branches>,
    query: Area<'a>,
    key: Area<'a>,
    value: Area<'a>,
}

impl Sequence<'_> {
    fn head_dim(&self) -> usize {
        self.op.head_dim as usize
    }

    fn kv_heads(&self) -> usize {
        self.key.width() / self.head_dim()
    }

    /// Sets the `states` of some query heads, for one row after another, to those before any position.
    fn start_softmax(
        &self,
        core: &mut Core<'_>,
        query_heads: Range<usize>,
        states: &mut [Softmax],
    ) -> Result<(), TaskError> {
        states.fill(Softmax::EMPTY);
        if let Some(sinks) = self.sinks {
            let mut core = core.frame();
            let sinks = sinks.decode_part(&mut core, query_heads)?;
            for (state, &max) in states.iter_mut().zip(sinks.iter().cycle()) {
                *state = Softmax { max, sum: 1.0 + nan_unless_finite(max) };
            }
        }
        Ok(())
    }

    fn query_heads(&self) -> usize {
        self.query.width() / self.head_dim()
    }

    /// Query heads for each KV head.
    fn group(&self) -> usize {
        self.query.width() / self.key.width()
    }

    /// The positions that a row sees in the cache. For a branch row they end with the last block
    /// that it shares whole with the trunk.
    fn visible(&self, row: usize) -> Range<u32> {
        let Some(branches) = self.branches.filter(|_| HAS_TREES) else {
            return self.window_at(self.positions.start + row as u32);
        };
        self.window_at(branches.position(row)).start..branches.fork_position(row) / BLOCK * BLOCK
    }

    /// From the first position that any of `rows` sees in the cache, to the last.
    fn visible_to_any(&self, rows: Range<usize>) -> Range<u32> {
        if !HAS_TREES || self.branches.is_none() {
            return self.visible(rows.start).start..self.visible(rows.end - 1).end;
        }
        let each = rows.map(|row| self.visible(row));
        each.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
    }

    /// The positions that a query at `position` attends to.
    fn window_at(&self, position: u32) -> Range<u32> {
        let end = position + 1;
        (if self.op.window == 0 { 0 } else { end.saturating_sub(self.op.window) })..end
    }
}

/// The work on the blocks that the device holds at one time.
struct AttentionTask<'a> {
    sequence: &'a Sequence<'a>,
    blocks: Range<u32>,
    is_first: bool,
    is_last: bool,
}

impl AttentionTask<'_> {
    fn run(
        &self,
        workers: &mut Workers<'_>,
        pages: &mut [HeldPage<'_>],
        out: AreaMut<'_>,
        softmax: AreaMut<'_>,
    ) -> Result<(), Failure> {
        let sequence = self.sequence;
        let heads = sequence.kv_heads();
        let rows = sequence.query.row_count();
        let head_bytes = sequence.kv_type.head_block_bytes(sequence.head_dim());
        let for_queries = workers.scratch_bytes().saturating_sub(head_bytes + 4 * ALIGN);
        let queries =
            MAX_QUERIES.min(for_queries / (8 * sequence.head_dim() + size_of::<Softmax>()));
        let mut rows_per_tile = (queries / sequence.group()).max(1);
        let cores = workers.chip().cores;
        if IS_FOR_MANY_CORES && rows > 1 {
            let tiles = heads * rows.div_ceil(rows_per_tile);
            if phases::pays(cores, tiles, rows.saturating_mul(self.multiply_adds(0))) {
                rows_per_tile = rows_per_tile.min(rows.div_ceil((cores / heads).max(1)));
            }
        }
        let in_phases = phases::suits(self, workers);

        let grid = Grid {
            rows: Cuts::every(rows_per_tile, rows),
            columns: Cuts::every(1, heads),
            walk: Walk::ColumnsUpwards,
        };
        let tiles = Tiles::new(grid.items()).sized(1, 1);
        // Each block has a row for each KV head.
        let mut cache: Vec<_, MAX_HELD_BLOCKS> =
            pages.iter_mut().map(|page| page.area_mut().in_rows_of(head_bytes)).collect();

        // Where one core has a whole head, it can store the head's keys without a barrier.
        if rows <= rows_per_tile && !in_phases {
            let outputs = (ByCells::new(out, grid), ByCells::new(softmax, grid));
            let outputs = (ByRowOfEach::new(&mut cache), outputs);
            return workers.parallel_for(tiles, outputs, |core, tiles| {
                tiles.for_each(core, |core, head, (mut blocks, (out, softmax))| {
                    self.store(core, head, &mut blocks)?;
                    self.fold(core, grid.cell(head), &|index| blocks.get(index), out, softmax)
                })
            });
        }
        if !self.covering(&sequence.positions).is_empty() {
            let blocks = ByRowOfEach::new(&mut cache);
            workers.parallel_for(Tiles::new(heads), blocks, |core, tiles| {
                tiles.for_each(core, |core, head, mut blocks| self.store(core, head, &mut blocks))
            })?;
        }
        if in_phases {
            return phases::attend(self, workers, &cache, out, softmax);
        }
        let outputs = (ByCells::new(out, grid), ByCells::new(softmax, grid));
        workers.parallel_for(tiles, outputs, |core, tiles| {
            tiles.for_each(core, |core, item, (out, softmax)| {
                let cell = grid.cell(item);
                let head = cell.columns.start;
                self.fold(core, cell, &|index| cache[index].shared().row(head), out, softmax)
            })
        })
    }

    /// The held blocks that cover any of `positions`.
    fn covering(&self, positions: &Range<u32>) -> Range<u32> {
        self.blocks.start.max(positions.start / BLOCK)
            ..self.blocks.end.min(positions.end.div_ceil(BLOCK))
    }

    /// The held blocks in which a row sees a position.
    fn seen_by(&self, row: usize) -> Range<u32> {
        let visible = self.sequence.visible(row);
        if visible.is_empty() { 0..0 } else { self.covering(&visible) }
    }

    /// Of a row with the held blocks.
    fn multiply_adds(&self, row: usize) -> usize {
        let positions = self.seen_by(row).len() * KV_BLOCK_POSITIONS;
        positions.saturating_mul(2 * self.sequence.query.width())
    }

    /// A block's place among those that are held.
    fn held_index(&self, block: u32) -> usize {
        (block - self.blocks.start) as usize
    }

    /// Writes one head's new keys and values to the held blocks that they belong in.
    fn store(
        &self,
        core: &mut Core<'_>,
        head: usize,
        head_blocks: &mut RowOfEach<'_>,
    ) -> Result<(), TaskError> {
        let Sequence { kv_type, positions, key, value, .. } = self.sequence;
        let columns = head * self.sequence.head_dim()..(head + 1) * self.sequence.head_dim();
        self.covering(positions).try_for_each(|block| {
            let new = positions.start.max(block * BLOCK)
                ..positions.end.min((block * BLOCK).saturating_add(BLOCK));
            core.update_with(head_blocks.get_mut(self.held_index(block)), |core, bytes| {
                new.into_iter().try_for_each(|position| {
                    let mut core = core.frame();
                    let row = (position - positions.start) as usize;
                    let key = core.read(key.row(row).columns(columns.clone()))?;
                    let value = core.read(value.row(row).columns(columns.clone()))?;
                    core.count(Work::Transformed(key.len() + value.len()));
                    core.kernels.store_kv_as(
                        *kv_type,
                        bytes,
                        (position % BLOCK) as usize,
                        key,
                        value,
                    );
                    Ok(())
                })
            })
        })
    }

    /// Folds the held blocks into the queries of some rows that share one KV head. `head_block`
    /// gives that head's part of each.
    fn fold<'c>(
        &self,
        core: &mut Core<'_>,
        GridCell { rows, columns: kv_heads }: GridCell,
        head_block: &dyn Fn(usize) -> Area<'c>,
        out: AreaMut<'_>,
        softmax: AreaMut<'_>,
    ) -> Result<(), TaskError> {
        let sequence = self.sequence;
        let head_dim = sequence.head_dim();
        let group = sequence.group();
        let seen = self.covering(&sequence.visible_to_any(rows.clone()));
        if seen.is_empty() && !self.is_first && !self.is_last {
            return Ok(());
        }
        let query_heads = kv_heads.start * group..kv_heads.end * group;
        let columns = query_heads.start * head_dim..query_heads.end * head_dim;
        let queries: &[f32] = core.read(sequence.query.rows(rows.clone()).columns(columns))?;
        let sums = core.load::<f32>(out.shared())?;
        let states = core.load::<Softmax>(softmax.shared())?;
        if self.is_first {
            sums.fill(0.0);
            sequence.start_softmax(core, query_heads, states)?;
        }

        if core.chip.counter().is_some() {
            let blocks: usize = rows.clone().map(|row| self.seen_by(row).len()).sum();
            let scores = blocks * KV_BLOCK_POSITIONS * group;
            core.count(Work::MultiplyAdds(2 * scores * head_dim));
            core.count(Work::Transformed(scores));
        }
        let blocks_per_call = if core.chip.staged { 1 } else { MAX_BLOCKS };
        for first_block in seen.clone().step_by(blocks_per_call) {
            let mut core = core.frame();
            let blocks = (first_block..seen.end).take(blocks_per_call).map(|block| {
                let bytes = core.read(head_block(self.held_index(block)))?;
                Ok(KvBlock { first_position: block * BLOCK, bytes })
            });
            let blocks: Vec<_, MAX_BLOCKS> = blocks.collect::<Result<_, TaskError>>()?;
            for first in (0..states.len()).step_by(MAX_QUERIES) {
                let some = first..states.len().min(first + MAX_QUERIES);
                let values = some.start * head_dim..some.end * head_dim;
                let visible: Vec<_, MAX_QUERIES> = some
                    .clone()
                    .map(|query| sequence.visible(rows.start + query / group))
                    .collect();
                let queries = &queries[values.clone()];
                let sums = &mut sums[values];
                core.kernels.attend_as(
                    sequence.kv_type,
                    head_dim,
                    sequence.op.scale,
                    queries,
                    &visible,
                    &blocks,
                    sums,
                    &mut states[some],
                );
            }
        }

        if self.is_last {
            core.kernels.finish_softmax(head_dim, sums, states);
        } else {
            core.store(softmax, states)?;
        }
        core.store(out, sums)
    }
}
